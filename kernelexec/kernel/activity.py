"""What a kernel is doing, for its guard's threads to read, and the limits that they find it past."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from kernelexec.kernel.replies import Answer, R, StopReason
from kernelexec.kernel.replies import Violation as Violation
from kernelexec.models.notices import Kind, Notice


class Activity:
    """Decides which request, if any, is to blame for each limit that a kernel goes past."""

    def __init__(self, workers: Collection[str], stop: Callable[[StopReason], None]) -> None:
        """`workers` is the kernel's own set, and `stop` interrupts its running request."""
        self.phase = 0
        """This goes up as each request begins and as it ends."""
        self.is_running_cell = False
        self.is_copying = False
        """While this is set, the workers' extra memory is the engine's copies, and is not charged to the session."""
        self.payloads_opened = self.payloads_closed = 0
        """While these differ, files in the exchange folder are the engine's copies too."""
        self.checkpoints = 0
        """This many of the kernel's snapshots belong to checkpoints."""
        self.last_kill: tuple[float, Violation] | None = None
        """This has the time and the cause of the latest kill for a limit."""
        self._workers = workers
        self._stop = stop
        self._loop = asyncio.get_running_loop()
        # The guard's threads kill under this lock, so each kill is clearly before, during or after a request.
        self._lock = threading.RLock()
        self._violation: Violation | None = None
        self._kills: dict[str, Violation] = {}
        """This holds, for each worker, a kill that may turn out to have hit it."""
        self._notices: dict[Notice, None] = {}

    @property
    def is_busy(self) -> bool:
        return self.phase % 2 == 1

    def enforce(self, violation: Violation, kill: Callable[[], None] | None = None) -> None:
        """Calls `kill`, and stops the running request or else tells the next cell. Any thread may call this."""
        with self._lock:
            if kill:
                self._kills = dict.fromkeys(list(self._workers), violation)
                self.last_kill = time.monotonic(), violation
                kill()
            if self.is_busy:
                self._violation = self._violation or violation
                self._loop.call_soon_threadsafe(self._stop_phase, self.phase, violation.reason)
            else:
                self.add_notice(_idle_notice(violation, killed=kill is not None))

    def add_notice(self, text: str, kind: Kind = "limit") -> None:
        """Adds a notice to the next result. Any thread may call this."""
        with self._lock:
            self._notices[Notice(kind, text)] = None

    def take_notices(self) -> list[Notice]:
        with self._lock:
            notices, self._notices = self._notices, {}
        return list(notices)

    def note_checkpoints(self, count: int) -> None:
        self.checkpoints = count

    @contextlib.contextmanager
    def holding_payload(self) -> Iterator[None]:
        self.payloads_opened += 1
        try:
            yield
        finally:
            self.payloads_closed += 1

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        was_copying, self.is_copying = self.is_copying, True
        try:
            yield
        finally:
            self.is_copying = was_copying

    def begin_request(self, worker: str, *, is_cell: bool) -> Violation | None:
        """Returns the cause of a kill that may have hit the worker since its last request."""
        with self._lock:
            self.phase += 1
            self.is_running_cell = is_cell
            return self._kills.pop(worker, None)

    def end_request(self) -> Violation | None:
        """Returns the limit that was passed during the request."""
        with self._lock:
            self.phase += 1
            violation, self._violation = self._violation, None
            return violation

    def blame(self, answer: Answer[R], worker: str, during: Violation | None, before: Violation | None) -> Answer[R]:
        """Adds to an answer what `end_request` and `begin_request` have returned."""
        reply = answer.reply
        was_killed = worker in self._kills
        if reply.died is not None:
            self._kills.pop(worker, None)
        if reply.died is not None and not reply.started and (cause := during or before):
            # None of the request ran, so it is not to blame. The report of the death replaces the notice.
            with self._lock:
                self._notices.pop(Notice("limit", _idle_notice(cause, killed=True)), None)
            return replace(answer, violation=cause, stop_reason=None if during else answer.stop_reason)
        if during and (self.is_running_cell or reply.error or reply.died is not None):
            # Even if it ended before the interrupt came, as a cell does whose child was killed.
            return replace(answer, violation=during, stop_reason=during.reason)
        if during:
            self.add_notice(_idle_notice(during, killed=was_killed))
            return replace(answer, stop_reason=None)
        return answer

    def _stop_phase(self, phase: int, reason: StopReason) -> None:
        if phase == self.phase:
            self._stop(reason)


def _idle_notice(violation: Violation, *, killed: bool) -> str:
    outcome = "A background process was killed" if killed else "Delete files before writing more"
    return f"Between cells, the session went past its {violation.limit}. {outcome}."
