"""The manager that owns a set of sessions."""

from typing import Self, Unpack

from kernelexec.api.handles import PoolHandle
from kernelexec.api.keywords import ManagerKeywords, SessionKeywords
from kernelexec.api.sessions import AsyncSession
from kernelexec.api.waiting import AsyncCaller
from kernelexec.models import SessionInfo
from kernelexec.platforms import Launcher
from kernelexec.remote.service import Service


class AsyncSessionManager:
    """Starts a kernel for each session id, and reuses it."""

    def __init__(self, launcher: Launcher | Service, **options: Unpack[ManagerKeywords]) -> None:
        """`launcher` says how kernels start. An option that it cannot honour raises `OptionError`."""
        self._handle = PoolHandle(launcher, options)

    def session(self, session_id: str, **options: Unpack[SessionKeywords]) -> AsyncSession:
        """Returns the session with this id, which is created on its first call and keeps its own `options`."""
        return AsyncSession(self._handle.session(session_id, **options))

    async def sessions(self) -> list[SessionInfo]:
        """Lists the live and saved sessions."""
        return await AsyncCaller.wait(self._handle.sessions())

    async def delete(self, session_id: str) -> bool:
        """Ends the session with this id and removes its saved state. Returns whether it existed."""
        return await AsyncCaller.wait(self._handle.delete(session_id))

    async def warm_up(self) -> None:
        """Returns once new sessions start at full speed. Making a tool or a session begins that work."""
        await AsyncCaller.wait(self._handle.warm_up())

    async def close(self) -> None:
        """Ends every kernel. With a `state_dir`, each session is saved first."""
        await AsyncCaller.wait(self._handle.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
