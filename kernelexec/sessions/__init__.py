"""The typed API: a blocking and an async facade over a backend."""

from kernelexec.sessions.asynchronous import AsyncSession, AsyncSessionManager
from kernelexec.sessions.blocking import Session, SessionManager

__all__ = ["AsyncSession", "AsyncSessionManager", "Session", "SessionManager"]
