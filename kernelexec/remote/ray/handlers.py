"""How a host serves a driver's calls: the calls in progress, and a handler for each."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from kernelexec import background
from kernelexec.backends.base import Forks, SessionBackend
from kernelexec.backends.cell import Cell
from kernelexec.backends.relay import Relay
from kernelexec.background import offload
from kernelexec.models import AuditEvent, Event, ExecutionResult, SessionInfo
from kernelexec.models.jobs import ToolCall
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.operations import Operation
from kernelexec.remote import rpc
from kernelexec.remote.ray import state_archive
from kernelexec.remote.ray.hosted import HostedSessions, HostPool
from kernelexec.remote.ray.messages import CellRequest, Request, Update, poll_seconds
from kernelexec.remote.ray.seeds import SeedCache
from kernelexec.session.forks import ForkSource
from kernelexec.session.session import LocalSession
from kernelexec.workspace import remove_tree

T = TypeVar("T")


class HostCall:
    """A request in progress on a host, which its driver follows by asking for updates."""

    def __init__(
        self, request: Request, forget: Callable[[], object], take_audit: Callable[[], list[AuditEvent]]
    ) -> None:
        self.request = request
        self.cell: Cell | None = None
        self.relay: Relay | None = None
        self.session: SessionBackend | None = None
        """This is set while the call has its session's turn."""
        self.stop_requested = False
        self._forget = forget
        self._take_audit = take_audit
        self._audit: list[AuditEvent] = []
        self._events: list[Event | ToolCall] = []
        self._outcome: tuple[object] | None = None
        self._changed = asyncio.Event()
        self._lease: asyncio.TimerHandle | None = None

    def publish(self, item: Event | ToolCall) -> None:
        self._events.append(item)
        self._changed.set()

    def finish(self, value: object) -> None:
        self._outcome = (value,)
        self._audit += self._take_audit()
        self._changed.set()

    async def update(self) -> Update:
        if self._lease:
            self._lease.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(poll_seconds(self.request.timeout)):
                await self._changed.wait()
        self._changed.clear()
        events, self._events = self._events, []
        if self._outcome:
            self._forget()
            return Update(events, True, *self._outcome, audit=self._audit)
        self._await_driver()
        return Update(events, audit=self._take_audit())

    def stop(self, *, abandoned: bool) -> None:
        self.stop_requested = True
        if self.cell:
            self.cell.stop_requested = True
            self.cell.abandoned |= abandoned
        if self.session:
            self.session.interrupt()

    def _await_driver(self) -> None:
        self._lease = background.get_loop().call_later(self.request.timeout, self._lose_driver)

    def _lose_driver(self) -> None:
        """Stops the call of a silent driver.

        The outcome is kept a while longer, in case the driver was only stalled.
        """
        if self._outcome and self.stop_requested:
            self._forget()
        else:
            self.stop(abandoned=True)
            self._await_driver()


class Handlers:
    """Serves a driver's requests about one session. `Request.handler` names one of the public methods."""

    def __init__(self, pool: HostPool, sessions: HostedSessions) -> None:
        self._pool = pool
        self._sessions = sessions
        self._seeds = SeedCache()

    async def run(self, call: HostCall, request: CellRequest, offers: rpc.Offers) -> ExecutionResult:
        cell = call.cell = Cell(
            request.code,
            self._pool.languages.get(request.language),
            request.options,
            request.input_files,
            on_event=call.publish if request.streams else None,
            default_timeout=request.default_timeout,
            table_data=request.table_data,
            is_last=not call.request.durable,
            awaits_seeds=bool(offers),
            stop_requested=request.stop_requested or call.stop_requested,
            abandoned=request.abandoned,
        )
        call.relay = Relay(cell, request.tools, call.publish)

        async def run(session: SessionBackend) -> ExecutionResult:
            cell.seeds = rpc.accept_seeds(session, offers)
            result = await session.run(cell)
            return result if call.request.durable else await self._pool.last_result(session, result)

        try:
            offers = await self._seeds.unpack(offers)
            return await self._in_turn(call, run, cell)
        finally:
            call.cell = None
            if not call.request.durable:  # The host does this, since the driver may have died.
                await self._pool.delete(call.request.session_id)

    async def perform(self, call: HostCall, encoded: rpc.EncodedOperation) -> object:
        async def perform(operation: Operation[T]) -> T:
            async def unless_stopped(session: SessionBackend) -> T:
                if call.stop_requested:
                    raise rpc.not_started(operation)
                return await session.perform(operation)

            request = call.request
            if operation.is_interruptible:
                return await self._in_turn(call, unless_stopped)
            return await self._pool.perform(request.session_id, operation, request.directory, durable=request.durable)

        return await rpc.dispatch(encoded, perform)

    async def offer(self, call: HostCall, offers: rpc.Offers) -> None:
        offers = await self._seeds.unpack(offers)
        await self._in_turn(call, lambda session: session.offer(rpc.accept_seeds(session, offers)))

    async def fork(self, call: HostCall, forks: Forks, tickets: list[int]) -> None:
        with self._sessions.entered(forks.session_ids, tickets):
            await self._pool.fork(call.request.session_id, forks)

    async def export(self, call: HostCall, at: str | None) -> list[Any]:
        """Returns a state of the session as the pieces of an archive, for `fork_from`."""

        async def pack(session: LocalSession) -> list[Any]:
            folder = self._pool.factory.scratch.new_folder("state")
            try:
                async with ForkSource.of(session, at, can_branch=False) as source:
                    await offload(source.export, folder)
                return await offload(state_archive.pack, folder)
            finally:
                await offload(remove_tree, folder)

        return await self._pool.use(call.request.session_id, pack, access="barrier")

    async def fork_from(self, call: HostCall, pieces: list[Any], forks: Forks, tickets: list[int]) -> None:
        """Makes forks of a session that is on another node."""
        with self._sessions.entered(forks.session_ids, tickets):
            folder = self._pool.factory.scratch.new_folder("state")
            try:
                await offload(state_archive.unpack, pieces, folder)
                async with self._pool.reserving(forks) as make:
                    await make(await offload(ForkSource.read, folder))
            finally:
                await offload(remove_tree, folder)

    async def hibernate(self, call: HostCall) -> list[str]:
        return await self._pool.hibernate(call.request.session_id)

    async def release(self, call: HostCall) -> None:
        await self._pool.release(call.request.session_id)

    async def delete(self, call: HostCall) -> bool:
        self._pool.take_losses(call.request.session_id)
        return await self._pool.delete(call.request.session_id)

    async def interrupt(self, call: HostCall) -> bool:
        return await self._pool.interrupt(call.request.session_id)

    async def exists(self, call: HostCall) -> bool:
        return await self._pool.exists(call.request.session_id)

    async def saved_sessions(self, call: HostCall) -> list[SessionInfo]:
        return [info for info in await self._pool.describe() if info.status == "saved"]

    async def language(self, call: HostCall, name: str) -> tuple[str, str]:
        language = await offload(self._pool.languages.get, name)
        return language.name, language.family

    async def language_names(self, call: HostCall) -> list[str]:
        return await offload(self._pool.languages.names)

    async def environment(self, call: HostCall) -> ExecutionEnvironment:
        return await offload(self._pool.environment)

    async def _in_turn(
        self, call: HostCall, work: Callable[[SessionBackend], Awaitable[T]], cell: Cell | None = None
    ) -> T:
        async def operate(session: SessionBackend) -> T:
            call.session = session
            try:
                return await work(session)
            finally:
                call.session = None

        request = call.request
        return await self._pool.use(request.session_id, operate, request.directory, durable=request.durable, cell=cell)
