"""What HTTP and Ray share: one client, one dispatcher, one seed negotiation and one mapping of errors.

A transport only carries messages. It subclasses `RpcSession` and `RpcPool` in the caller's process, and calls
`dispatch` and `accept_seeds` in the process that has the kernels.
"""

import asyncio
import contextlib
import contextvars
import copy
import functools
import uuid
import weakref
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from pydantic import Field

from kernelexec import background, errors
from kernelexec.backends import transfers
from kernelexec.backends.base import Forks, SessionBackend
from kernelexec.backends.cell import Cell, never_started
from kernelexec.backends.report import Report
from kernelexec.backends.seeds import Seed
from kernelexec.backends.tool_calls import ToolCalls
from kernelexec.background import offload
from kernelexec.models import ExecutionResult
from kernelexec.models.base import Model
from kernelexec.models.jobs import JobInfo, ToolAnswer
from kernelexec.network.secrets import Secret
from kernelexec.operations import OPERATIONS, Operation, jobs
from kernelexec.operations.base import MAX_POLL_SECONDS
from kernelexec.operations.files import PART_BYTES, WriteFile, check_path
from kernelexec.operations.processes import StartCommand
from kernelexec.operations.state import Configure
from kernelexec.options import OnAudit
from kernelexec.platforms.sandbox_options import SessionOptions
from kernelexec.remote.service import ServicePool
from kernelexec.tools import Tool, ToolDescription
from kernelexec.workspace.folder import file_content

T = TypeVar("T")
S = TypeVar("S", bound="RpcSession")

MAX_MESSAGE_CHARACTERS = 20_000
_LARGEST_WHOLE_FILE = 100 * 2**20
_FIRST_STOP_PAUSE = 0.02
_LONGEST_STOP_PAUSE = 0.5


class NotStarted(Exception):
    """The call was interrupted before the server began on it."""


class MissingSeedsError(errors.VariableError):
    """The server did nothing, because it was offered seeds whose values it does not have."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(f"Send the request again with the values of these seeds: {', '.join(names):.2000}")
        self.names = names


class Fault(Model):
    """An error as data, for its way from a server to a client."""

    kind: str
    """This is the name of a class in `kernelexec.errors`."""
    message: str
    reason: str | None = None
    """This may be `unknown_session`, `unknown_call`, `missing_seeds`, `key_reused` or `reply_dropped`."""
    missing_seeds: list[str] = Field(default_factory=list)

    @classmethod
    def of(cls, error: errors.KernelExecError) -> Self:
        """Describes an error by its nearest public class."""
        kind = next(each.__name__ for each in type(error).__mro__ if each.__name__ in errors.__all__)
        if isinstance(error, MissingSeedsError):
            return cls(kind=kind, message=str(error), reason="missing_seeds", missing_seeds=error.names)
        return cls(kind=kind, message=str(error))

    def to_error(self) -> errors.KernelExecError:
        """Returns the error to raise in the client. An unknown kind becomes the base class."""
        if self.reason == "missing_seeds":
            return MissingSeedsError(self.missing_seeds)
        kind: type[errors.KernelExecError] = getattr(
            errors, self.kind if self.kind in errors.__all__ else "KernelExecError"
        )
        return kind(self.message[:MAX_MESSAGE_CHARACTERS])


@dataclass(frozen=True)
class EncodedOperation:
    """An operation as data: its name, its arguments as JSON values, and the bytes of its `binary_field`."""

    method: str
    arguments: dict[str, Any]
    content: bytes | None


@dataclass(frozen=True)
class SeedOffer:
    """A seed's digest, with its value only if the server is thought to lack it."""

    digest: str
    forced: bool
    value: Any = None
    """On the way this is in the transport's own form. `accept_seeds` needs it as a `Seed`."""
    replaces: str | None = None
    repeated: bool = False


Offers = dict[str, SeedOffer]


@dataclass
class PendingCall:
    """A call that a client is making, and that may be interrupted."""

    cell: Cell | None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    stopped: asyncio.Future[None] = field(default_factory=asyncio.Future)
    is_stop_due: bool = False
    """This is set while the server has yet to be told of an interrupt."""


class RpcSession(SessionBackend):
    """The client of a session in another process."""

    def __init__(self, session_id: str, *, durable: bool) -> None:
        self._untold = Report()
        self.session_id = session_id
        self.durable = durable
        """A server deletes a session that is not durable with its cell, even if the client has died by then."""
        self._call: PendingCall | None = None
        self._stopping: asyncio.Task[None] | None = None

    @abstractmethod
    async def _send_cell(
        self, call: PendingCall, cell: Cell, files: dict[str, bytes], offers: Offers
    ) -> ExecutionResult:
        """Has the server run a cell, and passes its events to `cell.on_event`."""

    @abstractmethod
    async def _send_operation(self, call: PendingCall, operation: Operation[T], encoded: EncodedOperation) -> T:
        """Has the server `dispatch` an operation, and returns what `decode_result` makes of the reply."""

    @abstractmethod
    async def _send_seeds(self, offers: Offers) -> None:
        """Offers seeds without a cell."""

    @abstractmethod
    async def _send_stop(self, call: PendingCall) -> bool:
        """Asks the server to stop a call, and returns whether it knows the call yet."""

    @abstractmethod
    async def _pack_seed(self, seed: Seed) -> object:
        """Returns a seed's value in the transport's form."""

    async def run(self, cell: Cell) -> ExecutionResult:
        with self._interruptible(PendingCall(cell)) as call:
            if cell.stop_requested:
                call.stopped.set_result(None)
            files = await offload(_check_files, cell.input_files) if cell.input_files else {}
            try:
                result = await self._negotiate(cell.seeds, lambda offers: self._send_cell(call, cell, files, offers))
            except NotStarted:
                return never_started(self.session_id)
        # The other side cannot know of a caller that gives up once the result is on its way.
        untold = self._untold
        has_earlier = bool(untold.notices)
        (untold.lost if result.state == "lost" else untold.add)(*result.notices)
        if has_earlier:
            state = "lost" if untold.state == "lost" else result.state
            result = result.model_copy(update={"notices": untold.notices, "state": state})
        untold.close(cell, result.execution_count)
        return result

    async def perform(self, operation: Operation[T]) -> T:
        if isinstance(operation, WriteFile) and len(operation.content) > _LARGEST_WHOLE_FILE:
            await transfers.upload(self.perform, operation.path, _parts_of(operation.content), len(operation.content))
            return cast(T, None)
        call, binary = PendingCall(None), operation.binary_field
        with self._interruptible(call) if operation.is_interruptible else contextlib.nullcontext():
            arguments = operation.model_dump(mode="json", exclude={binary or ""})
            content = await offload(operation.encode_binary) if binary else None
            try:
                return await self._send_operation(
                    call, operation, EncodedOperation(operation.method, arguments, content)
                )
            except NotStarted:
                raise not_started(operation) from None

    async def offer(self, seeds: Mapping[str, Seed]) -> None:
        await self._negotiate(seeds, self._send_seeds)

    def interrupt(self, only: Cell | None = None) -> bool:
        call = self._call
        if call is None or (only and only is not call.cell):
            return False
        if call.cell:
            call.cell.stop_requested = True
        if not call.stopped.done():
            call.stopped.set_result(None)
        call.is_stop_due = True
        if self._stopping is None or self._stopping.done():
            self._stopping = background.start(self._stop(call))
        return True

    @contextlib.contextmanager
    def _interruptible(self, call: PendingCall) -> Iterator[PendingCall]:
        self._call = call
        try:
            yield call
        finally:
            if self._stopping:
                self._stopping.cancel()
            self._call = self._stopping = None

    async def _stop(self, call: PendingCall) -> None:
        """Repeats an interrupt until the server has the call, since the interrupt may overtake it on the way."""
        pause = _FIRST_STOP_PAUSE
        with contextlib.suppress(errors.KernelExecError):  # The call itself meets the same trouble, and reports it.
            while call.is_stop_due:
                call.is_stop_due = False
                if not await self._send_stop(call):
                    call.is_stop_due = True
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_STOP_PAUSE)

    async def _negotiate(self, seeds: Mapping[str, Seed], send: Callable[[Offers], Awaitable[T]]) -> T:
        """Offers the seeds' digests first, and sends again with those values that the server lacks."""
        wanted = {name for name, seed in seeds.items() if seed.forced or not self.durable}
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
                outcome = await send(offers)
            except MissingSeedsError as error:
                if not (missing := (seeds.keys() & error.names) - wanted):
                    raise
                wanted |= missing
            else:
                for seed in seeds.values():
                    seed.forced, seed.repeated = False, True
                return outcome


class RpcPool(ServicePool[S]):
    """The client of a server that keeps sessions, which other clients may share."""

    runs_beside_cells = True

    def __init__(
        self,
        on_audit: OnAudit | None,
        tools: Mapping[str, Tool],
        timeout: float | None,
        secrets: Mapping[str, Secret] | None = None,
    ) -> None:
        super().__init__(on_audit, secrets)
        self._tools = tools
        self._timeout = timeout

    async def submit(self, session_id: str, cell: Cell) -> JobInfo:
        files = await offload(_check_files, cell.input_files) if cell.input_files else {}
        tools = describe_tools(self._tools)
        operation = jobs.Submit(
            code=cell.code, language=cell.language.name, input_files=files, tools=tools, **dict(cell.options)
        )
        info = await self._submit(session_id, operation, cell)
        if tools:
            background.start(self._serve_tools(session_id, info.id, ToolCalls(self._tools, cell)))
        return info

    def check_session_options(self, session_id: str, options: SessionOptions) -> SessionOptions:
        return options

    async def last_result(self, session: SessionBackend, result: ExecutionResult) -> ExecutionResult:
        return result  # The other process has added the files, and deleted the session.

    async def _perform(self, session_id: str, operation: Operation[T], directory: Path | None, durable: bool) -> T:
        if isinstance(operation, jobs.Submit):
            return cast(T, await self._submit(session_id, operation, None))
        if isinstance(operation, Configure):
            await self._configure(session_id, operation, directory, durable)
            return cast(T, None)
        return await self._forward(session_id, operation, directory, durable)

    async def _forward(
        self, session_id: str, operation: Operation[T], directory: Path | None = None, durable: bool = True
    ) -> T:
        if isinstance(operation, jobs.Submit | StartCommand) and operation.default_timeout is None:
            operation = cast("Operation[T]", operation.model_copy(update={"default_timeout": self._timeout}))
        return await self.use(
            session_id, lambda session: session.perform(operation), directory, durable=durable, access=operation.access
        )

    async def _submit(self, session_id: str, operation: jobs.Submit, cell: Cell | None) -> JobInfo:
        if not self.auditor.is_on:
            return await self._forward(session_id, operation)
        context = cell.context if cell else contextvars.copy_context()
        record = self.auditor.begin_cell(session_id, operation.code, operation.language, operation.input_files, context)
        info = await record.unless_it_fails(self._forward(session_id, operation))
        self.auditor.follow(
            info.id, record, jobs.FollowJob(job_id=info.id), functools.partial(self._forward, session_id)
        )
        if cell:
            cell.record = record
        return info

    async def _serve_tools(self, session_id: str, job_id: str, tools: ToolCalls) -> None:
        """Answers a job's calls to this client's tools, until the job ends or the server cannot be reached."""

        async def send(answer: ToolAnswer) -> None:
            await self._forward(session_id, jobs.AnswerToolCall(job_id=job_id, answer=answer))

        poll = jobs.GetToolCalls(job_id=job_id, seconds=MAX_POLL_SECONDS)
        with contextlib.suppress(errors.KernelExecError):
            while (calls := await self._forward(session_id, poll)) is not None:
                for call in calls:
                    tools.serve(call, send)
                    poll = poll.model_copy(update={"after": call.number})
        tools.abandon()

    async def fork(self, source_id: str, forks: Forks) -> None:
        await self._fork_on_server(source_id, forks)
        for session_id in forks.session_ids:
            self.secrets.copy(source_id, session_id)

    async def release(self, session_id: str) -> None:
        await self._release_on_server(session_id)
        self.secrets.forget(session_id)

    @abstractmethod
    async def _fork_on_server(self, source_id: str, forks: Forks) -> None:
        """Has the server copy a session."""

    @abstractmethod
    async def _release_on_server(self, session_id: str) -> None:
        """Has the server hibernate a session if it can, and delete it otherwise."""

    @abstractmethod
    async def _interrupt_on_server(self, session_id: str) -> bool:
        """Stops the session's running call, whichever client has made it."""

    def _can_remake(self, session: S) -> bool:
        return True

    async def offer(self, session_id: str, seeds: Mapping[str, Seed], directory: Path | None) -> bool:
        async def offer(session: S) -> bool:
            exists = await self.exists(session_id)
            if exists and seeds:
                await session.offer(seeds)
            return exists

        return await self.use(session_id, offer, directory)

    async def interrupt(self, session_id: str, only: Cell | None = None) -> bool:
        was_own = await self._interrupt_own_call(session_id, only)
        return was_own or (not only and await self._interrupt_on_server(session_id))

    async def _interrupt_own_call(self, session_id: str, only: Cell | None = None) -> bool:
        return await super().interrupt(session_id, only)

    async def _stop_calls(self, seconds: float) -> None:
        """Stops this client's calls, and waits up to `seconds` for them. Named sessions stay on the server."""
        self.is_closed = True
        if endings := [background.start(self.forget(session_id)) for session_id in self.open_sessions]:
            await asyncio.wait(endings, timeout=seconds)


async def dispatch(encoded: EncodedOperation, perform: Callable[[Operation[Any]], Awaitable[Any]]) -> object:
    """Decodes an operation on a server, has `perform` carry it out, and returns the encoded result."""
    kind, arguments = OPERATIONS[encoded.method], dict(encoded.arguments)
    if kind.binary_field:
        arguments[kind.binary_field] = await asyncio.to_thread(kind.decode_binary, encoded.content or b"")
    operation = kind.from_json(arguments)
    result = await perform(operation)
    return None if kind.result_type is None else await asyncio.to_thread(operation.encode_result, result)


_accepted: weakref.WeakKeyDictionary[SessionBackend, dict[str, Seed]] = weakref.WeakKeyDictionary()


def accept_seeds(session: SessionBackend, offers: Offers) -> dict[str, Seed]:
    """Returns the offered seeds on a server, or raises `MissingSeedsError` for those whose values it lacks.

    Call it in the session's turn, so that no other client's seeds come in between.
    """
    latest = _accepted.setdefault(session, {})
    held = {name: seed for name, seed in latest.items() if name in offers and seed.digest == offers[name].digest}
    if missing := [name for name, offer in offers.items() if name not in held and offer.value is None]:
        raise MissingSeedsError(missing)
    for name, offer in offers.items():
        seed = latest[name] = copy.copy(held.get(name) or offer.value)
        seed.digest, seed.forced = offer.digest, offer.forced
        seed.replaces, seed.repeated = offer.replaces, offer.repeated
    return {name: latest[name] for name in offers}


def not_started(operation: Operation[Any]) -> errors.KernelExecError:
    """Returns the error for an operation that was interrupted while it waited."""
    return operation.failure(f"The call to {operation.public_name}() was interrupted before it started")


def describe_tools(tools: Mapping[str, Tool]) -> list[ToolDescription]:
    """Returns a client's tools as a server takes them."""
    return [ToolDescription(**tool.describe()) for tool in tools.values()]


async def _parts_of(content: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(content), PART_BYTES):
        yield content[start : start + PART_BYTES]


def _check_files(files: Mapping[Any, bytes | str]) -> dict[str, bytes]:
    return {check_path(path): file_content(path, content) for path, content in files.items()}
