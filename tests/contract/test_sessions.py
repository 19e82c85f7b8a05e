import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelexec import CodeExecutorContext, ExecutionResult
from support import kinds, printed, run_ok, running, wait_until


def statuses(executor):
    return {each.session_id: each.status for each in executor.manager.sessions()}


def test_contexts_and_sessions_with_one_id_share_a_kernel(executor, session, context):
    executor.execute("total = 40", "python", context)
    result = session.run("total + 2")
    assert (result.output, result.execution_count, result.session_id) == ("42\n", 2, session.session_id)


def test_sessions_share_no_variables_modules_files_or_random_numbers(executor, session):
    draw = "import random, numpy\nprint(random.random(), numpy.random.rand())"
    run_ok(session, "import json\nmine = json.mine = open('mine', 'w')")
    look = "import json, os\n'mine' in dir(), hasattr(json, 'mine'), os.path.exists('mine')"
    assert executor.execute(look)["output"] == "(False, False, False)\n"
    assert set(printed(session, draw).split()).isdisjoint(executor.execute(draw)["output"].split())


def test_a_call_without_a_context_leaves_no_session(executor):
    assert executor.execute("1")["session_id"] not in statuses(executor)


def test_contexts_without_an_id_differ():
    assert CodeExecutorContext().session_id != CodeExecutorContext().session_id


@pytest.mark.parametrize("name", ["", "../up", "a b;$(c)", "nul\0", "会話", pytest.param("x" * 9000, id="long")])
def test_any_string_names_a_session(executor, name):
    with executor.session(name) as session:
        assert run_ok(session, "1").session_id == name


def test_a_result_survives_json(executor, context):
    code = "import matplotlib.pyplot as plt\nplt.plot([1]); open('a', 'w').close(); display(float('nan')); 1 / 0"
    result = executor.execute(code, context=context)
    assert type(result) is dict
    assert ExecutionResult.from_dict(json.loads(json.dumps(result, allow_nan=False))).to_dict() == result


def test_threads_take_turns_in_one_session(session):
    run_ok(session, "count = 0")
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: printed(session, f"count += 1; print({n}, count)").split(), range(40)))
    assert [int(asked) for asked, _ in answers] == list(range(40))
    assert sorted(int(count) for _, count in answers) == list(range(1, 41))


def test_a_busy_session_does_not_hold_up_others(executor, session):
    with running(session):
        assert executor.execute("'free'")["output"] == "'free'\n"
        assert statuses(executor)[session.session_id] == "busy"


def test_a_deleted_session_starts_afresh(executor, session):
    run_ok(session, "old = open('old', 'w')")
    assert executor.manager.delete(session.session_id)
    assert not executor.manager.delete(session.session_id)
    again = executor.session(session.session_id)
    assert (again.variables(), again.list_files()) == ([], [])


@pytest.mark.not_on_cluster(reason="max_sessions counts for each node, which tests/cluster checks on a single one")
def test_max_sessions_evicts_an_idle_session_and_never_a_busy_one(make_executor):
    with make_executor(max_sessions=2, undo_depth=0) as executor:
        busy, idle = executor.session("busy"), executor.session("idle")
        with running(busy, "mine = 1\nimport time\ntime.sleep(600)"):
            executor.execute("work = open('kept', 'w')", context=CodeExecutorContext("idle", {"seed": 7}))
            run_ok(executor.session("new"), "1")
            assert statuses(executor) == {"busy": "busy", "idle": "stopped", "new": "idle"}
        result = idle.run("import os\nseed, 'work' in dir(), os.path.exists('kept')")
        assert (result.output, result.state) == ("(7, True, True)\n", "kept")
        assert result.notices == []


@pytest.mark.slow
def test_an_unused_session_is_evicted_and_later_expires(make_executor):
    with make_executor(idle_timeout=0.2, ttl=1.5, undo_depth=0) as executor:
        session = executor.session("s")
        assert run_ok(session, "import time\ntime.sleep(0.4)\nopen('kept', 'w').close()").state == "kept"
        wait_until(lambda: statuses(executor) == {"s": "stopped"})
        assert printed(session, "time.__name__") == "'time'"
        wait_until(lambda: not statuses(executor))
        assert kinds(session.run("1")) == ["lost"]
        assert session.list_files() == []


def test_a_calls_env_lasts_for_that_call_and_reaches_children(session):
    assert printed(session, "!printenv TOKEN", env={"TOKEN": "a b'$c"}) == "a b'$c"
    assert printed(session, "import os\n'TOKEN' in os.environ") == "False"
