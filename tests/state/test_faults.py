"""After a kill or a full disk at any step, the next process finds one whole state, and no chunk is lost or left."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kernelexec import BuiltInCodeExecutor
from kernelexec.state.store import Store
from soak import leftovers
from state import faults
from state.faults import AFTER, BEFORE, LOOK
from support import run_ok

pytestmark = pytest.mark.slow

operations = pytest.mark.parametrize("operation", ["save", "restore", "fork", "delete"])


@pytest.fixture(scope="module")
def successor(tmp_path_factory):
    """The executor that comes after each fault, its store, and a copy of that as it is before any."""
    state, prepared = tmp_path_factory.mktemp("state"), tmp_path_factory.mktemp("prepared")
    with BuiltInCodeExecutor(state_dir=state, preload=[]) as executor:
        faults.prepare(executor)
        shutil.copytree(state, prepared, dirs_exist_ok=True)
        yield executor, Store(state), prepared


def host(*arguments):
    paths = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    return subprocess.Popen(
        [sys.executable, faults.__file__, *map(str, arguments)], env=os.environ | {"PYTHONPATH": paths}
    )


def replace(store, source):
    shutil.rmtree(store.path / "sessions")
    shutil.copytree(source, store.path, dirs_exist_ok=True)


def has_happened(executor, store, operation):
    """Checks that all is as before the operation or as after it, and tells which."""
    store.remove_expired()
    ids = sorted(each.session_id for each in executor.manager.sessions())
    results = {name: run_ok(executor.session(name), LOOK) for name in ids}
    found = {name: result.output for name, result in results.items()}
    after = {"save": {"s": AFTER}, "restore": {"s": BEFORE}, "fork": {"s": AFTER, "fork": BEFORE}, "delete": {}}
    assert found in ({"s": AFTER}, after[operation])
    happened = found == after[operation]
    if operation == "save":
        happened = executor.session("s").get_variable("saved", False)
        assert happened or results["s"].state == "lost"
    for name in ids:
        executor.session(name).hibernate()
    assert leftovers.saved_files(store, ids) == []
    return happened


@operations
def test_a_kill_at_each_step(successor, operation, tmp_path):
    executor, store, prepared = successor
    state, moments = shutil.copytree(prepared, tmp_path / "state"), []
    with host("stop", state, operation) as process:
        try:
            while os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED:
                moments.append(shutil.copytree(state, tmp_path / str(len(moments))))
                process.send_signal(signal.SIGCONT)
        finally:
            process.kill()
    assert process.returncode == 0
    outcomes = []
    for moment in (*moments, state):
        replace(store, moment)
        outcomes.append(has_happened(executor, store, operation))
    assert outcomes == sorted(outcomes) and (outcomes[0], outcomes[-1]) == (False, True)


@operations
def test_a_full_disk_at_each_step(successor, operation, tmp_path):
    executor, store, prepared = successor
    assert host("fill", prepared, operation, tmp_path).wait() == 0
    outcomes = {path: path.name.split()[1] for path in tmp_path.glob("* *")}
    assert len(outcomes) > 3 and ("refused" in outcomes.values()) == (operation != "delete")
    for path, outcome in outcomes.items():
        replace(store, path)
        # A session whose save has failed stays live, and was saved once there was room.
        assert has_happened(executor, store, operation) == (outcome != "refused" or operation == "save"), path.name
