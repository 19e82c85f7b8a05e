"""How a host serves a driver's calls: the calls in progress, their host tools, and a handler for each."""

import asyncio
import builtins
import contextlib
import contextvars
import io
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from kernelexec import background
from kernelexec.backends import rpc
from kernelexec.backends.base import Forks, SessionBackend
from kernelexec.backends.cell import Cell
from kernelexec.backends.local.forks import Source, export
from kernelexec.backends.local.origin import Origin
from kernelexec.backends.local.session import LocalSession
from kernelexec.backends.ray import parcels
from kernelexec.backends.ray.hosted import HostedSessions, HostPool
from kernelexec.backends.ray.messages import CellRequest, Request, ToolAnswer, ToolCall, Update, poll_seconds
from kernelexec.backends.ray.seeds import SeedCache
from kernelexec.background import offload
from kernelexec.models import Event, ExecutionResult, SessionInfo
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.operations import Operation
from kernelexec.tools import Tool
from kernelexec.workspace import remove_tree
from kernelexec_kernel import values

T = TypeVar("T")


class HostCall:
    """A request in progress on a host, which its driver follows by asking for updates."""

    def __init__(self, request: Request, forget: Callable[[], object]) -> None:
        self.request = request
        self.cell: Cell | None = None
        self.session: SessionBackend | None = None
        """This is set while the call has its session's turn."""
        self.stop_requested = False
        self._forget = forget
        self._events: list[Event | ToolCall] = []
        self._outcome: tuple[object] | None = None
        self._changed = asyncio.Event()
        self._lease: asyncio.TimerHandle | None = None
        self._answers: dict[int, asyncio.Future[ToolAnswer]] = {}
        self._numbers = itertools.count()

    def publish(self, item: Event | ToolCall) -> None:
        self._events.append(item)
        self._changed.set()

    def finish(self, value: object) -> None:
        self._outcome = (value,)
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
            return Update(events, True, *self._outcome)
        self._await_driver()
        return Update(events)

    def stop(self, *, abandoned: bool) -> None:
        self.stop_requested = True
        if self.cell:
            self.cell.stop_requested = True
            self.cell.abandoned |= abandoned
        if self.session:
            self.session.interrupt()

    async def ask_driver(self, tool: str, arguments: bytes) -> ToolAnswer:
        number = next(self._numbers)
        answer: asyncio.Future[ToolAnswer] = background.get_loop().create_future()
        self._answers[number] = answer
        try:
            self.publish(ToolCall(number, tool, arguments))
            return await answer
        finally:
            del self._answers[number]

    def answer(self, answer: ToolAnswer) -> None:
        if (awaited := self._answers.get(answer.number)) and not awaited.done():
            awaited.set_result(answer)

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


current_call: contextvars.ContextVar[HostCall] = contextvars.ContextVar("current_call")


class ToolProxy(Tool):
    """A host tool on a node. It passes any arguments to the driver, where the real function checks them and runs."""

    def __init__(self, description: dict[str, Any]) -> None:
        async def relay(*args: Any, **kwargs: Any) -> object:
            answer = await current_call.get().ask_driver(self.name, await offload(_dump, [list(args), kwargs]))
            if raised := answer.raised:
                raise type(raised["name"], (getattr(builtins, raised["base"]),), {})(*raised["arguments"])
            return await offload(values.load, io.BytesIO(answer.result))

        super().__init__(description["name"], relay)
        self._description = description

    def describe(self) -> dict[str, Any]:
        return self._description


def _dump(value: object) -> bytes:
    file = io.BytesIO()
    values.dump(value, file)
    return file.getvalue()


class Handlers:
    """Serves a driver's requests about one session. `Request.handler` names one of the public methods."""

    def __init__(self, pool: HostPool, sessions: HostedSessions) -> None:
        self._pool = pool
        self._sessions = sessions
        self._seeds = SeedCache()

    async def run(self, call: HostCall, request: CellRequest, offers: rpc.Offers) -> ExecutionResult:
        context = contextvars.Context()
        context.run(current_call.set, call)
        cell = call.cell = Cell(
            request.code,
            self._pool.languages.get(request.language),
            request.options,
            request.input_files,
            on_event=call.publish if request.streams else None,
            context=context,
            loop=background.get_loop(),
            stop_requested=request.stop_requested or call.stop_requested,
            abandoned=request.abandoned,
        )

        async def run(session: SessionBackend) -> ExecutionResult:
            cell.seeds = rpc.accept_seeds(session, offers)
            return await session.run(cell)

        try:
            offers = await self._seeds.unpack(offers)
            return await self._in_turn(call, run, None if offers else cell)
        finally:
            call.cell = None
            if not call.request.durable:  # The host does this, since the driver may have died.
                await self._pool.delete(call.request.session_id)

    async def perform(self, call: HostCall, encoded: rpc.EncodedOperation) -> object:
        async def perform(session: SessionBackend, operation: Operation[T]) -> T:
            if call.stop_requested and operation.is_interruptible:
                raise rpc.not_started(operation)
            return await session.perform(operation)

        return await rpc.dispatch(encoded, lambda each: self._in_turn(call, lambda session: perform(session, each)))

    async def offer(self, call: HostCall, offers: rpc.Offers) -> None:
        offers = await self._seeds.unpack(offers)
        await self._in_turn(call, lambda session: session.offer(rpc.accept_seeds(session, offers)))

    async def fork(self, call: HostCall, forks: Forks, tickets: list[int]) -> None:
        with self._sessions.entered(forks.session_ids, tickets):
            await self._pool.fork(call.request.session_id, forks)

    async def export(self, call: HostCall, at: str | None) -> list[Any]:
        """Returns a state of the session as a parcel, for `fork_from`."""

        async def pack(session: LocalSession) -> list[Any]:
            async with (
                Source.of(session, at, can_branch=False) as source,
                session.checkpointer.draft() as (target, report),
            ):
                await export(source, target, report)
                return await offload(parcels.pack, target.saved.folder)

        return await self._pool.use(call.request.session_id, pack)

    async def fork_from(self, call: HostCall, parcel: list[Any], forks: Forks, tickets: list[int]) -> None:
        """Makes forks of a session that is on another node."""
        with self._sessions.entered(forks.session_ids, tickets):
            folder = self._pool.factory.scratch.new_folder("parcel")
            try:
                await offload(parcels.unpack, parcel, folder)
                async with self._pool.reserving(forks) as make:
                    await make(Source(Origin.read(folder)))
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
