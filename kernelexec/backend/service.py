"""Sessions that a service keeps: ours or a vendor's."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from kernelexec.backend.cell import Cell
from kernelexec.backend.interface import PoolBackend, SessionBackend
from kernelexec.errors import ClosedError, UnsupportedError
from kernelexec.options import Arguments

T = TypeVar("T")
S = TypeVar("S", bound=SessionBackend)


class Service(ABC):
    """Takes a launcher's place in a session manager."""

    _options: ClassVar[type[Arguments]]

    @abstractmethod
    def _open_pool(self, options: Arguments) -> PoolBackend:
        """Makes no connection yet."""


@dataclass
class _Entry(Generic[S]):
    session: S
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    closed: bool = False


class ServicePool(PoolBackend, Generic[S]):
    """Keeps each session's calls in order, which requests that race to a service would not be."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry[S]] = {}

    @abstractmethod
    def _make_session(self, session_id: str, *, durable: bool) -> S:
        """Only an object: the service is first asked when the session needs it."""

    @property
    def open_sessions(self) -> dict[str, S]:
        return {session_id: entry.session for session_id, entry in self._entries.items()}

    async def use(
        self,
        session_id: str,
        operation: Callable[[S], Awaitable[T]],
        directory: Path | None = None,
        *,
        durable: bool = True,
    ) -> T:
        if directory:
            raise UnsupportedError("A working_directory is a folder of this machine, which the service cannot see")
        if session_id not in self._entries:
            self._entries[session_id] = _Entry(self._make_session(session_id, durable=durable))
        entry = self._entries[session_id]
        async with entry.turn:
            if self.is_closed or entry.closed:
                raise ClosedError(f"Session {session_id!r} was closed")
            return await operation(entry.session)

    async def interrupt(self, session_id: str, only: Cell | None = None) -> bool:
        entry = self._entries.get(session_id)
        return entry is not None and entry.session.interrupt(only)

    async def forget(self, session_id: str) -> S | None:
        """Stops the session's running call and refuses its waiting ones. The service's side is left as it is."""
        entry = self._entries.pop(session_id, None)
        if entry is None:
            return None
        entry.closed = True
        entry.session.interrupt()
        async with entry.turn:
            return entry.session
