"""A cell's threads may be anywhere when the worker forks. That must hang neither it nor the copy."""

import pytest

from kernelexec.state.manifest import Manifest
from kernelexec.state.store import Store
from support import cases, printed, run_ok, told, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.whole_on("namespaces")]

SETUP = """
import os, threading, time, numpy as np
from concurrent.futures import ThreadPoolExecutor
small, large, stop, done = np.ones((500, 500)), np.ones((1500, 1500)), threading.Event(), set()
def work(x):
    done.add(len(x) - int((x @ x)[0, 0]))
    while not stop.is_set():
        done.add(len(x) - int((x @ x)[0, 0]))
"""
START = "stop.clear(); t = threading.Thread(target=work, args=[{}]); t.start()"
FINISH = "stop.set(); t.join(); done"


def run_untroubled(session, code):
    result = run_ok(session, code)
    assert (result.state, result.notices) == ("kept", [])
    return result.output.strip()


@pytest.mark.parametrize(
    ("start", "finish", "rounds"),
    cases(
        short_jobs=(START.format("small"), FINISH, 15),
        long_jobs=(START.format("large"), FINISH, 2),
        no_frame_of_its_own=(
            "job = ThreadPoolExecutor().submit(np.dot, large, large); time.sleep(0.01)",
            "{len(large) - int(job.result()[0, 0])}",
            2,
        ),
    ),
)
def test_a_thread_in_blas_goes_on(session, start, finish, rounds):
    run_ok(session, SETUP)
    for _ in range(rounds):
        run_untroubled(session, start)
        run_untroubled(session, "pass")
        assert run_untroubled(session, finish) == "{0}"


def test_a_rollback_names_the_thread_and_leaves_blas_working(session):
    run_ok(session, f"{SETUP}{START.format('large')}")
    result = session.run("del small; os._exit(1)")
    assert result.state == "rolled_back"
    assert "`t`" in told(result, "left_out")
    assert printed(session, "int((small @ small)[0, 0])") == "500"


@pytest.mark.parametrize(
    ("setup", "job", "use"),
    cases(
        logging=("import logging; logging.basicConfig(filename='log')", "logging.error('x')", "logging.error('y')"),
        numpy_random=("import numpy.random", "np.random.rand(10**6)", "np.random.rand()"),
        long_query=(
            "import duckdb; con = duckdb.connect(); con.execute('create table t as from range(1000000)')",
            "con.execute('select sum(a.range * b.range % 7) from t a, t b')",
            "duckdb.connect().execute('select 1')",
        ),
    ),
)
def test_what_a_thread_was_using_works_after_a_rollback(session, setup, job, use):
    work = f"def work():\n    while True: begun.set(); {job}\nthreading.Thread(target=work).start(); begun.wait()"
    run_ok(session, f"{SETUP}{setup}\nbegun = threading.Event()\n{work}")
    run_untroubled(session, "x = 1")
    assert session.run("x = 2; os._exit(1)").state == "rolled_back"
    assert printed(session, f"{use}; x") == "1"


def test_a_thread_may_ask_for_the_gil_in_the_middle_of_the_fork(session):
    # On a busy machine a fork outlasts the time for which the worker keeps the GIL.
    hurry = "from kernelexec_kernel.workers.python import forking; forking._HOLD_SECONDS = 0.0002"
    spin = "def spin():\n    while not stop.is_set(): pass\nthreading.Thread(target=spin).start()"
    run_ok(session, f"{SETUP}{hurry}\n{spin}")
    for _ in range(20):
        run_untroubled(session, "pass")


def test_a_thread_may_enter_blas_while_the_fork_hooks_run(session):
    waiter = "def wait():\n    while go.wait(): go.clear(); large @ large; done.add(1); finished.release()"
    hook = "os.register_at_fork(before=lambda: armed and (armed.pop(), go.set(), time.sleep(0.02)))"
    prepare = "go, finished, armed = threading.Event(), threading.Semaphore(0), []"
    run_ok(session, f"{SETUP}{prepare}\n{waiter}\nthreading.Thread(target=wait).start(); {hook}")
    for _ in range(3):
        run_untroubled(session, "armed.append(1)")
        assert run_untroubled(session, "finished.acquire(); done") == "{1}"


def test_a_waiting_thread_does_not_make_a_rollback_lose_generators(session):
    run_ok(session, f"{SETUP}threading.Thread(target=stop.wait).start(); numbers = (n for n in range(9))")
    run_ok(session, "small @ small; next(numbers)")
    assert session.run("next(numbers); os._exit(1)").state == "rolled_back"
    assert printed(session, "next(numbers), int((small @ small)[0, 0])") == "(1, 500)"


def test_an_autosave_leaves_the_snapshot_usable(make_executor, tmp_path):
    with make_executor(state_dir=tmp_path) as executor, executor.session("s") as session:
        run_ok(session, f"{SETUP}{START.format('large')}")
        wait_until(lambda: getattr(Manifest.read(Store(tmp_path).folder("s")), "parts", None))
        assert session.run("os._exit(1)").state == "rolled_back"


def test_saving_without_a_snapshot(make_executor, tmp_path):
    with make_executor(state_dir=tmp_path, undo_depth=0) as executor, executor.session("s") as session:
        run_ok(session, f"{SETUP}{START.format('large')}; time.sleep(0.01)")
        session.hibernate()
        assert printed(session, "len(large)") == "1500"
