"""Random histories of a real session agree with a simple model of it."""

import contextlib
import copy
import sqlite3
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from kernelexec import BuiltInCodeExecutor
from kernelexec.errors import UndoError

DEPTH = 2
names, numbers = st.sampled_from("abc"), st.integers(0, 99)
ENDINGS = {"ok": "pass", "error": "1 / 0", "crashed": "__import__('ctypes').string_at(0)"}
SETUP = """
import numpy, sqlite3
_mapped, _open = numpy.memmap('mapped', mode='w+', shape=1), [sqlite3.connect('db', isolation_level=None)]
_open[0].executescript('pragma journal_mode = wal; create table t (n)').close()
def _write(number, close):
    _open[:] = _open or [sqlite3.connect('db', isolation_level=None)]
    _open[0].execute('insert into t values (?)', [number]).close()
    if close: _open.pop().close()
"""


@dataclass
class State:
    variables: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    mapped: int = 0
    rows: list = field(default_factory=list)


class Machine(RuleBasedStateMachine):
    def __init__(self, executor):
        super().__init__()
        self.manager = executor.manager
        self.session = executor.session(uuid.uuid4().hex)
        self.state, self.earlier = State(), []
        self.left_behind, self.checkpoints = [], {}
        assert self.session.run(SETUP).status == "ok"
        self.session.hibernate()  # So that no undo takes that back.

    @rule(name=names, number=numbers, ending=st.sampled_from(list(ENDINGS)), atomic=st.booleans(), remove=st.booleans())
    def cell(self, name, number, ending, atomic, remove):
        after = copy.deepcopy(self.state)
        after.variables.setdefault(name, []).append(number)
        if remove and name in after.files:
            del after.files[name]
            change = f"__import__('os').remove({name!r})"
        else:
            after.files[name] = str(number)
            change = f"__import__('pathlib').Path({name!r}).write_text('{number}')"
        after.mapped, after.rows = number, [*after.rows, number]
        change += f"\n_mapped[0] = {number}; _write({number}, close={remove})"
        code = f"globals().setdefault({name!r}, []).append({number})\n{change}\n{ENDINGS[ending]}"
        result = self.session.run(code, atomic=atomic)
        stands = ending == "ok" or (ending == "error" and not atomic)
        assert (result.status, result.state) == (ending, "kept" if stands else "rolled_back")
        if stands:
            self.earlier, self.state = [*self.earlier, self.state][-DEPTH:], after

    @rule(name=names, number=numbers)
    def set_variable(self, name, number):
        self.session.set_variable(name, [number])
        self.state.variables[name] = [number]

    @rule(number=numbers)
    def write_file(self, number):
        """No undo takes back what the host wrote to a file that cells leave alone."""
        self.session.write_file("input", str(number))
        for state in (self.state, *self.earlier):
            state.files["input"] = str(number)

    @rule(steps=st.integers(1, DEPTH + 1))
    def undo(self, steps):
        if steps > len(self.earlier):
            with pytest.raises(UndoError):
                self.session.undo(steps)
        else:
            self.session.undo(steps)
            self.state, self.earlier = self.earlier[-steps], self.earlier[:-steps]

    @rule()
    def hibernate(self):
        self.session.hibernate()
        self.earlier = []

    @rule()
    def fork(self):
        self.left_behind.append((self.session, copy.deepcopy(self.state)))
        self.session, self.earlier, self.checkpoints = self.session.fork(uuid.uuid4().hex), [], {}

    @rule(name=names)
    def checkpoint_or_restore(self, name):
        if name in self.checkpoints:
            self.session.restore(name)
            self.state, self.earlier = copy.deepcopy(self.checkpoints[name]), []
        else:
            self.session.checkpoint(name)
            self.checkpoints[name] = copy.deepcopy(self.state)

    @invariant()
    def agrees(self):
        assert observe(self.session) == self.state

    def teardown(self):
        for session, state in self.left_behind:
            assert observe(session) == state
            self.manager.delete(session.session_id)
        self.manager.delete(self.session.session_id)


def observe(session):
    files = {each.path: session.read_file(each.path) for each in session.list_files()}
    with tempfile.TemporaryDirectory() as folder:
        for name in files.keys() & {"db", "db-wal"}:
            Path(folder, name).write_bytes(files[name])
        with contextlib.closing(sqlite3.connect(Path(folder, "db"))) as database:
            rows = [n for (n,) in database.execute("select n from t")]
    return State(
        {each.name: session.get_variable(each.name) for each in session.variables() if each.name in "abc"},
        {path: content.decode() for path, content in files.items() if path in ("a", "b", "c", "input")},
        files["mapped"][0],
        rows,
    )


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    with BuiltInCodeExecutor(state_dir=tmp_path_factory.mktemp("state"), undo_depth=DEPTH) as opened:
        opened.manager.warm_up()
        yield opened


@pytest.mark.slow
def test_a_session_agrees_with_its_model(executor):
    limits = settings(
        max_examples=6,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],  # Shrinking would take minutes.
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(executor), settings=limits)
