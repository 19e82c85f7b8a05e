"""The manager that owns a set of sessions."""

from typing import Any, Self

from kernelexec.api.handles import PoolHandle
from kernelexec.api.sessions import AsyncSession
from kernelexec.api.waiting import AsyncCaller
from kernelexec.models import SessionInfo
from kernelexec.platforms import Launcher
from kernelexec.remote.service import Service


class AsyncSessionManager:
    """Starts a kernel for each session id, and reuses it."""

    def __init__(self, launcher: Launcher | Service, **options: Any) -> None:
        """Makes a manager.

        `launcher` says how kernels start. The `options` are in docs/executors.md; a bad one raises `OptionError`.
        """
        self._handle = PoolHandle(launcher, options)

    def session(self, session_id: str, **options: Any) -> AsyncSession:
        """Returns the session with this id, which is created on its first call.

        `options` are its own `mounts`, `max_memory`, `timeout`, `env`, `cwd`, `network` and `secrets`.
        """
        return AsyncSession(self._handle.session(session_id, **options))

    async def sessions(self) -> list[SessionInfo]:
        """Lists the live and saved sessions."""
        return await AsyncCaller.wait(self._handle.sessions())

    async def delete(self, session_id: str) -> bool:
        """Ends the session with this id and removes its saved state. Returns whether it existed."""
        return await AsyncCaller.wait(self._handle.delete(session_id))

    async def warm_up(self) -> None:
        """Returns once new sessions start at full speed. Without this call, that is soon after the first session."""
        await AsyncCaller.wait(self._handle.warm_up())

    async def close(self) -> None:
        """Ends every kernel. With a `state_dir`, each session is saved first."""
        await AsyncCaller.wait(self._handle.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
