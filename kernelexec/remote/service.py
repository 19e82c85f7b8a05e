"""The base of the backends whose sessions are kept elsewhere: by our service, on Ray, or by a vendor."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from kernelexec import background
from kernelexec.backends.base import PoolBackend, SessionBackend
from kernelexec.backends.cell import Cell
from kernelexec.backends.targets import Target
from kernelexec.backends.turns import Queue, Turn
from kernelexec.errors import UnsupportedError, executor_is_closed
from kernelexec.network.secrets import Secret
from kernelexec.operations.base import Access
from kernelexec.options import Arguments, OnAudit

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


@dataclass(eq=False)
class _SessionClient(Queue, Generic[S]):
    session: S

    async def drain(self) -> None:
        """Waits for the calls that a closed queue still has in turn."""
        async with self.turn.take():
            pass


class ServicePool(PoolBackend, Generic[S]):
    """Keeps each session's calls in order, which requests that race to a service would not be."""

    keeps_sessions: ClassVar[bool] = False
    """If true, the service has all of a session's state, and takes other calls while a cell runs."""
    sees_directories: ClassVar[bool] = False
    """This says whether a path of this machine can be a session's working directory."""

    def __init__(self, on_audit: OnAudit | None, secrets: Mapping[str, Secret] | None = None) -> None:
        super().__init__(on_audit, secrets)
        self._clients: dict[str, _SessionClient[S]] = {}

    @abstractmethod
    def _make_session(self, session_id: str) -> S:
        """Returns a session's client, without contacting the service yet."""

    @property
    def open_sessions(self) -> dict[str, S]:
        return {session_id: client.session for session_id, client in self._clients.items()}

    def has(self, session_id: str) -> bool:
        return session_id in self._clients

    async def use(
        self, target: Target, work: Callable[[S], Awaitable[T]], *, cell: Cell | None = None, access: Access = "in_turn"
    ) -> T:
        if target.directory and not self.sees_directories:
            raise UnsupportedError("A working_directory is a folder of this machine, which the service cannot see")
        client = self._client(target.session_id)
        with self._calling(client, IDLE_SECONDS):
            async with self._admitted(client.turn, access, cell):
                self._require_open(client)
                return await work(client.session)

    async def use_last(self, session_id: str, work: Callable[[S], Awaitable[T]]) -> T:
        """Stops the session's running call, refuses its waiting ones, and runs `work` ahead of any later ones."""
        earlier, client = self._close_client(session_id), self._client(session_id)
        with self._calling(client, 0):
            async with client.turn.take():
                self._require_open(client)
                if earlier:
                    await earlier.drain()
                return await work((earlier or client).session)

    async def interrupt(self, target: Target) -> bool:
        client = self._clients.get(target.session_id)
        return client is not None and client.session.interrupt()

    async def forget(self, session_id: str) -> S | None:
        """Stops the session's running call and refuses its waiting ones. The service's side is left as it is."""
        client = self._close_client(session_id)
        if client is None:
            return None
        await client.drain()
        return client.session

    def _client(self, session_id: str) -> _SessionClient[S]:
        if session_id not in self._clients:
            self._clients[session_id] = _SessionClient(session_id, self._make_session(session_id))
        return self._clients[session_id]

    def _close_client(self, session_id: str) -> _SessionClient[S] | None:
        if client := self._clients.pop(session_id, None):
            client.closed = True
            client.session.interrupt()
            client.cancel_timer()
        return client

    def _require_open(self, client: _SessionClient[S]) -> None:
        client.require_open()
        if self.is_closed:
            raise executor_is_closed()

    @contextlib.contextmanager
    def _calling(self, client: _SessionClient[S], keep_seconds: float) -> Iterator[None]:
        """Goes around a call. An idle client is dropped after `keep_seconds`, if a new one would know as much."""
        client.cancel_timer()
        try:
            with client.calling():
                yield
        finally:
            if self.keeps_sessions and not (client.callers or client.closed):
                client.set_timer(keep_seconds, lambda: self._clients.pop(client.session_id))

    @contextlib.asynccontextmanager
    async def _admitted(self, turn: Turn, access: Access, cell: Cell | None) -> AsyncIterator[None]:
        if access == "at_once":
            yield
            return
        async with turn.take(access):
            is_shared = self.keeps_sessions and access == "in_turn"
            timer = background.get_loop().call_later(0 if cell else _ARRIVAL_SECONDS, turn.share) if is_shared else None
            try:
                yield
            finally:
                if timer:
                    timer.cancel()
