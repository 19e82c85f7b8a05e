"""Tells `on_audit`, the log and OpenTelemetry what happens in a pool's sessions."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from kernelexec import background
from kernelexec.backends import tracing
from kernelexec.backends.transfers import Perform
from kernelexec.errors import ClosedError, KernelExecError
from kernelexec.models import (
    AuditEvent,
    CellAuditEvent,
    CommandAuditEvent,
    CommandResult,
    ExecutionResult,
    SessionAuditEvent,
    ToolAuditEvent,
)
from kernelexec.models.audit import SessionChange
from kernelexec.models.jobs import JobUpdate
from kernelexec.models.processes import ProcessInfo
from kernelexec.network.secrets import Scrubber
from kernelexec.operations import Operation
from kernelexec.operations.base import MAX_POLL_SECONDS
from kernelexec.operations.files import ReadPart, UploadPart
from kernelexec.operations.jobs import FollowJob
from kernelexec.operations.processes import Spawn, WaitProcess
from kernelexec.operations.sessions import Delete, Fork

T = TypeVar("T")

# The other fields may hold code, data or paths.
_LOGGED = (
    "change",
    "action",
    "host",
    "port",
    "allowed",
    "tool",
    "language",
    "status",
    "state",
    "execution_count",
    "exit_code",
    "size",
    "usage",
    "error",
)
logger = logging.getLogger("kernelexec")


class Auditor:
    """Delivers one pool's events, one at a time and in order."""

    def __init__(self, on_audit: Callable[[AuditEvent], object] | None, scrubber_of: Callable[[str], Scrubber]) -> None:
        self.scrubber_of = scrubber_of
        self.listeners = [on_audit] if on_audit else []
        self._downloads: deque[tuple[str, str, str]] = deque(maxlen=1000)
        self._followed: dict[str, Record] = {}
        """These are the records of jobs and processes that have yet to end, by id."""
        self._latest: asyncio.Task[None] | None = None

    @property
    def is_on(self) -> bool:
        """Tells whether anything takes the events."""
        return bool(self.listeners) or logger.isEnabledFor(logging.DEBUG) or tracing.is_on()

    def emit(self, event: AuditEvent) -> asyncio.Task[None]:
        """Starts to deliver an event. A call awaits this, so that a slow listener cannot let events pile up."""
        if scrubber := self.scrubber_of(event.session_id):
            event = event.model_copy(update=_scrubbed(dict(event), scrubber))
        if logger.isEnabledFor(logging.DEBUG):
            facts = " ".join(
                f"{name}=({value})" if name == "usage" else f"{name}={value}"
                for name, value in event
                if name in _LOGGED and value is not None
            )
            logger.debug("Session %r: %s %s in %.3f s", event.session_id, event.kind, facts, event.seconds)
        self._latest = background.start(self._deliver(event, self._latest))
        return self._latest

    def emit_change(self, session_id: str, change: SessionChange, detail: str = "") -> None:
        """Tells of a change in a session's life."""
        if self.is_on:
            self.emit(SessionAuditEvent(session_id=session_id, change=change, detail=detail))

    async def flush(self) -> None:
        """Returns once all events so far have been delivered."""
        if self._latest and not self._latest.done():
            await asyncio.shield(self._latest)

    def begin_cell(
        self, session_id: str, code: str, language: str, input_files: Iterable[object], context: contextvars.Context
    ) -> "Record":
        """Begins the record of a cell. Its span becomes the current one in `context`."""
        fields = {"code": code, "language": language, "input_files": list(map(str, input_files))}
        return Record(self, CellAuditEvent, session_id, fields).traced("execute_code", context)

    async def perform(self, session_id: str, operation: Operation[T], perform: Perform) -> T:
        """Has `perform` carry out an operation, and audits that."""
        record = self._begin_operation(session_id, operation) if self.is_on else None
        result: T = await (record.unless_it_fails(perform(operation)) if record else perform(operation))
        if record and isinstance(result, ProcessInfo):
            record.fields["process_id"] = result.id
            if isinstance(operation, Spawn):
                await record.emit_start()
            poll = WaitProcess(process_id=result.id, with_output=False, is_passive=True)
            self.follow(result.id, record, poll, perform)
        elif record:
            await record.end(result)
        elif isinstance(operation, Fork):
            for fork_id in operation.session_ids:
                self.emit_change(fork_id, "forked", session_id)
            await self.flush()
        elif isinstance(operation, Delete) and result:
            self.emit_change(session_id, "deleted")
            await self.flush()
        elif isinstance(operation, FollowJob) and isinstance(result, JobUpdate):
            await self._end_followed(operation.job_id, result.result)
        elif isinstance(operation, WaitProcess):
            await self._end_followed(operation.process_id, result)
        return result

    def follow(self, key: str, record: "Record", poll: WaitProcess | FollowJob, perform: Perform) -> None:
        """Waits for the end of a job or a process, so that it is audited even if no caller does."""

        async def wait() -> None:
            long_poll: Operation[Any] = poll.model_copy(update={"seconds": MAX_POLL_SECONDS})
            while not record.has_ended:
                await self.perform(record.fields["session_id"], long_poll, perform)

        async def follow() -> None:
            with contextlib.suppress(KernelExecError):
                await record.unless_it_fails(wait())
            del self._followed[key]

        self._followed[key] = record
        background.start(follow())

    async def close(self) -> None:
        """Ends the records of what is still followed, and delivers the last events."""
        for record in list(self._followed.values()):
            record.fields.setdefault("error", ClosedError.__name__)
            await record.end()
        await self.flush()

    async def _end_followed(self, key: str, result: object) -> None:
        """Has the event delivered for whoever learns of an end first, so that no caller returns ahead of it."""
        if result and (record := self._followed.get(key)):
            await record.end(result)

    def _begin_operation(self, session_id: str, operation: Operation[Any]) -> "Record | None":
        if not (audited := operation.audit_event()):
            return None
        kind, fields = audited
        record = Record(self, kind, session_id, fields)
        record.tells_only_failure = isinstance(operation, UploadPart)
        if isinstance(operation, ReadPart):  # A download is one event, whichever part it starts with.
            download = session_id, operation.path, operation.version
            record.tells_only_failure = bool(operation.start) and download in self._downloads
            self._downloads.append(download)
        return record.traced("run_command", contextvars.copy_context()) if kind is CommandAuditEvent else record

    async def _deliver(self, event: AuditEvent, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        for listener in self.listeners:
            try:
                returned = await background.offload(listener, event)
                if inspect.iscoroutine(returned):
                    await background.run_on(background.get_loop("tools"), returned)
            except Exception:
                logger.exception("on_audit failed, and the %s event is lost to it", event.kind)


class Record:
    """An action in progress, which gives one event and ends its span when it ends."""

    def __init__(self, auditor: Auditor, kind: type[AuditEvent], session_id: str, fields: dict[str, Any]) -> None:
        self.fields: dict[str, Any] = fields | {"session_id": session_id}
        self.tells_only_failure = False
        self._auditor = auditor
        self._kind = kind
        self._began = time.monotonic()
        self._first_scrubber = self.scrubber
        """By the end of a process or a job, its session may have closed and its secrets been forgotten."""
        self._span: Any = None
        self._delivery: asyncio.Task[None] | None = None

    @property
    def has_ended(self) -> bool:
        return self._delivery is not None

    @property
    def scrubber(self) -> Scrubber:
        return self._auditor.scrubber_of(self.fields["session_id"])

    def traced(self, name: str, context: contextvars.Context) -> "Record":
        if tracing.is_on():
            self._span = context.run(tracing.start, name, self.fields["session_id"])
        return self

    def begin_tool(self, tool: str, context: contextvars.Context) -> "Record":
        """Begins the record of a call that this cell makes to a host tool."""
        return Record(self._auditor, ToolAuditEvent, self.fields["session_id"], {"tool": tool}).traced(tool, context)

    async def unless_it_fails(self, work: Awaitable[T]) -> T:
        """Returns the result of `work`. If that raises, the record ends with the error."""
        try:
            return await work
        except BaseException as error:
            self.fields["error"] = type(error).__name__
            with contextlib.suppress(asyncio.CancelledError):
                await self.end()
            raise

    async def emit_start(self) -> None:
        """Gives an event for the start of the action, as well as the one at its end."""
        await self._auditor.emit(self._kind.model_construct(**self.fields))

    async def end(self, result: object = None) -> None:
        """Ends the record, unless that has been done, and waits for its event to be delivered."""
        if self.tells_only_failure and "error" not in self.fields:
            return
        if self._delivery is None:
            fields: dict[str, Any] = {"seconds": time.monotonic() - self._began} | _outcome(result) | self.fields
            if self._first_scrubber is not self.scrubber:
                fields = _scrubbed(fields, self._first_scrubber)
            if self._span:
                output = {"output": getattr(result, "output", None) or getattr(result, "stdout", None)}
                tracing.end(self._span, _scrubbed(fields | output, self.scrubber))
            self._delivery = self._auditor.emit(self._kind.model_construct(**fields))
        await asyncio.shield(self._delivery)


def _scrubbed(value: Any, scrubber: Scrubber) -> Any:
    if isinstance(value, dict):
        return {name: _scrubbed(each, scrubber) for name, each in value.items()}
    if isinstance(value, list):
        return [_scrubbed(each, scrubber) for each in value]
    if isinstance(value, str):
        return scrubber.scrub_text(value)
    return scrubber.scrub(value) if isinstance(value, bytes) else value


def _outcome(result: object) -> dict[str, Any]:
    if isinstance(result, ExecutionResult):
        fields = {name: getattr(result, name) for name in ("status", "state", "execution_count", "usage")}
        error, changed = result.error and result.error.name, [file.path for file in result.files]
        return fields | {"seconds": result.execution_time, "error": error, "changed_files": changed}
    if isinstance(result, CommandResult):
        fields = {name: getattr(result, name) for name in ("exit_code", "timed_out", "usage")}
        return fields | {"seconds": result.execution_time}
    return {"size": len(result)} if isinstance(result, bytes) else {}
