"""A session's history agrees with a model of its kernel, whatever the order of events. No process is started."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kernelexec import UndoError
from kernelexec.models.notices import Notice
from kernelexec.session.history import Changed, History, KeepSnapshots, ReleaseFiles
from kernelexec.session.unsaved import UnsavedChanges
from kernelexec.state.steps import Step

PYTHON = "python"
FRESH = ()
flags = st.booleans()
# What becomes of the snapshot after a cell. The host may hear of a miss before or after it has kept the cell.
freezes = st.sampled_from(["taken", "not begun", "missed early", "missed late"])


def has_worker(machine):
    return machine.state is not None


class Session(RuleBasedStateMachine):
    """Reports events as `Runtime` does. A worker's state is the tuple of all the changes that it holds."""

    @initialize(depth=st.integers(0, 3))
    def begin(self, depth):
        self.history, self.changes = History(depth), itertools.count()
        self.state = self.on_disk = self.saving = None
        self.snapshots, self.steps, self.notices = {}, {}, []
        self.undoable = []
        """The number of each cell that could be undone, with the state before it and its changes to files."""
        self.unsaved = UnsavedChanges(SimpleNamespace(note_unsaved=lambda cell, languages: None))
        self.is_autosave_due = False
        self.checkpoints = {}

    def apply(self, actions):
        for action in actions:
            match action:
                case KeepSnapshots(latest, earlier) if latest is None or latest in self.snapshots:
                    self.snapshots = {n: each for n, each in self.snapshots.items() if n in (latest, *earlier)}
                case ReleaseFiles(step):
                    del self.steps[id(step)]  # This fails for a step that was released or used before.
                case Changed("python"):
                    self.unsaved.changed(PYTHON, self.history.execution_count)
                    self.is_autosave_due = True
                case Notice():
                    self.notices.append(action)

    def is_due(self):
        return PYTHON in self.history.changed_languages & self.unsaved.languages

    def content(self, snapshot):
        return FRESH if snapshot.number is None else self.snapshots.get(snapshot.number)

    def take_snapshot(self, succeeds, confirmed=False):
        number = self.history.snapshot_to_take(confirmed=confirmed)
        if number is not None and succeeds:
            self.snapshots[number] = self.state
            self.apply(self.history.snapshot_taken(number, {}))

    def roll_back(self, is_cell):
        latest, was_current, before = self.history.latest, self.history.is_current, self.state
        if latest is None or self.content(latest) is None:
            assert not was_current
            return self.lose_worker()
        self.state, self.notices = self.content(latest), []
        self.apply(self.history.rolled_back(latest, was_current=was_current, is_cell=is_cell))
        is_loss = any(each.kind == "lost" for each in self.notices)
        assert self.state == before or is_loss
        if is_cell:
            assert self.history.is_cell_rolled_back == (not is_loss)
        if is_loss:
            self.undoable = []
        return None

    @precondition(lambda self: not has_worker(self))
    @rule()
    def start_worker(self):
        self.state = self.on_disk or FRESH
        self.history.worker_started(PYTHON, is_fresh=self.on_disk is None)

    @precondition(has_worker)
    @rule()
    def lose_worker(self):
        self.apply(self.history.worker_lost(PYTHON))
        self.unsaved.outdated(PYTHON)
        self.history.kernel_ended()
        self.state, self.snapshots, self.undoable = None, {}, []
        self.finish_autosave()

    @precondition(has_worker)
    @rule(before=flags, atomic=flags, freeze=freezes, after=flags, writes=flags)
    def python_cell(self, before, atomic, freeze, after, writes):
        history = self.history
        history.cell_submitted()
        self.take_snapshot(before, confirmed=atomic)
        number, earlier = history.python_cell_sent(), self.state
        self.state += (next(self.changes),)
        history.cell_ran()
        if number and freeze == "taken":
            self.snapshots[number] = self.state
        if number and freeze == "missed early":
            history.snapshot_missed(number)
        self.apply(history.cell_kept(PYTHON, PYTHON, {}, is_freezing=freeze != "not begun"))
        if number and freeze == "missed late":
            history.snapshot_missed(number)
        if history.depth:
            step = Step() if writes else None
            self.steps.update({id(step): step} if step else {})
            self.undoable = [*self.undoable, (history.execution_count, earlier, step)][-history.depth :]
            self.take_snapshot(after)
            self.apply(history.files_recorded(step))

    @precondition(has_worker)
    @rule(before=flags)
    def python_cell_crashes(self, before):
        self.history.cell_submitted()
        self.take_snapshot(before)
        self.history.python_cell_sent()
        self.history.cell_ran()
        self.roll_back(is_cell=True)

    @precondition(has_worker)
    @rule()
    def worker_dies_while_idle(self):
        self.roll_back(is_cell=False)

    @rule()
    def bash_cell(self):
        self.history.worker_started("bash", is_fresh=True)
        self.history.cell_submitted()
        self.history.cell_ran()
        self.apply(self.history.cell_kept("bash", "bash", {}, is_freezing=False))
        self.undoable = []

    @precondition(has_worker)
    @rule(after=flags)
    def set_variable(self, after):
        self.state += (next(self.changes),)
        self.apply(self.history.assigned(PYTHON, "x"))
        self.take_snapshot(after)

    @precondition(has_worker)
    @rule(count=st.integers(1, 4), wakes=flags)
    def undo(self, count, wakes):
        if count > len(self.undoable):
            with pytest.raises(UndoError):
                self.history.plan_undo(count)
            return
        cells, states, steps = zip(*self.undoable[-count:], strict=True)
        try:
            plan = self.history.plan_undo(count)
        except UndoError:
            assert states[0] not in self.snapshots.values()
            return
        assert [(node.cell, node.files) for node in plan.moments] == list(zip(cells, steps, strict=True))
        assert self.content(plan.snapshot) == states[0]
        for step in filter(None, steps):
            del self.steps[id(step)]
        del self.undoable[-count:]
        if wakes:
            self.state = states[0]
            self.apply(self.history.undone(plan))
        else:
            self.history.only_files_undone(plan)
            self.roll_back(is_cell=False)

    @precondition(has_worker)
    @rule(name=st.sampled_from("abc"), succeeds=flags)
    def checkpoint(self, name, succeeds):
        self.apply(self.history.checkpoint_dropped(name))
        self.checkpoints[name] = self.state
        self.history.snapshot_outdated()
        self.take_snapshot(succeeds)
        if self.history.is_current:
            self.apply(self.history.checkpoint_made(name, self.history.latest))

    @precondition(has_worker)
    @rule(name=st.sampled_from("abc"))
    def restore(self, name):
        self.finish_autosave()
        if name in self.history.pinned:
            self.state, self.undoable = self.content(self.history.pinned[name]), []
            self.apply(self.history.checkpoint_restored(name))
            assert self.state == self.checkpoints[name]

    @precondition(lambda self: self.saving is None and self.is_due())
    @rule()
    def begin_autosave(self):
        self.saving, self.is_autosave_due = (self.unsaved.version(PYTHON), self.state), False

    @rule()
    def finish_autosave(self):
        if self.saving:
            (version, self.on_disk), self.saving = self.saving, None
            self.unsaved.saved(PYTHON, version, [], self.history.execution_count)

    @invariant()
    def a_current_snapshot_holds_the_present_state(self):
        assert not self.history.is_current or self.content(self.history.latest) == self.state

    @invariant()
    def only_what_an_undo_can_need_is_kept(self):
        assert len(self.snapshots) <= (self.history.depth + 1 + len(self.history.pinned) if self.history.depth else 0)
        assert self.steps.keys() == {id(step) for *_, step in self.undoable if step}

    @invariant()
    def every_change_is_saved_or_about_to_be(self):
        if has_worker(self) and self.state != (self.on_disk or FRESH):
            assert self.is_due()
            assert self.is_autosave_due or self.saving


TestHistory = Session.TestCase
TestHistory.settings = settings(
    max_examples=400, stateful_step_count=30, derandomize=True, deadline=None, database=None
)


def after_cells(count, depth=3):
    history = History(depth)
    history.worker_started(PYTHON, is_fresh=True)
    for _ in range(count):
        run_cell(history)
    return history


def run_cell(history):
    history.python_cell_sent()
    history.cell_ran()
    history.cell_kept(PYTHON, PYTHON, {}, is_freezing=True)
    history.files_recorded(None)


def test_the_cell_after_an_undo_takes_the_place_of_the_undone_one():
    history = after_cells(2)
    history.undone(history.plan_undo(1))
    run_cell(history)
    assert history.plan_undo(2).cells == [1, 3]


def test_a_refused_undo_says_why():
    with pytest.raises(UndoError, match="no Python cell has run"):
        History(1).plan_undo(1)
    history = after_cells(5)
    with pytest.raises(UndoError, match="undo_depth is 3"):
        history.plan_undo(4)
    history.cell_ran()
    history.cell_kept("bash", "bash", {}, is_freezing=False)
    with pytest.raises(UndoError, match="cannot pass the bash cell 6"):
        history.plan_undo(1)


def test_an_undo_is_a_change_to_be_saved():
    history = after_cells(2)
    assert Changed(PYTHON) in history.undone(history.plan_undo(1))
