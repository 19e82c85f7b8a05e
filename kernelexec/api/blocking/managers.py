"""Generated from kernelexec/api/managers.py by scripts/build-blocking-api. Edit that, not this."""

from typing import Self, Unpack

from kernelexec.api.blocking.sessions import Session
from kernelexec.api.handles import PoolHandle
from kernelexec.api.keywords import ManagerKeywords, SessionKeywords
from kernelexec.api.waiting import Caller
from kernelexec.models import SessionInfo
from kernelexec.platforms import Launcher
from kernelexec.remote.service import Service


class SessionManager:
    """Starts a kernel for each session id, and reuses it."""

    def __init__(self, launcher: Launcher | Service, **options: Unpack[ManagerKeywords]) -> None:
        """`launcher` says how kernels start. An option that it cannot honour raises `OptionError`."""
        self._handle = PoolHandle(launcher, options)

    def session(self, session_id: str, **options: Unpack[SessionKeywords]) -> Session:
        """Returns the session with this id, which is created on its first call and keeps its own `options`."""
        return Session(self._handle.session(session_id, **options))

    def sessions(self) -> list[SessionInfo]:
        """Lists the live and saved sessions."""
        return Caller.wait(self._handle.sessions())

    def delete(self, session_id: str) -> bool:
        """Ends the session with this id and removes its saved state. Returns whether it existed."""
        return Caller.wait(self._handle.delete(session_id))

    def warm_up(self) -> None:
        """Returns once new sessions start at full speed. Making a tool or a session begins that work."""
        Caller.wait(self._handle.warm_up())

    def close(self) -> None:
        """Ends every kernel. With a `state_dir`, each session is saved first."""
        Caller.wait(self._handle.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
