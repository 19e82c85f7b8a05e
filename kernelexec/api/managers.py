"""The managers that own a set of sessions, blocking and async."""

from typing import Any, Self

from kernelexec.api.handles import PoolHandle
from kernelexec.api.sessions import AsyncSession, Session
from kernelexec.background import wait
from kernelexec.models import SessionInfo
from kernelexec.platforms import Launcher
from kernelexec.remote.service import Service


class SessionManager:
    """Starts a kernel for each session id, and reuses it."""

    def __init__(self, launcher: Launcher | Service, **options: Any) -> None:
        """Makes a manager.

        `launcher` says how kernels start. The `options` are in docs/executors.md; a bad one raises `OptionError`.
        """
        self._handle = PoolHandle(launcher, options)

    def session(self, session_id: str, **options: Any) -> Session:
        """Returns the session with this id, which is created on its first call.

        `options` are its own `mounts`, `max_memory`, `timeout`, `env`, `cwd`, `network` and `secrets`.
        """
        return Session(self._handle.session(session_id, **options))

    def sessions(self) -> list[SessionInfo]:
        """Lists the live and saved sessions."""
        return self._handle.sessions().result()

    def delete(self, session_id: str) -> bool:
        """Ends the session with this id and removes its saved state. Returns whether it existed."""
        return self._handle.delete(session_id).result()

    def warm_up(self) -> None:
        """Returns once new sessions start at full speed. Without this call, that is soon after the first session."""
        self._handle.warm_up().result()

    def close(self) -> None:
        """Ends every kernel. With a `state_dir`, each session is saved first."""
        self._handle.close().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSessionManager:
    """Starts a kernel for each session id, and reuses it. This is `SessionManager` for async code."""

    def __init__(self, launcher: Launcher | Service, **options: Any) -> None:
        """Makes a manager.

        `launcher` says how kernels start. The `options` are in docs/executors.md; a bad one raises `OptionError`.
        """
        self._handle = PoolHandle(launcher, options)

    def session(self, session_id: str, **options: Any) -> AsyncSession:
        """Returns the session with this id, which is created on its first call and keeps its own `options`."""
        return AsyncSession(self._handle.session(session_id, **options))

    async def sessions(self) -> list[SessionInfo]:
        """Lists the live and saved sessions."""
        return await wait(self._handle.sessions())

    async def delete(self, session_id: str) -> bool:
        """Ends the session with this id and removes its saved state. Returns whether it existed."""
        return await wait(self._handle.delete(session_id))

    async def warm_up(self) -> None:
        """Returns once new sessions start at full speed."""
        await wait(self._handle.warm_up())

    async def close(self) -> None:
        """Ends every kernel. With a `state_dir`, each session is saved first."""
        await wait(self._handle.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
