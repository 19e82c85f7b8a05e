"""The one client of sessions in another process. HTTP and Ray subclass it, and only carry its messages."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import uuid
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from kernelexec import background, errors
from kernelexec.backends import transfers
from kernelexec.backends.base import SessionBackend
from kernelexec.backends.cell import Cell
from kernelexec.backends.execution import NEVER_STARTED, Execution
from kernelexec.backends.report import Report
from kernelexec.backends.seeds import MissingSeedsError, Offers, Seed, SeedOffer
from kernelexec.backends.targets import Target
from kernelexec.backends.tool_calls import ToolCalls
from kernelexec.background import offload
from kernelexec.models import Event, ExecutionResult
from kernelexec.models.jobs import JobInfo, ToolAnswer, ToolCall
from kernelexec.models.notices import as_fields, notices_of
from kernelexec.network.secrets import Secret
from kernelexec.operations import Operation, jobs
from kernelexec.operations.base import MAX_POLL_SECONDS
from kernelexec.operations.files import PART_BYTES, WriteFile
from kernelexec.operations.processes import StartCommand
from kernelexec.operations.sessions import Delete, Fork, Interrupt, OfferSeeds, Release
from kernelexec.operations.state import Configure
from kernelexec.options import OnAudit
from kernelexec.platforms.sandbox_options import SessionOptions
from kernelexec.remote.service import ServicePool
from kernelexec.tools import Tool

T = TypeVar("T")
S = TypeVar("S", bound="RpcSession")
OnEvent = Callable[[Event | ToolCall], None]

CLOSE_SECONDS = 10
_LARGEST_WHOLE_FILE = 100 * 2**20
_FIRST_STOP_PAUSE = 0.02
_LONGEST_STOP_PAUSE = 0.5


class NotStarted(Exception):
    """The call was interrupted before the server began on it."""


@dataclasses.dataclass
class OutgoingCall:
    """A request on its way to a server, with all that it says of its session."""

    target: Target
    options: SessionOptions | None = None
    execution: Execution | None = None
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    stopped: asyncio.Future[None] = dataclasses.field(default_factory=asyncio.Future)


class RpcSession(SessionBackend):
    """The client of a session in another process."""

    def __init__(self, pool: "RpcPool[Any]") -> None:
        self._pool = pool
        self._untold = Report()
        self._call: OutgoingCall | None = None
        self._stopping: asyncio.Task[None] | None = None

    @abstractmethod
    async def _send_cell(
        self, call: OutgoingCall, request: jobs.Submit, offers: Offers, receive: OnEvent
    ) -> ExecutionResult:
        """Has the server run the call's cell, and passes on its events and its calls to this client's tools."""

    @abstractmethod
    async def _send_answer(self, call: OutgoingCall, answer: ToolAnswer) -> None:
        """Gives the call's cell the result of a tool."""

    @abstractmethod
    async def _send_operation(self, call: OutgoingCall, operation: Operation[T]) -> T:
        """Has the server carry out an operation."""

    @abstractmethod
    async def _send_seeds(self, call: OutgoingCall, offers: Offers) -> bool:
        """Offers seeds without a cell, and returns whether the server has the session."""

    @abstractmethod
    async def _send_stop(self, call: OutgoingCall) -> bool:
        """Asks the server to stop the call's cell, and returns whether it knows the cell yet."""

    @abstractmethod
    async def _pack_seed(self, seed: Seed) -> object:
        """Returns a seed's value in the transport's form."""

    async def run(self, execution: Execution) -> ExecutionResult:
        pool, target = self._pool, execution.target
        request, tools = execution.cell.to_request(pool.tools, pool.timeout), ToolCalls(pool.tools, execution)

        def receive(event: Event | ToolCall) -> None:
            if isinstance(event, ToolCall):
                tools.serve(event, functools.partial(self._send_answer, call))
            elif execution.on_event:
                execution.on_event(event)

        try:
            with (
                pool.delivering(target) as options,
                self._interruptible(OutgoingCall(target, options, execution)) as call,
            ):
                result = await self._negotiate(
                    target, execution.seeds, lambda offers: self._send_cell(call, request, offers, receive)
                )
        except NotStarted:
            return execution.never_started()
        finally:
            tools.abandon()
        if result.error != NEVER_STARTED:
            _mark_offered(execution.seeds)
        return self._with_untold(execution, result)

    async def send(self, target: Target, operation: Operation[T]) -> T:
        """Has the server carry out an operation, now that it is its turn."""
        if isinstance(operation, WriteFile) and len(operation.content) > _LARGEST_WHOLE_FILE:
            parts, send = _parts_of(operation.content), functools.partial(self.send, target)
            await transfers.upload(send, operation.path, parts, len(operation.content))
            return cast(T, None)
        with contextlib.ExitStack() as stack:
            options = stack.enter_context(self._pool.delivering(target)) if operation.takes_options else None
            call = OutgoingCall(target, options)
            if isinstance(operation, OfferSeeds):
                return cast(T, await self._offer(call, self.offered_seeds.accept(operation.seeds)))
            if operation.is_interruptible:
                stack.enter_context(self._interruptible(call))
            try:
                return await self._send_operation(call, operation)
            except NotStarted:
                name = operation.public_name
                raise operation.failure(f"The call to {name}() was interrupted before it started") from None

    def interrupt(self) -> bool:
        call = self._call
        if call is None:
            return False
        if not call.stopped.done():
            call.stopped.set_result(None)
        if self._stopping:  # A cell that has caught one interrupt gets another.
            self._stopping.cancel()
        self._stopping = background.start(self._stop(call))
        return True

    @contextlib.contextmanager
    def _interruptible(self, call: OutgoingCall) -> Iterator[OutgoingCall]:
        self._call = call
        try:
            yield call
        finally:
            if self._stopping:
                self._stopping.cancel()
            self._call = self._stopping = None

    async def _stop(self, call: OutgoingCall) -> None:
        """Repeats an interrupt until the server has the call, since the interrupt may overtake it on the way."""
        pause = _FIRST_STOP_PAUSE
        with contextlib.suppress(errors.KernelExecError):  # The call itself meets the same trouble, and reports it.
            while not await (self._send_stop(call) if call.execution else self.send(call.target, Interrupt())):
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_STOP_PAUSE)

    async def _offer(self, call: OutgoingCall, seeds: Mapping[str, Seed]) -> bool:
        exists = await self._negotiate(call.target, seeds, functools.partial(self._send_seeds, call))
        if exists:
            _mark_offered(seeds)
        return exists

    async def _negotiate(self, target: Target, seeds: Mapping[str, Seed], send: Callable[[Offers], Awaitable[T]]) -> T:
        """Offers the seeds' digests first, and sends again with those values that the server lacks."""
        wanted = {name for name, seed in seeds.items() if seed.forced or target.is_one_off}
        while True:
            offers = {
                name: SeedOffer(
                    seed.digest or await offload(seed.compute_digest),
                    seed.forced,
                    await self._pack_seed(seed) if name in wanted else None,
                    seed.replaces,
                    seed.repeated,
                )
                for name, seed in seeds.items()
            }
            try:
                return await send(offers)
            except MissingSeedsError as error:
                if not (missing := (seeds.keys() & error.names) - wanted):
                    raise
                wanted |= missing

    def _with_untold(self, execution: Execution, result: ExecutionResult) -> ExecutionResult:
        """Adds the notices of results that nobody read. The server cannot know of a caller that gives up so late."""
        untold = self._untold
        has_earlier = bool(untold.notices)
        untold.add(*notices_of(result), is_loss=result.state == "lost")
        if has_earlier:
            state = "lost" if untold.state == "lost" else result.state
            result = result.model_copy(update=as_fields(untold.notices) | {"state": state})
        untold.close(execution, result.execution_count)
        return result


class RpcPool(ServicePool[S]):
    """The client of a server that keeps sessions, which other clients may share. It forwards every operation."""

    keeps_sessions = True

    def __init__(
        self,
        on_audit: OnAudit | None,
        tools: Mapping[str, Tool],
        timeout: float | None,
        secrets: Mapping[str, Secret] | None = None,
    ) -> None:
        super().__init__(on_audit, secrets)
        self.tools = tools
        self.timeout = timeout

    @abstractmethod
    async def _has_state_dir(self) -> bool:
        """Tells whether the server keeps a session that is closed."""

    def check_session_options(self, session_id: str, options: SessionOptions) -> None:
        """Leaves that to the server."""

    @contextlib.contextmanager
    def delivering(self, target: Target) -> Iterator[SessionOptions | None]:
        """Yields the options for a request that is being sent. Its secrets are then kept out of audit events."""
        with self.given_options.delivering(target) as options:
            self.secrets.replace(target.session_id, options.secrets if options else None)
            yield options

    async def submit_cell(self, target: Target, cell: Cell) -> JobInfo:
        here = Execution(target, cell)  # The server has the real one. This one holds what the tools need.
        info = await self._submit(target, cell.to_request(self.tools, self.timeout), here)
        if self.tools or cell.tools:
            background.start(self._serve_tools(target, info.id, ToolCalls(self.tools, here)))
        return info

    async def _with_last_files(self, session: SessionBackend, result: ExecutionResult) -> ExecutionResult:
        return result  # The server has added them.

    async def _perform(self, target: Target, operation: Operation[T]) -> T:
        was_interrupted = False
        if operation.stops_cell or isinstance(operation, Interrupt | Release):
            was_interrupted = await self.interrupt(target)
        result: Any
        match operation:
            case Interrupt() if was_interrupted:
                result = True
            case jobs.Submit():
                result = await self._submit(target, operation)
            case Delete() | Release():
                result = await self._end(target, operation)
            case _:
                result = await self._forward(target, operation)
        if isinstance(operation, Fork):
            for fork_id in operation.session_ids:
                self.secrets.copy(target.session_id, fork_id)
        elif isinstance(operation, Configure):
            self.secrets.replace(target.session_id, operation.options.secrets)
        return cast(T, result)

    async def _forward(self, target: Target, operation: Operation[T]) -> T:
        if isinstance(operation, jobs.Submit | StartCommand) and operation.default_timeout is None:
            operation = cast("Operation[T]", operation.model_copy(update={"default_timeout": self.timeout}))
        return await self.use(target, lambda session: session.send(target, operation), access=operation.access)

    async def _end(self, target: Target, operation: Operation[Any]) -> Any:
        """Closes or deletes a session. Unless it is kept, the calls that still wait for it are refused."""

        async def send(session: S) -> Any:
            # The server deletes a one-off session with its cell, even if this process has died by then.
            return target.is_one_off or await session.send(target, operation)

        is_kept = isinstance(operation, Release) and await self._has_state_dir()
        result = await (self.use(target, send) if is_kept else self.use_last(target.session_id, send))
        self.secrets.forget(target.session_id)
        return result

    async def _submit(self, target: Target, operation: jobs.Submit, here: Execution | None = None) -> JobInfo:
        if not self.auditor.is_on:
            return await self._forward(target, operation)
        context = here.cell.context if here else contextvars.copy_context()
        record = self.auditor.begin_cell(
            target.session_id, operation.code, operation.language, operation.input_files, context
        )
        info = await record.unless_it_fails(self._forward(target, operation))
        self.auditor.follow(info.id, record, jobs.FollowJob(job_id=info.id), functools.partial(self._forward, target))
        if here:
            here.record = record
        return info

    async def _serve_tools(self, target: Target, job_id: str, tools: ToolCalls) -> None:
        """Answers a job's calls to this client's tools, until the job ends or the server cannot be reached."""

        async def send(answer: ToolAnswer) -> None:
            await self._forward(target, jobs.AnswerToolCall(job_id=job_id, answer=answer))

        poll = jobs.GetToolCalls(job_id=job_id, seconds=MAX_POLL_SECONDS)
        with contextlib.suppress(errors.KernelExecError):
            while (calls := await self._forward(target, poll)) is not None:
                for call in calls:
                    tools.serve(call, send)
                    poll = poll.model_copy(update={"after": call.number})
        tools.abandon()

    async def _stop_calls(self, seconds: float) -> None:
        """Stops this client's calls, and waits up to `seconds` for them. Named sessions stay on the server."""
        self.is_closed = True
        if endings := [background.start(self.forget(session_id)) for session_id in self.open_sessions]:
            await asyncio.wait(endings, timeout=seconds)


def _mark_offered(seeds: Mapping[str, Seed]) -> None:
    for seed in seeds.values():
        seed.forced, seed.repeated = False, True


async def _parts_of(content: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(content), PART_BYTES):
        yield content[start : start + PART_BYTES]
