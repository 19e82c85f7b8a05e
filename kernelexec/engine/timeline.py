"""The states that a session can go back to: a snapshot of its Python worker, and its files as they were then."""

import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from kernelexec.backend.seeds import Digests, SeedBook
from kernelexec.background import offload
from kernelexec.client import transfer
from kernelexec.client.kernel import Answer
from kernelexec.client.worker import Worker, describe_unsaved, fault, save_variables
from kernelexec.engine.files import SessionFiles
from kernelexec.engine.report import Report
from kernelexec.errors import KernelError, KernelStartError, UndoError
from kernelexec.languages import PYTHON
from kernelexec.workspace import Step as FileStep
from kernelexec_kernel.wire import Message

_SNAPSHOT_SECONDS = 30


@dataclass(frozen=True)
class Point:
    snapshot: int | None
    """None for a worker that has done nothing, since a fresh one is as good as a copy of it."""
    seeds: Digests
    cell: int
    """The session's cell count at the time."""


@dataclass
class _Step:
    before: Point | None
    """None if no snapshot could be taken."""
    cell: int
    files: FileStep | None = None
    assigned_since: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Presumption:
    """A snapshot that counts as taken unless the kernel says otherwise, so that no cell waits to hear of it."""

    point: Point
    previous: Point | None


class Timeline:
    def __init__(self, depth: int, files: SessionFiles, seeds: SeedBook, report: Report) -> None:
        self.depth = depth
        self.latest: Point | None = None
        self.is_current = False
        """Whether the worker is still as it was at `latest`."""
        self._files = files
        self._seeds = seeds
        self._report = report
        self._steps: deque[_Step] = deque()
        self._barrier = "no cell has run since the kernel started"
        self._numbers = itertools.count(1)
        self._planned: int | None = None
        self._presumed: _Presumption | None = None

    def begin(self, cell: int) -> None:
        """A fresh worker has started."""
        self.latest, self.is_current = (Point(None, {}, cell), True) if self.depth else (None, False)

    async def forget_steps(self, reason: str) -> None:
        self._barrier = reason
        while self._steps:
            await self._files.release(self._steps.pop().files)

    def note_assignment(self, name: str | None = None) -> None:
        self.is_current = False
        if name and self._steps and name not in self._steps[-1].assigned_since:
            self._steps[-1].assigned_since.append(name)

    def plan_snapshot(self, worker: Worker) -> int | None:
        """The number of the one that the worker is to take as soon as the coming cell has succeeded."""
        worker.kernel.on_missed_snapshot = self._note_missed
        self._planned = next(self._numbers) if self.depth else None
        return self._planned

    def note_cell(self, worker: Worker, cell: int, *, freezing: bool) -> None:
        """A cell's effects stand. `record_cell` completes the step, once its result is on the way."""
        if self.depth:
            self._steps.append(_Step(self.latest if self.is_current else None, cell))
        self.is_current = False
        if freezing and self._planned:
            previous = self.latest
            self._presumed = _Presumption(self._advance(worker, self._planned, cell), previous)
        self._planned = None

    async def record_cell(self) -> None:
        if self._steps:
            self._steps[-1].files = await self._files.record()
        while len(self._steps) > self.depth:
            await self._files.release(self._steps.popleft().files)

    async def take_snapshot(self, worker: Worker, cell: int, *, for_certain: bool = False) -> Answer | None:
        """Does nothing if there is one, or without `for_certain` if one is on its way."""
        presumed = self._presumed.point if self._presumed and self._presumed.point is self.latest else None
        if not self.depth or (self.is_current and not (for_certain and presumed)):
            return None
        number = (self.is_current and presumed and presumed.snapshot) or next(self._numbers)
        answer = await worker.request({"type": "snapshot", "snapshot": number}, _SNAPSHOT_SECONDS)
        if not fault(answer):
            self._advance(worker, number, cell)
        return answer

    async def roll_back(self, worker: Worker, *, with_files: bool) -> bool:
        """Returns to the latest point. Files go back too only if that is where the running cell began."""
        if self.latest is None:
            return False
        exact = self.is_current
        if not await self._return_to(worker, self.latest, self._files.roll_back if exact and with_files else None):
            return False
        if not exact:
            await self.forget_steps("the kernel was restarted")
            self._report.lost(f"The variables are as they were after cell {self.latest.cell}; later changes are gone.")
        return True

    async def undo(self, worker: Worker, count: int) -> list[int]:
        """Returns the numbers of the cells."""
        if count > len(self._steps):
            reason = f"undo_depth is {self.depth}" if count > self.depth else self._barrier
            raise UndoError(f"{count} cell(s) cannot be undone, only {len(self._steps)}: {reason}")
        steps = list(self._steps)[-count:]

        async def restore_files() -> list[str]:
            self._barrier = "the cells before have been undone, or are past undo_depth"
            return [notice for _ in steps for notice in await self._files.undo(self._steps.pop().files)]

        point, steps_before = steps[0].before, len(self._steps)
        if point is None or not await self._return_to(worker, point, restore_files):
            if len(self._steps) < steps_before:
                problem = f"The kernel died during an undo. Only the files went back to before cell {steps[0].cell}."
                self._report.add(problem)
                raise KernelError(problem)
            raise UndoError("The snapshot for that has gone; max_snapshot_memory may be too small for this session")
        cells = ", ".join(str(step.cell) for step in steps)
        self._report.add(f"Cell {cells} was undone." if count == 1 else f"Cells {cells} were undone.")
        if names := dict.fromkeys(f"`{name}`" for step in steps for name in step.assigned_since):
            self._report.add(f"That also took back the values set since for {', '.join(list(names)[:50])}.")
        return [step.cell for step in steps]

    def _advance(self, worker: Worker, snapshot: int, cell: int) -> Point:
        self.latest, self.is_current = Point(snapshot, dict(self._seeds.sent[PYTHON]), cell), True
        self._drop_unneeded(worker)
        return self.latest

    def _drop_unneeded(self, worker: Worker) -> None:
        assert self.latest
        earlier = [step.before.snapshot for step in list(self._steps)[-self.depth :] if step.before]
        worker.kernel.tell({"type": "keep", "latest": self.latest.snapshot, "earlier": earlier})

    def _note_missed(self, snapshot: int) -> None:
        presumed = self._presumed
        if snapshot == self._planned:
            self._planned = None
        elif presumed and presumed.point is self.latest and presumed.point.snapshot == snapshot:
            self.latest, self.is_current = presumed.previous, False

    async def _return_to(
        self, worker: Worker, point: Point, restore_files: Callable[[], Awaitable[list[str]]] | None
    ) -> bool:
        """If this fails and the worker is still running, nothing has changed."""
        if not await worker.replace(point.snapshot):
            return False
        # Between the old worker's end and the new one's start, which opens its files again.
        notices = await restore_files() if restore_files else []
        try:
            reply = await worker.start()
            if reply.unfit:
                notices += await _move_to_fresh_worker(worker, point)
        except KernelStartError as error:
            self._report.add(f"The snapshot could not be restored. {error}")
            return False
        self.latest, self.is_current = point, True
        self._drop_unneeded(worker)
        self._seeds.sent[PYTHON] = dict(point.seeds)
        self._report.add(*notices, *reply.notices)
        return True


async def _move_to_fresh_worker(worker: Worker, point: Point) -> list[str]:
    """For a snapshot that holds a library which cannot run in a fork. Its variables can still be saved there."""

    async def ask(request: Message) -> Answer:
        if not worker.is_running and await worker.replace(point.snapshot):
            await worker.start()
        return await worker.request(request | {"apart": True})  # A variable that hangs is given up much sooner there.

    async with transfer.parcel(worker.kernel) as parcel, transfer.parcel(worker.kernel) as joined:
        memory = await worker.state_size()
        answer = await save_variables(parcel, ask)
        if not fault(answer):
            if answer.reply.segments > 1:
                await offload(joined.join, parcel, answer.reply.segments)
            await worker.replace(None)
            await worker.start()
            answer = await worker.load(joined if answer.reply.segments > 1 else parcel, memory)
        if not (problem := fault(answer)):
            return describe_unsaved(answer.reply)
        if not await worker.replace(point.snapshot):
            await worker.replace(None)
            raise KernelStartError(problem)
        await worker.start()
    return [
        f"The variables are back, but could not be moved to a fresh process: {problem}. Libraries with threads of "
        "their own, such as Polars, may hang until the session is restarted."
    ]
