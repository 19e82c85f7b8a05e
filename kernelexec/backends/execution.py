"""A cell in flight: the log of its events, the way to stop it, and its result."""

import asyncio
import contextlib
import dataclasses
import queue
import threading
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping

from kernelexec import background
from kernelexec.backends.audit import Record
from kernelexec.backends.cell import Cell
from kernelexec.backends.relay import Relay
from kernelexec.backends.seeds import Seed
from kernelexec.backends.targets import Target
from kernelexec.models import ErrorInfo, Event, ExecutionResult
from kernelexec.tools import ToolDescription

_REASON = "The cell was interrupted before it started."
NEVER_STARTED = ErrorInfo(name="Interrupted", value=_REASON, traceback=_REASON)


class Execution:
    """One run of a cell, from its submission to its end.

    A pool drives it on the engine's loop. Any thread may follow or cancel it: a caller that blocks or awaits, a job's
    reader, and a server for its client. Each follower keeps its own position in `events`.
    """

    def __init__(self, target: Target, cell: Cell, client_tools: Iterable[ToolDescription] = ()) -> None:
        """Makes one that no pool has yet. `client_tools` are functions of another process, which a follower reaches."""
        self.id = uuid.uuid4().hex
        self.target = target
        self.relay = Relay(client_tools, self._notify)
        self.cell = self.relay.lend_to(dataclasses.replace(cell, is_last=True) if target.is_one_off else cell)
        self.events: list[Event] = []
        """This only grows, and stays empty unless the cell `streams`."""
        self.outcome: ExecutionResult | BaseException | None = None
        self.has_started = False
        """This is true once the cell has its session's turn, and so may have had effects."""
        self.is_cancelled = False
        self.is_abandoned = cell.repeats_notices
        """If this is true, the session's owner will not read the result, so the next one repeats its notices."""
        self.seeds: Mapping[str, Seed] = {}
        """These are the cell's seeds with their values, which a server learns only in the cell's turn."""
        self.record: Record | None = None
        self.count_before: int | None = None
        """A local session sets this to its `execution_count` as the cell starts."""
        self.exit_text: str | None = None
        """This is set if `sys.exit` has ended the cell with success, which a notebook treats as an error."""
        self._stop: Callable[[], object] | None = None
        self._on_abandoned: Callable[[], None] | None = None
        self._watchers: tuple[Callable[[], object], ...] = ()
        self._watchers_lock = threading.Lock()

    # For followers, on any thread.

    @property
    def has_ended(self) -> bool:
        return self.outcome is not None

    def result(self) -> ExecutionResult:
        """Returns the result of one that has ended, or raises why the cell could not be run."""
        assert self.outcome is not None
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        return self.outcome

    def cancel(self, *, abandon: bool = False) -> None:
        """Stops the cell, or keeps it from running. With `abandon`, nobody will read its result."""
        self.is_cancelled = True
        self.is_abandoned |= abandon
        background.get_loop().call_soon_threadsafe(self._carry_out_cancel)

    @contextlib.contextmanager
    def watched_by(self, watcher: Callable[[], object]) -> Iterator[None]:
        """Has `watcher` called on the engine's loop at each change, during the block."""
        with self._watchers_lock:
            self._watchers += (watcher,)
        try:
            yield
        finally:
            with self._watchers_lock:
                self._watchers = tuple(each for each in self._watchers if each is not watcher)

    async def wait_until(self, condition: Callable[[], object] = lambda: False, seconds: float | None = None) -> None:
        """Returns once `condition` is true, the execution has ended or `seconds` have passed. Any loop may wait."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The follower's loop has closed.
                loop.call_soon_threadsafe(changed.set)

        with self.watched_by(wake), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self.has_ended or condition()):
                    await changed.wait()
                    changed.clear()

    async def follow(self) -> AsyncIterator[Event]:
        """Yields all of its events, until it has ended."""
        seen = 0
        while not self.has_ended or len(self.events) > seen:
            if len(self.events) > seen:
                seen += 1
                yield self.events[seen - 1]
            else:
                await self.wait_until(lambda: len(self.events) > seen)  # noqa: B023

    def follow_blocking(self) -> Iterator[Event]:
        """Does as `follow` for a caller with no event loop."""
        # Ctrl-C cannot leave this locked, as it can a `threading.Event`.
        changes: queue.SimpleQueue[None] = queue.SimpleQueue()
        seen = 0
        with self.watched_by(lambda: changes.put(None)):
            while not self.has_ended or len(self.events) > seen:
                if len(self.events) > seen:
                    seen += 1
                    yield self.events[seen - 1]
                else:
                    changes.get()

    # For the pool and the session, on the engine's loop.

    @contextlib.contextmanager
    def running(self, stop: Callable[[], object]) -> Iterator[None]:
        """Goes around the cell's turn, during which `cancel` calls `stop`."""
        self.has_started, self._stop = True, stop
        if self.cell.streams:
            self._notify()
        try:
            yield
        finally:
            self._stop = None

    @property
    def on_event(self) -> Callable[[Event], None] | None:
        """Returns the function that takes the cell's events, if anyone wants them."""
        return self._publish if self.cell.streams else None

    def finish(self, outcome: ExecutionResult | BaseException) -> None:
        """Ends the execution, unless a `cancel` before its start already has."""
        if self.outcome is None:
            self.outcome = outcome
            self._notify()

    def never_started(self) -> ExecutionResult:
        """Returns the result of a cell that was cancelled while it waited."""
        return ExecutionResult(
            status="interrupted", exit_code=130, errors=_REASON, error=NEVER_STARTED, session_id=self.target.session_id
        )

    def when_abandoned(self, callback: Callable[[], None]) -> None:
        """Calls `callback` once it is known that nobody will read the result, which may be after that was made."""
        if self.is_abandoned:
            callback()
        else:
            self._on_abandoned = callback

    def _publish(self, event: Event) -> None:
        self.events.append(event)
        self._notify()

    def _notify(self) -> None:
        for watcher in self._watchers:
            watcher()

    def _carry_out_cancel(self) -> None:
        if self.is_abandoned and self._on_abandoned:
            callback, self._on_abandoned = self._on_abandoned, None
            callback()
        if self._stop:
            self._stop()
        elif not self.has_started:
            self.finish(self.never_started())
