"""Where sessions run, and what becomes of them when a node or the directory is lost."""

import asyncio
import json
import threading
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.clusters import Node, actors, eventually, homes
from kernelexec import CodeExecutorContext, LimitError, Mount
from support import HANG, kinds, numbers, printed, run_ok, running, told

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


def test_a_burst_spreads_over_one_host_a_node_and_outlives_the_directory(ray, namespace, open_executor):
    async def burst():
        sessions = [executor.async_session(f"s{number}") for number in range(12)]
        return await asyncio.gather(*(each.run(f"mine = {n}; mine") for n, each in enumerate(sessions)))

    with open_executor() as executor, open_executor() as other:
        assert [result.output for result in asyncio.run(burst())] == [f"{number}\n" for number in range(12)]
        before = homes(ray, namespace)
        assert len(counts := Counter(before.values())) == 3 and min(counts.values()) >= 3
        assert len(actors(ray, namespace)) == 4

        for number, for_good in enumerate((False, True)):
            ray.kill(ray.get_actor("kernelexec-directory", namespace), no_restart=for_good)
            if for_good:
                eventually(lambda: "kernelexec-directory" not in actors(ray, namespace))
                assert printed(executor.session("s5"), "mine") == "5"
                assert "kernelexec-directory" not in actors(ray, namespace), "a call needs no directory"
            assert printed(other.session(f"s{number}"), "mine") == str(number)
        assert homes(ray, namespace) == before
        assert all(other.manager.delete(session_id) for session_id in before)


def test_a_node_is_removed_under_load(ray, namespace, open_executor, tmp_path):
    (marks := tmp_path / "marks").mkdir()
    options = {"mounts": [Mount(path=marks, writable=True)], "timeout": 300}
    durable = options | {"state_dir": tmp_path / "state"}
    stop = threading.Event()

    def keep_busy(session):
        count = 0
        while not stop.wait(0.05):
            count += 1
            result = run_ok(session, "count += 1; count")
            assert (result.output, result.state, result.notices) == (f"{count}\n", "kept", [])
        return count

    def saved_cells():
        manifests = (json.loads(path.read_text()) for path in tmp_path.glob("state/sessions/*/session.json"))
        return [each["parts"].get("python", {}).get("cell") for each in manifests]

    with open_executor(**options) as plain, open_executor(**durable) as saving, ThreadPoolExecutor(1) as pool:
        run_ok(bystander := plain.session("bystander"), "count = 0")
        with (
            Node(ray) as node,
            open_executor(node_resource=node.resource, **options) as pinned,
            open_executor(node_resource=node.resource, **durable) as pinned_saving,
        ):
            for name in ("busy", "saved busy", "saved idle"):
                run_ok((pinned_saving if "saved" in name else pinned).session(name), "mine = 1")
                run_ok((saving if "saved" in name else plain).session(name), "mine += 1; open('kept', 'w').close()")
            run_ok(pinned.session("idle"), "mine = 1")
            assert list(homes(ray, namespace).values()).count(node.id) == 4
            eventually(lambda: saved_cells() == [2, 2])

            load = pool.submit(keep_busy, bystander)
            try:
                cell = f"with open({str(marks / 'runs')!r}, 'a') as file: file.write('x')\n{HANG}"
                with (
                    running(plain.session("busy"), cell) as first,
                    running(saving.session("saved busy"), cell) as second,
                ):
                    eventually(lambda: (marks / "runs").exists() and (marks / "runs").read_text() == "xx")
                    node.kill()
                    for result in (first.result(), second.result()):
                        assert (result.status, result.state, result.error.name) == ("crashed", "lost", "NodeLost")
                node.wait_until_given_up()

                assert (result := plain.session("busy").run("'mine' in dir()")).output == "False\n"
                assert (result.state, result.notices) == ("kept", [])
                result = plain.execute("seed, 'mine' in dir()", context=CodeExecutorContext("idle", {"seed": 7}))
                assert (result["output"], result["state"]) == ("(7, False)\n", "lost")
                assert kinds(result)[0] == "lost"
                for name, state in (("saved busy", "kept"), ("saved idle", "lost")):
                    result = saving.session(name).run("import os; mine, os.path.exists('kept')")
                    assert (result.output, result.state) == ("(2, True)\n", state)
                    assert 2 in numbers(told(result, "not_saved"))
            finally:
                stop.set()
            assert load.result() > 0
        assert (marks / "runs").read_text() == "xx"
        assert all(plain.manager.delete(session_id) for session_id in homes(ray, namespace))


def test_sessions_wait_for_a_node_to_join_and_spread_by_memory(ray, namespace, open_executor, tmp_path):
    with zipfile.ZipFile(tmp_path / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "answer = 42")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    details = {"resources": [namespace], "env": {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}}

    with (
        ThreadPoolExecutor(1) as pool,
        open_executor(node_resource=namespace, cluster_timeout=300, max_memory=256) as executor,
    ):
        first = pool.submit(run_ok, executor.session("first"), "1")
        with Node(ray, megabytes=500, **details) as small:
            first.result()
            with Node(ray, megabytes=1500, **details) as large:
                executor.manager.warm_up()
                for number in range(7):
                    run_ok(executor.session(str(number)), "1")
                counts = Counter(homes(ray, namespace).values())
                assert counts[small.id] + counts[large.id] == 8 and counts[large.id] >= 5

                executor.session("first").install("tiny")
                assert printed(executor.session("first"), "import tiny; tiny.answer") == "42"


def test_a_full_node_evicts_an_idle_session_and_refuses_when_all_are_busy(ray, open_executor):
    with open_executor(node_resource="node:__internal_head__", max_sessions=2, cluster_timeout=10) as executor:
        busy, idle, new = map(executor.session, ("busy", "idle", "new"))
        for session in (busy, idle):
            run_ok(session, "mine = 1")
        with running(busy):
            run_ok(new, "1")
            statuses = {each.session_id: each.status for each in executor.manager.sessions()}
            assert statuses == {"busy": "busy", "idle": "stopped", "new": "idle"}
            with (
                running(new),
                open_executor(node_resource="node:__internal_head__", max_sessions=2, cluster_timeout=1) as hasty,
                pytest.raises(LimitError, match=r"no room .* within 1 s.*max_sessions=2"),
            ):
                hasty.execute("1")
        assert idle.get_variable("mine") == 1
        for session in (busy, idle, new):
            session.close()


def test_actors_end_once_nothing_needs_them(ray, namespace, open_executor):
    with open_executor(cluster_timeout=3) as executor:
        assert executor.execute("1")["output"] == "1\n"
        assert len(actors(ray, namespace)) == 2
    eventually(lambda: not actors(ray, namespace))


def test_forks_stay_on_their_parents_node_until_it_is_full(ray, namespace, open_executor):
    with open_executor(max_sessions=3) as executor:
        session = executor.session("parent")
        run_ok(session, "import os; x = 1; open('a', 'w').write('text'); os.symlink('/tmp', 'link')")
        session.checkpoint("start")
        for at in (None, "start"):
            forks = session.fork_many([f"{at} {number}" for number in range(5)], at=at)
            places = homes(ray, namespace)
            assert places[forks[0].session_id] == places["parent"] != places[forks[-1].session_id]
            for fork in forks[::-1]:
                with fork:
                    assert printed(fork, "print(x, open('a').read(), os.readlink('link'))") == "1 text /tmp"


def test_forks_that_lose_their_place_are_given_another(open_executor, monkeypatch):
    from kernelexec.operations.sessions import Exists
    from kernelexec.remote.ray.client import RaySession

    place_some, spoiled = RaySession._place_some, set()

    async def place_and_lose(self, session_ids, beside):
        placed = await place_some(self, session_ids, beside)
        if session_ids[0] not in spoiled:
            spoiled.add(session_ids[0])
            await self._ask_about(session_ids[0], Exists())  # A host lets go after any call that makes no session.
        return placed

    monkeypatch.setattr(RaySession, "_place_some", place_and_lose)
    with open_executor(max_sessions=2) as executor, executor.session("parent") as session:
        run_ok(session, "x = 1")
        for fork in session.fork_many(["a", "b", "c"]):
            with fork:
                assert printed(fork, "x") == "1"
    assert spoiled == {"a", "c"}
