"""Sessions: one async core on a private loop, behind a blocking and an async facade."""

from kernelexec.sessions.asynchronous import AsyncSession, AsyncSessionManager
from kernelexec.sessions.blocking import Session, SessionManager

__all__ = ["AsyncSession", "AsyncSessionManager", "Session", "SessionManager"]
