"""A session's history: its snapshots, what a rollback or an undo returns to, and what has yet to be saved.

Nothing here does I/O. Each method under "Events" is told what has happened, and returns the actions that follow from
it. `runtime.py` carries those out.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from kernelexec.backends.seeds import Digests
from kernelexec.errors import UndoError
from kernelexec.kernel.languages import PYTHON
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
class Node:
    """The state that one Python cell led to, with the values that the host has set since.

    Nodes form a tree through `parent`. An undo goes to an ancestor, and the next cell makes a new child of it.
    """

    parent: "Node | None" = None
    """This is None for the oldest state that an undo can reach."""
    cell: int = 0
    snapshot: Snapshot | None = None
    """This is an exact copy of this state, if there is one."""
    files: Step | None = None
    """This is what it takes to put the files back as they were in the parent."""
    assigned: dict[str, None] = field(default_factory=dict)


@dataclass(frozen=True)
class UndoPlan:
    """The cells that an undo takes back, newest first, and the state that it returns to."""

    nodes: list[Node]
    target: Node
    snapshot: Snapshot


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
class ScheduleAutosave:
    """Notes on disk that a language has unsaved changes, and saves them soon."""

    language: str


@dataclass(frozen=True)
class Notify:
    """Adds a notice to the session's next result."""

    text: str
    is_loss: bool = False


Action = KeepSnapshots | ReleaseFiles | ScheduleAutosave | Notify


class History:
    """The state machine of one session. `depth` is how many cells can be undone, and 0 turns snapshots off."""

    def __init__(self, depth: int, execution_count: int = 0) -> None:
        self.depth = depth
        self.execution_count = execution_count
        self.head = Node()
        """This is the state that the Python worker is in."""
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
        self.pinned: dict[str, Snapshot] = {}
        """These snapshots belong to checkpoints, by name. The one that was used last comes last."""
        self._previous: Snapshot | None = None
        self._planned: int | None = None
        self._numbers = itertools.count(1)
        self._undo_limit = "no cell has run since the kernel started"
        self._savable: set[str] = set()
        self._versions: Counter[str] = Counter()
        self._saves: dict[str, tuple[int, set[str]]] = {}

    # Questions

    @property
    def is_current(self) -> bool:
        """Tells whether the Python worker is still as it was at the latest snapshot."""
        return self.head.snapshot is not None

    @property
    def savable_languages(self) -> set[str]:
        """Returns the changed languages whose state can be saved."""
        return self.changed_languages & self._savable

    @property
    def unsaved_languages(self) -> set[str]:
        """Returns the languages that an autosave has to save."""
        return {language for language in self.savable_languages if self.left_out(language) is None}

    def version(self, language: str) -> int:
        """Returns a number that goes up whenever a language's state changes or is lost."""
        return self._versions[language]

    def left_out(self, language: str) -> set[str] | None:
        """Returns the names that the save of a language's present state lacks, or None if it has not been saved."""
        version, names = self._saves.get(language, (None, None))
        return names if version == self._versions[language] else None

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
        nodes = list(self._undoable())
        if count > len(nodes):
            reason = f"undo_depth is {self.depth}" if count > self.depth else self._undo_limit
            raise UndoError(f"{count} cell(s) cannot be undone, only {len(nodes)}: {reason}")
        target = nodes[count - 1].parent
        if target is None or target.snapshot is None:
            raise snapshot_is_gone()
        return UndoPlan(nodes[:count], target, target.snapshot)

    # Events

    def worker_started(self, language: str, *, can_save: bool, is_fresh: bool) -> None:
        """A language's worker has started, either fresh or with saved variables."""
        self.languages.add(language)
        if can_save:
            self._savable.add(language)
        if language == PYTHON and is_fresh and self.depth:
            self.latest = self.head.snapshot = Snapshot(None, self.execution_count, {})

    def worker_lost(self, language: str) -> list[Action]:
        """A language's worker has ended, and no snapshot takes its place."""
        self.languages.discard(language)
        self.changed_languages.discard(language)
        self._versions[language] += 1
        if language != PYTHON:
            return []
        self.latest = self._previous = self.head.snapshot = None
        return self._end_undo(_RESTARTED)

    def assigned(self, language: str, name: str | None = None) -> list[Action]:
        """The host has set a variable. An undo that takes it back mentions it by `name`, if that is given."""
        if language == PYTHON:
            self.head.snapshot = None
            if name and self.head.parent:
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
        self.head = Node(self.head if self.depth else None, self.execution_count)
        if is_freezing and planned:
            self._previous = self.latest
            actions += self._move_to(Snapshot(planned, self.execution_count, dict(seeds), is_confirmed=False))
        return actions

    def files_recorded(self, step: Step | None) -> list[Action]:
        """The latest cell's changes to files are known. This follows `cell_kept`, once the result is on its way."""
        if self.head.parent is None:
            return [ReleaseFiles(step)] if step else []
        self.head.files = step
        oldest = next(itertools.islice(self._undoable(), self.depth, None), None)
        return self._cut(oldest) if oldest else []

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
        return [*actions, *self._end_undo(_RESTARTED), Notify(notice, is_loss=True), *self._change(PYTHON)]

    def undone(self, plan: UndoPlan) -> list[Action]:
        """The variables and the files have gone back as planned."""
        self._take_back(plan)
        plan.snapshot.is_confirmed = True
        cells = ", ".join(str(node.cell) for node in reversed(plan.nodes))
        notices = [f"Cell {cells} was undone." if len(plan.nodes) == 1 else f"Cells {cells} were undone."]
        if names := dict.fromkeys(f"`{name}`" for node in reversed(plan.nodes) for name in node.assigned):
            notices.append(f"That also took back the values set since for {', '.join(list(names)[:50])}.")
        return [*self._move_to(plan.snapshot), *map(Notify, notices), *self._change(PYTHON)]

    def only_files_undone(self, plan: UndoPlan) -> None:
        """The files have gone back as planned, but the snapshot did not start. A rollback has to follow."""
        plan.target.snapshot = self.head.snapshot
        self._take_back(plan)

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

    def saved(self, language: str, version: int, left_out: Collection[str]) -> None:
        """A language's state has been saved as it was at `version`, without the variables in `left_out`."""
        self._saves[language] = (version, set(left_out))

    def _change(self, language: str) -> list[Action]:
        if language in self.languages:
            self.changed_languages.add(language)
        self._versions[language] += 1
        return [ScheduleAutosave(language)]

    def _move_to(self, snapshot: Snapshot) -> list[Action]:
        self.latest = self.head.snapshot = snapshot
        return [self._keep()]

    def _keep(self) -> KeepSnapshots:
        parents = [node.parent for node in itertools.islice(self._undoable(), self.depth)]
        earlier = [node.snapshot.number for node in reversed(parents) if node and node.snapshot]
        return KeepSnapshots(
            self.latest.number if self.latest else None, earlier + [each.number for each in self.pinned.values()]
        )

    def _take_back(self, plan: UndoPlan) -> None:
        self.head = plan.target
        self._undo_limit = "the cells before have been undone, or are past undo_depth"

    def _end_undo(self, reason: str) -> list[Action]:
        self._undo_limit = reason
        return self._cut(self.head)

    def _cut(self, root: Node) -> list[Action]:
        """Makes a node the oldest state that an undo can reach."""
        actions: list[Action] = [ReleaseFiles(node.files) for node in self._undoable(root) if node.files]
        root.parent = root.files = None
        root.assigned.clear()
        return actions

    def _undoable(self, start: Node | None = None) -> Iterator[Node]:
        """Yields the nodes whose cells can be undone, newest first."""
        node = start or self.head
        while node.parent:
            yield node
            node = node.parent


def snapshot_is_gone() -> UndoError:
    """Returns the error for an undo whose snapshot was never taken, or has been ended to free memory."""
    return UndoError("The snapshot for that has gone; max_snapshot_memory may be too small for this session")
