"""Drivers that share sessions, what crosses between them and the nodes, and drivers that die."""

import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cluster.clusters import eventually, homes
from kernelexec import (
    CodeExecutorContext,
    OptionError,
    RayCodeExecutor,
    RemoteCodeExecutor,
    SessionExistsError,
    UndoError,
    VariableError,
    executor_from_env,
)
from kernelexec.remote import service
from servers.serving import running_server
from support import printed, run_manuals_example, run_ok, running, told

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

DRIVER = """
import sys, kernelexec
executor = kernelexec.RayCodeExecutor(cluster_timeout=2, timeout=500)
code = "mine += 1; print('begun'); import time; time.sleep(500)"
executor.session(sys.argv[1]).run(code, on_stdout=lambda text: print(text, flush=True))
"""


@pytest.fixture(scope="module")
def executor(ray):
    with RayCodeExecutor() as opened:
        yield opened


def test_two_drivers_that_race_reach_one_session_which_outlasts_both(ray, executor):
    name, code = uuid.uuid4().hex, "count = globals().get('count', 0) + 1; count"
    with RayCodeExecutor() as one, RayCodeExecutor(os.environ["RAY_ADDRESS"]) as two, ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(lambda each: printed(each.session(name), code), (one, two))) == ["1", "2"]
    assert name in homes(ray, "kernelexec")
    with executor.session(name) as session:
        assert printed(session, code) == "3"


def test_a_session_keeps_the_options_that_it_began_with_and_says_so(session):
    run_ok(session, "mine = 1")
    with RayCodeExecutor(env={"EXTRA": "1"}, max_output=10, timeout=0.3) as other:
        twin = other.session(session.session_id)
        result = twin.run("import os; mine, 'EXTRA' in os.environ", timeout=30)
        assert result.output == "(1, False)\n" and "max_output, env" in told(result, "options")
        result = twin.run("import time; time.sleep(20)")
        assert (result.status, result.notices) == ("timeout", [])


def test_one_driver_interrupts_anothers_cell_and_closing_stops_its_own(session):
    with RayCodeExecutor() as other:
        with running(session) as result:
            assert other.session(session.session_id).interrupt()
            assert result.result().status == "interrupted"
        with running(other.session(session.session_id)) as result:
            other.close()
            assert result.result().status == "interrupted"


def test_a_dead_drivers_cell_is_stopped_and_its_session_kept(session):
    run_ok(session, "mine = 1")
    with subprocess.Popen([sys.executable, "-c", DRIVER, session.session_id], stdout=subprocess.PIPE) as driver:
        assert any(line.startswith(b"begun") for line in driver.stdout)  # Ray prints its warnings there too.
        driver.kill()
    assert printed(session, "mine") == "2"


def test_undo_fork_and_other_languages(executor, session):
    for code in ("mine = [1]", "mine.append(2)"):
        run_ok(session, code)
    session.undo()
    with pytest.raises(UndoError):
        session.undo(5)
    with session.fork(uuid.uuid4().hex) as fork:
        assert printed(fork, "mine.append(3); mine") == "[1, 3]"
        with pytest.raises(SessionExistsError):
            session.fork(fork.session_id)
    assert session.get_variable("mine") == [1]
    session.set_variable("word", "a b", language="bash")
    assert printed(session, 'echo "$word"', language="sh") == "a b"
    assert {"python", "bash", "sql"} <= set(executor.get_supported_languages())


def test_a_hibernated_session_leaves_its_node_and_wakes(ray, namespace, open_executor, tmp_path):
    with open_executor(state_dir=tmp_path) as executor:
        run_ok(session := executor.session("s"), "mine = 1")
        session.hibernate()
        assert homes(ray, namespace) == {}
        assert [(each.session_id, each.status) for each in executor.manager.sessions()] == [("s", "saved")]
        assert (result := session.run("mine")).output == "1\n" and (result.state, result.notices) == ("kept", [])
        session.close()
        assert executor.manager.delete("s") and not executor.manager.sessions()


def test_a_large_seed_is_stored_once_for_all_sessions(ray, executor, monkeypatch):
    stored, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda content: stored.append(len(content)) or put(content))
    contexts = [CodeExecutorContext(variables={"array": np.arange(500_000)}) for _ in range(4)]
    for expected in ("500000\n", "500001\n"):
        for context in contexts:
            assert executor.execute("array[-1] += 1; int(array[-1])", context=context)["output"] == expected
    assert len(stored) == 1 and stored[0] > 4_000_000
    assert all(executor.manager.delete(context.session_id) for context in contexts)


def test_a_pickle_is_opened_only_in_the_sandbox(session, tmp_path):
    class Trap:
        def __reduce__(self):
            return eval, ("__import__('os').getcwd()",)

    session.set_variable("opened_in", Trap())
    assert printed(session, "import os; opened_in == os.getcwd()") == "True"
    run_ok(
        session, f"class Trap:\n    def __reduce__(self): return os.mkdir, ({str(tmp_path / 'a')!r},)\ntrap = Trap()"
    )
    with pytest.raises(VariableError, match="trap"):
        session.get_variable("trap")
    assert not (tmp_path / "a").exists()


def test_a_driver_forgets_idle_sessions_and_finds_them_again(executor, session, context, monkeypatch):
    monkeypatch.setattr(service, "IDLE_SECONDS", 0)
    executor.execute("mine = 1", context=context)
    eventually(lambda: session.session_id not in executor.manager._handle.pool.open_sessions)
    assert context.get_variable("mine") == 1


def test_sandbox_env_selects_it_and_the_manuals_example_runs(executor, monkeypatch, capsys):
    monkeypatch.setenv("SANDBOX_ENV", "ray")
    with executor_from_env() as chosen:
        assert isinstance(chosen, RayCodeExecutor) and chosen.execute("1 + 1")["output"] == "2\n"
    run_manuals_example("ray.md", {"127.0.0.1:6379": os.environ["RAY_ADDRESS"]})
    assert [line for line in capsys.readouterr().out.splitlines() if "(raylet)" not in line] == ["7", ""]
    assert executor.manager.delete("episode-42")


def test_the_service_runs_on_the_cluster(ray, executor):
    with running_server("--executor", "ray") as server, RemoteCodeExecutor(server.url, server.token) as client:
        before = homes(ray, "kernelexec").keys()
        context = CodeExecutorContext("served", {"prices": [3, 4]})
        for expected in ("8\n", "9\n"):
            assert client.execute("prices.append(1); sum(prices)", context=context)["output"] == expected
        assert len(homes(ray, "kernelexec").keys() - before) == 1
        assert context.get_variable("prices") == [3, 4, 1, 1]
        assert client.execute("echo hi", "bash")["output"] == "hi\n"
        assert [each.session_id for each in client.manager.sessions()] == ["served"]
        assert client.manager.delete("served") and not client.manager.delete("served")


def test_a_session_that_reaches_more_than_an_executor_allows_is_refused_to_it(open_executor, tmp_path):
    with open_executor(mounts=[tmp_path]) as wide, open_executor() as narrow:
        name = uuid.uuid4().hex
        assert wide.session(name).run("x = 1").status == "ok"
        for _ in range(2):
            with pytest.raises(OptionError, match="other mounts"):
                narrow.session(name).run("x")
        narrow.session(name).close()
        assert narrow.session(name).run("x").error.name == "NameError"
        narrow.session(name).close()
