"""However a session's state is carried, it gives the answers of an untouched twin, or a notice names the difference."""

import random
import shutil
import uuid

import pytest

from kernelexec.state.manifest import Manifest
from kernelexec.state.store import Store
from specimens import PRELUDE, SPECIMENS
from support import run_ok, wait_until

pytestmark = pytest.mark.slow

ASK = """
import ast
def ask(probe):
    *steps, answer = ast.parse(probe).body
    try:
        exec(compile(ast.Module(steps, []), 'probe', 'exec'), globals())
        return repr(eval(ast.unparse(answer)))
    except Exception as error:
        return f'failed: {error!r}'
"""
SPOIL = "np.set_printoptions(precision=7); random.random(); globals().update(dict.fromkeys(list(aliases)))"


def roll_back(session, executor, store):
    result = session.run(f"import os as system; {SPOIL}; system._exit(1)")
    assert result.state == "rolled_back"
    return session, result.notices


def undo(session, executor, store):
    run_ok(session, SPOIL)
    session.undo()
    return session, []


def fork(session, executor, store):
    copy = session.fork(uuid.uuid4().hex)
    executor.manager.delete(session.session_id)
    return copy, []


def hibernate(session, executor, store):
    return session, session.hibernate()


def autosave(session, executor, store):
    """Goes on from what a killed host would have left."""
    count, folder, name = run_ok(session, "pass").execution_count, store.folder(session.session_id), uuid.uuid4().hex
    wait_until(lambda: (part := Manifest.read(folder).parts.get("python")) and part.cell == count)
    session._handle.submit(lambda core: core.saver.stop()).result()  # It has yet to remove the save before it.
    shutil.copytree(folder, store.folder(name), ignore=shutil.ignore_patterns("*.draft"))
    executor.manager.delete(session.session_id)
    return executor.session(name), []


WAYS = [roll_back, undo, fork, hibernate]


@pytest.fixture(scope="module")
def durable(make_executor, preload_analysis, tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    with make_executor(state_dir=state, timeout=120, max_memory=1024) as executor:
        preload_analysis(executor)
        yield executor, Store(state)


def compare(durable, dice, names, ways, prelude=""):
    executor, store = durable
    session, twin = executor.session(uuid.uuid4().hex), executor.session(uuid.uuid4().hex)
    for each in (session, twin):
        run_ok(each, f"{PRELUDE}{ASK}{prelude}\nbefore = set(globals())")
        run_ok(each, "\n".join(SPECIMENS[name].setup for name in names))
    # Containers that come first in the namespace meet the objects in another order than their own names do.
    lossy = [SPECIMENS[name].may_name.strip("`") for name in names]
    alias = (
        f"chosen = sorted(set(globals()) - before - set({lossy}) - {{'before', 'In', 'Out'}})\n"
        f"chosen = [name for name in chosen if name[0] != '_']\n"
        f"chosen = random.Random({dice.random()}).sample(chosen, {len(names) // 2})\n"
        "aliases = before = {name: globals()[name] for name in chosen}"
    )
    probes = {name: SPECIMENS[name].probe for name in names}
    probes["aliases"] = (
        "[name for name, value in aliases.items() if value is not globals()[name] and type(value) not in (str, int)]"
    )
    question = f"answers = {{name: ask(probe) for name, probe in {probes}.items()}}"
    told = ""
    for each in (session, twin):
        run_ok(each, alias)
    for way in ways:
        session, notices = way(session, executor, store)
        told += " ".join([*notices, *run_ok(session, question).notices])
        run_ok(twin, question)
        answers, expected = session.get_variable("answers"), twin.get_variable("answers")
        assert not {name: answer for name, answer in expected.items() if answer.startswith("failed")}
        excused = {name for name in names if SPECIMENS[name].may_name and SPECIMENS[name].may_name in told}
        wrong = {name: (answers[name], expected[name]) for name in probes if answers[name] != expected[name]}
        assert not {name: pair for name, pair in wrong.items() if name not in excused}, (way.__name__, told)
    for each in (session, twin):
        executor.manager.delete(each.session_id)


def test_every_specimen_in_every_way(durable):
    compare(durable, random.Random(0), list(SPECIMENS), WAYS)


@pytest.mark.executors("namespaces")
def test_every_specimen_comes_back_from_an_autosave(durable, monkeypatch):
    # On a busy machine, the rest after saving so much would outlast the test's patience.
    monkeypatch.setattr("kernelexec.session.saving._PAUSE_PER_SECOND_OF_SAVING", 0)
    # The temporary folder goes with a host that is killed.
    compare(durable, random.Random(0), [name for name in SPECIMENS if name != "temporary"], [autosave])


@pytest.mark.executors("namespaces")
def test_every_specimen_moves_to_a_fresh_worker(durable):
    compare(durable, random.Random(0), list(SPECIMENS), [roll_back], prelude="import polars")


@pytest.mark.executors("local")
@pytest.mark.parametrize("seed", range(2))
def test_random_namespaces_carried_in_random_ways(durable, seed):
    dice = random.Random(seed)
    compare(durable, dice, dice.sample(list(SPECIMENS), 12), dice.choices(WAYS, k=5))
