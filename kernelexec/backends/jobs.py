"""Cells that run whether or not anyone waits for them. Their events and results are kept in memory for a while."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from kernelexec import background
from kernelexec.backends.cell import Cell, never_started
from kernelexec.backends.relay import Relay
from kernelexec.errors import KernelExecError, LimitError
from kernelexec.kernel.languages import LanguageSet
from kernelexec.models import DisplayEvent, Event, ExecutionResult, ResultEvent, TextEvent
from kernelexec.models.jobs import JobInfo, JobUpdate, ToolAnswer, ToolCall
from kernelexec.operations.jobs import unknown_job
from kernelexec.tools import ToolDescription
from kernelexec_kernel.wire import weight

MAX_UNFINISHED = 1000
"""A session can have this many jobs that are running or waiting."""
MAX_DISPLAY_BYTES = 32 * 2**20
"""Beyond this, a job's oldest display events give way to a line of text."""
KEPT_SECONDS = 3600
MAX_KEPT_BYTES = 512 * 2**20
"""Beyond this, a pool forgets its oldest finished jobs early."""

_UPDATE_BYTES = 8 * 2**20
_EVENT_BYTES = 500
_SHOWN_CHARACTERS = 1000
# A client that serves tools asks for calls at least every 20 s.
_CLIENT_SILENCE_SECONDS = 60
_DROPPED = TextEvent(type="stderr", text="[An earlier display is no longer kept]\n")


class _Job:
    def __init__(self, session_id: str, cell: Cell, tools: list[ToolDescription] | None) -> None:
        self.session_id = session_id
        self.cell: Cell | None = cell
        """This is None once the job has ended."""
        self.info = JobInfo(
            id=uuid.uuid4().hex, code=cell.code[:_SHOWN_CHARACTERS], submitted=datetime.now(UTC), finished=False
        )
        self.changed = background.Signal()
        self.relay = Relay(cell, tools, self._on_tool_call) if tools else None
        self.client_seen_at = time.monotonic()
        self.has_started = False
        self.outcome: ExecutionResult | KernelExecError | None = None
        self.size = _SHOWN_CHARACTERS + _EVENT_BYTES
        self.events: list[tuple[Any, int]] = []
        self._displays: dict[int, int] = {}
        self._display_bytes = 0
        cell.on_event = self._keep

    def finish(self, outcome: ExecutionResult | KernelExecError) -> None:
        self.outcome, self.cell, self.info = outcome, None, self.info.model_copy(update={"finished": True})
        self.size += _size_of(outcome) if isinstance(outcome, ExecutionResult) else 0
        self.changed.notify()

    def _keep(self, event: Event) -> None:
        assert not isinstance(event, ResultEvent)
        size = _EVENT_BYTES + len(getattr(event, "text", ""))
        if isinstance(event, DisplayEvent):
            self._displays[len(self.events)] = size = size + weight(event.display.data)
            self._display_bytes += size
        self.events.append((event, size))
        self.size += size
        # An event is replaced rather than removed, so that the positions of the others hold.
        while self._display_bytes > MAX_DISPLAY_BYTES and len(self._displays) > 1:
            oldest = next(iter(self._displays))
            freed, self.events[oldest] = self._displays.pop(oldest), (_DROPPED, _EVENT_BYTES)
            self._display_bytes, self.size = self._display_bytes - freed, self.size - freed
        self.changed.notify()

    def _on_tool_call(self, call: ToolCall) -> None:
        self.changed.notify()
        self._check_client(call.number)

    def _check_client(self, number: int) -> None:
        if self.relay and number in self.relay.unanswered:
            if (left := self.client_seen_at + _CLIENT_SILENCE_SECONDS - time.monotonic()) > 0:
                background.get_loop().call_later(left, self._check_client, number)
            else:
                self.relay.give_up("the program that submitted this cell has gone, and its tools with it")


class Jobs:
    """One pool's jobs. It has a method for each operation in `operations/jobs.py`."""

    def __init__(
        self,
        languages: Callable[[], LanguageSet],
        run: Callable[[str, Cell, Callable[[], bool]], Awaitable[ExecutionResult]],
        interrupt: Callable[[str, Cell], Awaitable[bool]],
    ) -> None:
        """Makes an empty set. `run` calls its last argument in the cell's turn, and runs the cell if that is true."""
        self._languages = languages
        self._run = run
        self._interrupt = interrupt
        self._sessions: dict[str, dict[str, _Job]] = {}
        self._finished: dict[_Job, asyncio.TimerHandle] = {}
        self._kept_bytes = 0

    def has_any(self, session_id: str) -> bool:
        return session_id in self._sessions

    def start(self, session_id: str, cell: Cell, tools: list[ToolDescription] | None = None) -> JobInfo:
        """Queues a cell. `tools` are a client's."""
        known = self._sessions.get(session_id, {})
        if len(known) >= MAX_UNFINISHED and sum(not each.info.finished for each in known.values()) >= MAX_UNFINISHED:
            raise LimitError(f"The session has {MAX_UNFINISHED:,} unfinished jobs, the limit. Wait for some to end.")
        job = _Job(session_id, cell, tools)
        self._sessions.setdefault(session_id, {})[job.info.id] = job
        background.start(self._carry_out(job, cell))
        return job.info

    def forget(self, session_id: str) -> None:
        """Forgets a session's jobs. Those who are waiting for one still get its result."""
        for job in list(self._sessions.get(session_id, {}).values()):
            self._forget(job)

    async def cancel_all(self, session_id: str) -> None:
        for job_id in list(self._sessions.get(session_id, ())):
            await self.cancel_job(session_id, job_id)

    def close(self) -> None:
        for session_id in list(self._sessions):
            self.forget(session_id)

    async def submit(
        self,
        session_id: str,
        code: str,
        language: str,
        default_timeout: float | None,
        tools: list[ToolDescription],
        **options: Any,
    ) -> JobInfo:
        cell = Cell.check(code, await background.offload(self._languages().get, language), **options)
        cell.default_timeout = default_timeout
        return self.start(session_id, cell, tools)

    async def list_jobs(self, session_id: str) -> list[JobInfo]:
        return [job.info for job in self._sessions.get(session_id, {}).values()]

    async def follow_job(self, session_id: str, job_id: str, after: int | None, seconds: float) -> JobUpdate:
        job = self._find(session_id, job_id)
        await job.changed.wait_for(lambda: job.outcome or (after is not None and len(job.events) > after), seconds)
        events: list[Any] = []
        room = _UPDATE_BYTES
        for event, size in job.events[after:] if after is not None else ():
            if room <= 0:
                return JobUpdate(events=events, has_more=True)
            events.append(event)
            room -= size
        if not isinstance(job.outcome, KernelExecError):
            return JobUpdate(events=events, result=job.outcome)
        if not events:
            raise job.outcome.with_traceback(None)
        return JobUpdate(events=events, has_more=True)

    async def cancel_job(self, session_id: str, job_id: str) -> bool:
        job = self._find(session_id, job_id)
        if (cell := job.cell) is None:
            return False
        cell.stop_requested = True
        if job.has_started:
            await self._interrupt(session_id, cell)
        else:
            self._finish(job, never_started(session_id))
        return True

    async def get_tool_calls(self, session_id: str, job_id: str, after: int, seconds: float) -> list[ToolCall] | None:
        job = self._find(session_id, job_id)
        unanswered, job.client_seen_at = job.relay.unanswered if job.relay else {}, time.monotonic()
        await job.changed.wait_for(lambda: job.outcome or max(unanswered, default=0) > after, seconds)
        # One at a time, since each may be large.
        return None if job.outcome else [call for number, call in unanswered.items() if number > after][:1]

    async def answer_tool_call(self, session_id: str, job_id: str, answer: ToolAnswer) -> None:
        if relay := self._find(session_id, job_id).relay:
            relay.answer(answer)

    def _find(self, session_id: str, job_id: str) -> _Job:
        if job := self._sessions.get(session_id, {}).get(job_id):
            return job
        raise unknown_job(job_id)

    async def _carry_out(self, job: _Job, cell: Cell) -> None:
        def begin() -> bool:
            job.has_started = not cell.stop_requested
            return job.has_started

        try:
            self._finish(job, await self._run(job.session_id, cell, begin))
        except KernelExecError as error:
            self._finish(job, error.with_traceback(None))
        except Exception as error:
            self._finish(job, KernelExecError(f"The job met an unexpected {type(error).__name__}: {error}"))

    def _finish(self, job: _Job, outcome: ExecutionResult | KernelExecError) -> None:
        if job.outcome:
            return
        job.finish(outcome)
        if job.info.id in self._sessions.get(job.session_id, {}):
            self._finished[job] = background.get_loop().call_later(KEPT_SECONDS, self._forget, job)
            self._kept_bytes += job.size
        while self._kept_bytes > MAX_KEPT_BYTES and len(self._finished) > 1:
            self._forget(next(iter(self._finished)))

    def _forget(self, job: _Job) -> None:
        if timer := self._finished.pop(job, None):
            timer.cancel()
            self._kept_bytes -= job.size
        del self._sessions[job.session_id][job.info.id]
        if not self._sessions[job.session_id]:
            del self._sessions[job.session_id]


def _size_of(result: ExecutionResult) -> int:
    """Returns roughly what a result takes beyond its events, which share its displays."""
    texts = (result.output, result.errors, result.stdout, result.stderr, *(file.data for file in result.files))
    return sum(len(text or "") for text in (*texts, *(image.data for image in result.images)))
