"""A session's history: the line of cells that can be undone, and the snapshots that a rollback or an undo returns to.

Nothing here does I/O. Each method under "Events" is told what has happened, and returns the actions that follow from
it. `runtime.py` carries those out.
"""

import itertools
from dataclasses import dataclass, field

from kernelexec.backends.seeds import Digests
from kernelexec.errors import UndoError
from kernelexec.kernel.languages import PYTHON
from kernelexec.models.notices import Notice, of_kind
from kernelexec.state.states import Part
from kernelexec.state.steps import Step

MOST_PINNED = 32
_RESTARTED = "the kernel was restarted"


@dataclass(eq=False)
class Snapshot:
    """A frozen copy of the Python worker."""

    number: int | None
    """This is None for a worker that has done nothing, since a fresh one is as good as a copy of it."""
    cell: int
    """This is the session's execution count when it was taken."""
    seeds: Digests
    is_confirmed: bool = True
    """If false, it counts as taken unless the kernel says otherwise, so that no cell has to wait for it."""


@dataclass(eq=False)
class Moment:
    """The state that one Python cell led to, with the values that the host has set since."""

    cell: int = 0
    snapshot: Snapshot | None = None
    """This is an exact copy of this state, if there is one."""
    files: Step | None = None
    """This is what it takes to put the files back as they were before the cell."""
    assigned: dict[str, None] = field(default_factory=dict)
    parts: dict[str, Part | None] = field(default_factory=dict)
    """If the cell is a rerun, this has the earlier variables of the other languages that it has changed."""


@dataclass(frozen=True)
class UndoPlan:
    """The cells that an undo takes back, oldest first, and the snapshot from before them."""

    moments: list[Moment]
    snapshot: Snapshot

    @property
    def cells(self) -> list[int]:
        return [each.cell for each in self.moments]


@dataclass(frozen=True)
class KeepSnapshots:
    """Tells the kernel to end all snapshots but these."""

    latest: int | None
    earlier: list[int | None]


@dataclass(frozen=True)
class ReleaseFiles:
    """Frees the copies of files that no undo can need any more."""

    step: Step


@dataclass(frozen=True)
class Changed:
    """Notes that a language's variables now differ from any that are saved."""

    language: str


Action = KeepSnapshots | ReleaseFiles | Changed | Notice


class History:
    """The state machine of one session. `depth` is how many cells can be undone, and 0 turns snapshots off."""

    def __init__(self, depth: int, execution_count: int = 0) -> None:
        self.depth = depth
        self.execution_count = execution_count
        self.latest: Snapshot | None = None
        """This is the snapshot that a rollback returns to.

        It is older than `head` if a later one could not be taken.
        """
        self.languages: set[str] = set()
        """These languages' workers hold the session's state."""
        self.changed_languages: set[str] = set()
        """These languages' workers hold more than they started with."""
        self.is_cell_rolled_back = False
        """This is true once all the effects of the current cell have been taken back."""
        self.is_in_rerun = False
        """All that a rerun does counts as one cell, so the snapshot from before it stays the one to go back to."""
        self.pinned: dict[str, Snapshot] = {}
        """These snapshots belong to checkpoints, by name. The one that was used last comes last."""
        self._line = [Moment()]
        """This runs from the oldest state that an undo can reach to the present one."""
        self._previous: Snapshot | None = None
        self._planned: int | None = None
        self._numbers = itertools.count(1)
        self._undo_limit = "no cell has run since the kernel started"

    # Questions

    @property
    def head(self) -> Moment:
        """Returns the state that the Python worker is in."""
        return self._line[-1]

    @property
    def is_current(self) -> bool:
        """Tells whether the Python worker is still as it was at the latest snapshot."""
        return self.head.snapshot is not None

    def snapshot_to_take(self, *, confirmed: bool = False) -> int | None:
        """Returns the number of the snapshot to ask for, or None if the present state needs none.

        With `confirmed`, it is not enough that the kernel has begun on one.
        """
        if snapshot := self.head.snapshot:
            return snapshot.number if confirmed and not snapshot.is_confirmed else None
        return next(self._numbers) if self.depth else None

    def plan_undo(self, count: int) -> UndoPlan:
        """Returns what it takes to undo the latest cells, or raises `UndoError`. Nothing changes."""
        if PYTHON not in self.languages:
            raise UndoError("There is nothing to undo: no Python cell has run since the kernel started")
        if count > (undoable := len(self._line) - 1):
            reason = f"undo_depth is {self.depth}" if count > self.depth else self._undo_limit
            raise UndoError(f"{count} cell(s) cannot be undone, only {undoable}: {reason}")
        target, *undone = self._line[-count - 1 :]
        if target.snapshot is None:
            raise snapshot_is_gone()
        return UndoPlan(undone, target.snapshot)

    # Events

    def worker_started(self, language: str, *, is_fresh: bool) -> None:
        """A language's worker has started, either fresh or with saved variables."""
        self.languages.add(language)
        if language == PYTHON and is_fresh and self.depth:
            self.latest = self.head.snapshot = Snapshot(None, self.execution_count, {})

    def worker_lost(self, language: str) -> list[Action]:
        """A language's worker has ended, and no snapshot takes its place."""
        self.languages.discard(language)
        self.changed_languages.discard(language)
        if language != PYTHON:
            return []
        self.latest = self._previous = self.head.snapshot = None
        return self._end_undo(_RESTARTED)

    def assigned(self, language: str, name: str | None = None) -> list[Action]:
        """The host has set a variable. An undo that takes it back mentions it by `name`, if that is given."""
        if language == PYTHON and not self.is_in_rerun:
            self.head.snapshot = None
            if name:
                self.head.assigned[name] = None
        return self._change(language)

    def cell_submitted(self) -> None:
        """A cell's turn has come."""
        self.is_cell_rolled_back = False

    def python_cell_sent(self) -> int | None:
        """A Python cell is about to run. Returns the number of the snapshot to take as soon as it succeeds."""
        self._planned = next(self._numbers) if self.depth else None
        return self._planned

    def cell_ran(self) -> None:
        """A cell has run, wholly or in part, and so has used up its number."""
        self.execution_count += 1

    def cell_not_counted(self, execution_count: int) -> None:
        """A Jupyter client's cell was not to use up a number, so the count goes back to what it was."""
        self.execution_count = execution_count

    def cell_kept(self, language: str, name: str, seeds: Digests, *, is_freezing: bool) -> list[Action]:
        """A cell's effects stand. `name` is its language's own name, such as "sql" for one that Python runs."""
        planned, self._planned = self._planned, None
        actions = self._change(language)
        if language != PYTHON or PYTHON not in self.languages:
            return actions + self._end_undo(f"undo cannot pass the {name} cell {self.execution_count}")
        self._line.append(Moment(self.execution_count))
        if not self.depth:
            actions += self._cut(0)
        if is_freezing and planned:
            self._previous = self.latest
            actions += self._move_to(Snapshot(planned, self.execution_count, dict(seeds), is_confirmed=False))
        return actions

    def files_recorded(self, step: Step | None) -> list[Action]:
        """The latest cell's changes to files are known. This follows `cell_kept`, once the result is on its way."""
        self.head.files = step
        return self._cut(self.depth)

    def snapshot_taken(self, number: int, seeds: Digests) -> list[Action]:
        """The kernel has confirmed a snapshot of the present state."""
        return self._move_to(Snapshot(number, self.execution_count, dict(seeds)))

    def snapshot_missed(self, number: int) -> None:
        """The kernel could not take the snapshot that was planned for the end of a cell."""
        if number == self._planned:
            self._planned = None
        elif self.latest and self.latest.number == number and not self.latest.is_confirmed:
            self.latest, self.head.snapshot = self._previous, None

    def rolled_back(self, snapshot: Snapshot, *, was_current: bool, is_cell: bool) -> list[Action]:
        """The latest snapshot has replaced the Python worker. `was_current` is what `is_current` said beforehand."""
        snapshot.is_confirmed = True
        actions = self._move_to(snapshot)
        if was_current:
            self.is_cell_rolled_back |= is_cell
            return actions
        notice = f"The variables are as they were after cell {snapshot.cell}; later changes are gone."
        return [*actions, *self._end_undo(_RESTARTED), Notice("lost", notice), *self._change(PYTHON)]

    def undone(self, plan: UndoPlan) -> list[Action]:
        """The variables and the files have gone back as planned."""
        self._take_back(plan)
        plan.snapshot.is_confirmed = True
        cells = ", ".join(map(str, plan.cells))
        notices = [f"Cell {cells} was undone." if len(plan.cells) == 1 else f"Cells {cells} were undone."]
        if names := dict.fromkeys(f"`{name}`" for each in plan.moments for name in each.assigned):
            notices.append(f"That also took back the values set since for {', '.join(list(names)[:50])}.")
        return [*self._move_to(plan.snapshot), *of_kind("undone", notices), *self._change(PYTHON)]

    def only_files_undone(self, plan: UndoPlan) -> None:
        """The files have gone back as planned, but the snapshot did not start. A rollback has to follow."""
        snapshot = self.head.snapshot
        self._take_back(plan)
        self.head.snapshot = snapshot

    def snapshot_outdated(self) -> None:
        """The present state needs a new snapshot, although no cell has run since the latest."""
        self.head.snapshot = None

    def checkpoint_made(self, name: str, snapshot: Snapshot) -> list[Action]:
        """A snapshot now belongs to a checkpoint. If there are too many, the one that was used longest ago goes."""
        self.pinned[name] = snapshot
        if len(self.pinned) > MOST_PINNED:
            del self.pinned[next(iter(self.pinned))]
        return [self._keep()]

    def checkpoint_dropped(self, name: str) -> list[Action]:
        """A checkpoint has no more use for its snapshot, or that has gone."""
        return [self._keep()] if self.pinned.pop(name, None) else []

    def checkpoint_restored(self, name: str) -> list[Action]:
        """A checkpoint's snapshot has replaced the Python worker."""
        snapshot = self.pinned[name] = self.pinned.pop(name)
        self.languages.add(PYTHON)
        actions = self._end_undo(f"undo cannot pass the restore of checkpoint {name!r}") + self._move_to(snapshot)
        # When memory is short the oldest snapshot goes first, and that must not be the one for a rollback.
        if any((each.number or 0) > (snapshot.number or 0) for each in self.pinned.values()):
            self.snapshot_outdated()
        return actions + self._change(PYTHON)

    def kernel_ended(self) -> None:
        """The kernel has ended, and all of its snapshots with it."""
        self.pinned.clear()

    def _change(self, language: str) -> list[Action]:
        if language in self.languages:
            self.changed_languages.add(language)
        return [Changed(language)]

    def _move_to(self, snapshot: Snapshot) -> list[Action]:
        self.latest = self.head.snapshot = snapshot
        return [self._keep()]

    def _keep(self) -> KeepSnapshots:
        earlier = [each.snapshot.number for each in self._line[-self.depth - 1 : -1] if each.snapshot]
        return KeepSnapshots(
            self.latest.number if self.latest else None, earlier + [each.number for each in self.pinned.values()]
        )

    def _take_back(self, plan: UndoPlan) -> None:
        del self._line[-len(plan.moments) :]
        self._undo_limit = "the cells before have been undone, or are past undo_depth"

    def _end_undo(self, reason: str) -> list[Action]:
        self._undo_limit = reason
        return self._cut(0)

    def _cut(self, cells: int) -> list[Action]:
        """Leaves at most this many cells to be undone."""
        gone, self._line = self._line[: -cells - 1], self._line[-cells - 1 :]
        oldest = self._line[0]
        actions: list[Action] = [ReleaseFiles(each.files) for each in (oldest, *reversed(gone)) if each.files]
        oldest.files = None
        return actions


def snapshot_is_gone() -> UndoError:
    """Returns the error for an undo whose snapshot was never taken, or has been ended to free memory."""
    return UndoError("The snapshot for that has gone; max_snapshot_memory may be too small for this session")
