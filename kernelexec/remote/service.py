"""The base of the backends whose sessions are kept elsewhere: by our service, on Ray, or by a vendor."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from kernelexec import background
from kernelexec.backends.base import PoolBackend, SessionBackend
from kernelexec.backends.cell import Cell
from kernelexec.backends.turns import Turn
from kernelexec.errors import ClosedError, UnsupportedError
from kernelexec.network.secrets import Secret
from kernelexec.operations.base import Access
from kernelexec.operations.state import Configure
from kernelexec.options import Arguments, OnAudit
from kernelexec.platforms.sandbox_options import SessionOptions

T = TypeVar("T")
S = TypeVar("S", bound=SessionBackend)

IDLE_SECONDS = 600.0
# A call may be waiting there behind a job. By now it has its place in the service's own order, so guests may follow.
_ARRIVAL_SECONDS = 1


class Service(ABC):
    """Takes a launcher's place in a session manager."""

    _options: ClassVar[type[Arguments]]

    @abstractmethod
    def _open_pool(self, options: Arguments) -> PoolBackend:
        """Makes no connection yet."""


@dataclass
class _Entry(Generic[S]):
    session: S
    turn: Turn = field(default_factory=Turn)
    options_turn: Turn = field(default_factory=Turn)
    """Options go ahead of calls, so they keep their order even where they do not take the `turn`."""
    options: SessionOptions | None = None
    """These are the options that the service took last."""
    callers: int = 0
    timer: asyncio.TimerHandle | None = None
    closed: bool = False

    async def drain(self) -> None:
        """Waits for the calls that a closed entry still has in turn."""
        async with self.options_turn.take(), self.turn.take():
            pass


class ServicePool(PoolBackend, Generic[S]):
    """Keeps each session's calls in order, which requests that race to a service would not be."""

    runs_beside_cells: ClassVar[bool] = False
    """This says whether the service can take other calls while a cell runs."""

    def __init__(self, on_audit: OnAudit | None, secrets: Mapping[str, Secret] | None = None) -> None:
        super().__init__(on_audit, secrets)
        self._entries: dict[str, _Entry[S]] = {}

    @abstractmethod
    def _make_session(self, session_id: str, *, durable: bool) -> S:
        """Returns a session's client, without contacting the service yet."""

    def _can_remake(self, session: S) -> bool:
        """Tells whether a new client could learn all that this one knows from the service.

        If so, an idle one is dropped.
        """
        return False

    @property
    def open_sessions(self) -> dict[str, S]:
        return {session_id: entry.session for session_id, entry in self._entries.items()}

    async def use(
        self,
        session_id: str,
        work: Callable[[S], Awaitable[T]],
        directory: Path | None = None,
        *,
        durable: bool = True,
        cell: Cell | None = None,
        access: Access = "in_turn",
    ) -> T:
        if directory:
            raise UnsupportedError("A working_directory is a folder of this machine, which the service cannot see")
        entry = self._entry(session_id, durable=durable)
        return await self._in_turn(session_id, entry, work, IDLE_SECONDS, self._admitted(entry.turn, access, cell))

    async def _configure(self, session_id: str, operation: Configure, directory: Path | None, durable: bool) -> None:
        """Sends a session's options. Those that the service has taken before do not wait for the turn."""

        async def configure(session: S) -> None:
            access = "at_once" if operation.options == entry.options else operation.access
            await self.use(session_id, lambda _: session.perform(operation), directory, durable=durable, access=access)
            entry.options = operation.options
            self.secrets.replace(session_id, operation.options.secrets)

        entry = self._entry(session_id, durable=durable)
        await self._in_turn(session_id, entry, configure, IDLE_SECONDS, entry.options_turn.take())

    def _entry(self, session_id: str, *, durable: bool) -> _Entry[S]:
        if session_id not in self._entries:
            self._entries[session_id] = _Entry(self._make_session(session_id, durable=durable))
        return self._entries[session_id]

    @contextlib.asynccontextmanager
    async def _admitted(self, turn: Turn, access: Access, cell: Cell | None) -> AsyncIterator[None]:
        if access == "at_once":
            yield
            return
        async with turn.take(access):
            is_shared = self.runs_beside_cells and access == "in_turn"
            timer = background.get_loop().call_later(0 if cell else _ARRIVAL_SECONDS, turn.share) if is_shared else None
            try:
                yield
            finally:
                if timer:
                    timer.cancel()

    async def use_last(self, session_id: str, work: Callable[[S], Awaitable[T]]) -> T:
        """Stops the session's running call, refuses its waiting ones, and runs `work` ahead of any later ones."""
        earlier = self._close_entry(session_id)
        entry = self._entries[session_id] = _Entry(self._make_session(session_id, durable=True))

        async def last(fresh: S) -> T:
            if earlier:
                await earlier.drain()
            result = await work(earlier.session if earlier else fresh)
            self.secrets.forget(session_id)
            return result

        return await self._in_turn(session_id, entry, last, 0, entry.turn.take())

    async def interrupt(self, session_id: str, only: Cell | None = None) -> bool:
        entry = self._entries.get(session_id)
        return entry is not None and entry.session.interrupt(only)

    async def forget(self, session_id: str) -> S | None:
        """Stops the session's running call and refuses its waiting ones. The service's side is left as it is."""
        entry = self._close_entry(session_id)
        if entry is None:
            return None
        await entry.drain()
        return entry.session

    def _close_entry(self, session_id: str) -> _Entry[S] | None:
        if entry := self._entries.pop(session_id, None):
            entry.closed = True
            entry.session.interrupt()
            if entry.timer:
                entry.timer.cancel()
        return entry

    async def _in_turn(
        self,
        session_id: str,
        entry: _Entry[S],
        work: Callable[[S], Awaitable[T]],
        keep_seconds: float,
        admitted: contextlib.AbstractAsyncContextManager[object],
    ) -> T:
        if entry.timer:
            entry.timer.cancel()
        entry.callers += 1
        try:
            async with admitted:
                if self.is_closed or entry.closed:
                    raise ClosedError(f"Session {session_id!r} was closed")
                return await work(entry.session)
        finally:
            entry.callers -= 1
            if not (entry.callers or entry.closed) and self._can_remake(entry.session):
                entry.timer = background.get_loop().call_later(keep_seconds, self._entries.pop, session_id)
