"""Executions that go on whether or not anyone waits for them, and are kept in memory for a while afterwards."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from kernelexec import background
from kernelexec.backends.cell import Cell
from kernelexec.backends.execution import Execution
from kernelexec.backends.targets import Target
from kernelexec.errors import KernelExecError, LimitError
from kernelexec.kernel.languages import LanguageSet
from kernelexec.models import DisplayEvent, Event, ExecutionResult
from kernelexec.models.jobs import JobInfo, JobUpdate, ToolAnswer, ToolCall
from kernelexec.operations.jobs import Submit, unknown_job
from kernelexec.tools import ToolDescription
from kernelexec_kernel.wire import weight

MAX_UNFINISHED = 1000
"""A session can have this many jobs that are running or waiting."""
KEPT_SECONDS = 3600
MAX_KEPT_BYTES = 512 * 2**20
"""Beyond this, a pool forgets its oldest finished jobs early."""

_UPDATE_BYTES = 8 * 2**20
_EVENT_BYTES = 500
_SHOWN_CHARACTERS = 1000
# A client that serves tools asks for calls at least every 20 s.
_CLIENT_SILENCE_SECONDS = 60


@dataclasses.dataclass(eq=False)
class _KeptJob:
    execution: Execution
    code: str
    submitted: datetime = dataclasses.field(default_factory=lambda: datetime.now(UTC))
    client_seen_at: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def info(self) -> JobInfo:
        return JobInfo(
            id=self.execution.id, code=self.code, submitted=self.submitted, finished=self.execution.has_ended
        )


class Jobs:
    """One pool's jobs. It has a method for each operation in `operations/jobs.py`."""

    def __init__(self, languages: Callable[[], LanguageSet], run: Callable[[Execution], Awaitable[None]]) -> None:
        self._languages = languages
        self._run = run
        self._sessions: dict[str, dict[str, _KeptJob]] = {}
        self._finished: dict[_KeptJob, tuple[asyncio.TimerHandle, int]] = {}
        """This has when each will be forgotten, and its size."""
        self._kept_bytes = 0

    def has_any(self, session_id: str) -> bool:
        return session_id in self._sessions

    def start(self, target: Target, cell: Cell, tools: Iterable[ToolDescription] = ()) -> JobInfo:
        """Queues a cell. `tools` are a client's."""
        known = self._sessions.get(target.session_id, {}).values()
        if len(known) >= MAX_UNFINISHED and sum(not each.execution.has_ended for each in known) >= MAX_UNFINISHED:
            raise LimitError(f"The session has {MAX_UNFINISHED:,} unfinished jobs, the limit. Wait for some to end.")
        job = _KeptJob(Execution(target, dataclasses.replace(cell, streams=True), tools), cell.code[:_SHOWN_CHARACTERS])
        self._sessions.setdefault(target.session_id, {})[job.execution.id] = job
        background.start(self._carry_out(job))
        if tools:
            background.start(_watch_client(job))
        return job.info

    def forget(self, session_id: str) -> None:
        """Forgets a session's jobs. Those who are waiting for one still get its result."""
        for job in list(self._sessions.get(session_id, {}).values()):
            self._forget(job)

    def cancel_all(self, session_id: str) -> None:
        for job in self._sessions.get(session_id, {}).values():
            job.execution.cancel()

    def close(self) -> None:
        for session_id in list(self._sessions):
            self.forget(session_id)

    async def submit(self, target: Target, **fields: Any) -> JobInfo:
        request = Submit(**fields)
        cell = await background.offload(Cell.from_request, request, self._languages())
        return self.start(target, cell, request.tools)

    async def list_jobs(self, target: Target) -> list[JobInfo]:
        return [job.info for job in self._sessions.get(target.session_id, {}).values()]

    async def follow_job(self, target: Target, job_id: str, after: int | None, seconds: float) -> JobUpdate:
        execution = self._find(target, job_id).execution
        await execution.wait_until(lambda: after is not None and len(execution.events) > after, seconds)
        events: list[Any] = []
        room = _UPDATE_BYTES
        for event in execution.events[after:] if after is not None else ():
            if room <= 0:
                return JobUpdate(events=events, has_more=True)
            events.append(event)
            room -= _size_of_event(event)
        error = execution.outcome
        if not isinstance(error, BaseException):
            return JobUpdate(events=events, result=error)
        if events:
            return JobUpdate(events=events, has_more=True)
        if isinstance(error, KernelExecError):
            raise error.with_traceback(None)
        raise KernelExecError(f"The job met an unexpected {type(error).__name__}: {error}")

    async def cancel_job(self, target: Target, job_id: str) -> bool:
        execution = self._find(target, job_id).execution
        if execution.has_ended:
            return False
        execution.cancel()
        return True

    async def get_tool_calls(self, target: Target, job_id: str, after: int, seconds: float) -> list[ToolCall] | None:
        job = self._find(target, job_id)
        execution, job.client_seen_at = job.execution, time.monotonic()
        await execution.wait_until(lambda: execution.relay.calls_after(after), seconds)
        # One at a time, since each may be large.
        return None if execution.has_ended else execution.relay.calls_after(after)[:1]

    async def answer_tool_call(self, target: Target, job_id: str, answer: ToolAnswer) -> None:
        self._find(target, job_id).execution.relay.answer(answer)

    def _find(self, target: Target, job_id: str) -> _KeptJob:
        if job := self._sessions.get(target.session_id, {}).get(job_id):
            return job
        raise unknown_job(job_id)

    async def _carry_out(self, job: _KeptJob) -> None:
        execution = job.execution
        await self._run(execution)
        if execution.id in self._sessions.get(execution.target.session_id, {}):
            size = _size_of(execution)
            self._finished[job] = background.get_loop().call_later(KEPT_SECONDS, self._forget, job), size
            self._kept_bytes += size
        while self._kept_bytes > MAX_KEPT_BYTES and len(self._finished) > 1:
            self._forget(next(iter(self._finished)))

    def _forget(self, job: _KeptJob) -> None:
        if job in self._finished:
            timer, size = self._finished.pop(job)
            timer.cancel()
            self._kept_bytes -= size
        session_id = job.execution.target.session_id
        del self._sessions[session_id][job.execution.id]
        if not self._sessions[session_id]:
            del self._sessions[session_id]


async def _watch_client(job: _KeptJob) -> None:
    """Fails a job's calls to its client's tools once that client has gone."""
    execution, relay = job.execution, job.execution.relay
    while not execution.has_ended:
        await execution.wait_until(lambda: relay.unanswered)
        left = job.client_seen_at + _CLIENT_SILENCE_SECONDS - time.monotonic()
        if left <= 0:
            relay.give_up("the program that submitted this cell has gone, and its tools with it")
        await execution.wait_until(seconds=max(left, 0.01))


def _size_of_event(event: Event) -> int:
    if isinstance(event, DisplayEvent):
        return _EVENT_BYTES + weight(event.display.data)
    return _EVENT_BYTES + len(getattr(event, "text", ""))


def _size_of(execution: Execution) -> int:
    """Returns roughly the memory that one which has ended takes. Its result shares its events' displays."""
    cell, result = execution.cell, execution.outcome
    contents: list[bytes | str | None] = [cell.code, *cell.input_files.values()]
    if isinstance(result, ExecutionResult):
        contents += [result.output, result.errors, result.stdout, result.stderr]
        contents += [file.data for file in result.files] + [image.data for image in result.images]
    return _EVENT_BYTES + sum(len(each or "") for each in contents) + sum(map(_size_of_event, execution.events))
