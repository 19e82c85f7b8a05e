"""Every cell here takes a fixed amount, so a limit that fails harms nothing."""

import contextlib
import fcntl
import glob
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from kernelexec import UnsafeLocalCodeExecutor
from support import cases, printed, run_ok, wait_until

pytestmark = pytest.mark.slow

TOOLS = """
import ctypes, mmap, multiprocessing, os, subprocess, sys, threading, time
def take(megabytes): return b"x" * (megabytes << 20)
def forked(work):
    if pid := os.fork(): return pid
    try: work(); time.sleep(60)
    finally: os._exit(0)
def rename(name): ctypes.CDLL(None).prctl(15, name, 0, 0, 0)
def await_go():
    while not os.path.exists("go"): time.sleep(0.01)
def share(megabytes, ways):
    held = take(megabytes)
    for _ in range(ways): forked(lambda: None)
    return held
"""


@pytest.fixture(scope="module")
def limited(make_executor):
    with make_executor(max_memory=200, max_snapshot_memory=100, timeout=60) as executor:
        executor.manager.warm_up()
        yield executor


@pytest.fixture
def session(limited, request):
    with limited.session(request.node.name) as opened:
        run_ok(opened, TOOLS)
        yield opened


@pytest.mark.parametrize(
    "code",
    cases(
        worker="held = take(400)",
        program="subprocess.run([sys.executable, '-c', 'import time; x = b\"x\" * (400 << 20); time.sleep(60)'])",
        children="for _ in range(4): forked(lambda: globals().update(held=take(90)))",
        shared_by_children="for _ in range(3): forked(lambda: globals().update(held=share(120, 3)))",
        shared_mapping="held = mmap.mmap(-1, 400 << 20)\nfor _ in range(400): held.write(take(1))",
        undumpable="ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); held = take(400)",
    ),
)
def test_a_breach_stops_the_cell_and_the_session_goes_on(session, code):
    result = session.run(f"{code}\ntime.sleep(60)")
    assert (result.status, result.exit_code) == ("out_of_memory", 137)
    assert "200 MB (max_memory)" in result.errors
    assert printed(session, "1 + 1") == "2"


@pytest.mark.parametrize(
    "code",
    cases(
        pool="with multiprocessing.get_context('fork').Pool(8) as pool: pool.map(time.sleep, [0.3] * 8)",
        programs="for _ in range(200): subprocess.run(['true'])",
    ),
)
def test_memory_that_children_share_with_the_worker_counts_once(session, code):
    run_ok(session, f"held = take(130)\n{code}")


def test_short_cells_cannot_climb_past_the_limit(session):
    run_ok(session, "held = []")
    results = (session.run("held.append(take(1))") for _ in range(600))
    assert any("max_memory" in result.errors + "".join(result.notices) for result in results)


def test_a_snapshot_does_not_lower_the_charge(session):
    run_ok(session, "held = take(150); forked(lambda: rename(b'kx-snapshot')); time.sleep(0.1)")
    assert session.run("more = take(80); time.sleep(60)").status == "out_of_memory"


def test_snapshots_have_a_budget_of_their_own(session):
    run_ok(session, "def hoard(size): rename(b'kx-snapshot'); globals().update(own=take(size))")
    run_ok(session, "held = take(170); old = forked(lambda: hoard(70)); time.sleep(0.3)")
    assert printed(session, "os.waitpid(old, os.WNOHANG)") == "(0, 0)"
    assert printed(session, "new = forked(lambda: hoard(70)); os.waitpid(old, 0)[1]") == "9"
    assert printed(session, "time.sleep(0.1); os.waitpid(new, os.WNOHANG)") == "(0, 0)"


@pytest.mark.parametrize("start", cases(thread="threading.Thread(target=grow).start()", child="forked(grow)"))
def test_a_kill_between_cells_is_explained(session, start):
    lock = "import fcntl; lock = open('lock', 'w'); fcntl.flock(lock, fcntl.LOCK_EX)"
    grow = f"def grow():\n    await_go(); {lock}; open('locked', 'w'); held = take(400); time.sleep(60)"
    run_ok(session, f"{grow}\n{start}")
    workspace = printed(session, "os.stat('.').st_ino")
    session.write_file("go", "")
    wait_until(lambda: was_released(workspace))
    assert "200 MB (max_memory)" in " ".join(run_ok(session, "1").notices)


def was_released(workspace_inode):
    """Whether the process that locked the file has gone, asked without running a cell."""
    # Unlike pathlib's, this passes over the folders that other tests are removing.
    for marker in map(Path, glob.glob(f"{tempfile.gettempdir()}/kernelexec-*/session-*/workspace/locked")):
        if str(marker.parent.stat().st_ino) == workspace_inode:
            with marker.with_name("lock").open() as lock, contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
    return False


def test_a_first_session_is_not_charged_for_the_libraries_and_gets_no_bonus(make_executor):
    with make_executor(max_memory=32) as executor:
        code = "import pandas as pd, time; pd.Series([1, 2]).plot(); time.sleep(0.1)"
        assert executor.execute(code)["status"] == "ok"
    with make_executor(max_memory=32) as executor:
        assert executor.execute("import time; x = b'x' * (48 << 20); time.sleep(60)")["status"] == "out_of_memory"


def test_a_stock_kernel_is_charged_from_its_size_at_the_start():
    with UnsafeLocalCodeExecutor(kernel="python3", max_memory=40) as executor, executor.session("stock") as session:
        run_ok(session, f"{TOOLS}\nheld = take(25); time.sleep(0.1)")
        assert session.run("more = take(100); time.sleep(60)").status == "out_of_memory"
        assert printed(session, "1 + 1") == "2"


def test_a_forked_host_has_limits_of_its_own():
    host = """
import os
from kernelexec import UnsafeLocalCodeExecutor
def breach():
    with UnsafeLocalCodeExecutor(max_memory=32) as executor:
        print(executor.execute("import time; x = b'x' * (100 << 20); time.sleep(60)")["status"], flush=True)
breach()
os.wait() if os.fork() else breach()
"""
    done = subprocess.run([sys.executable, "-c", host], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["out_of_memory"] * 2, done.stderr


@pytest.mark.executors("namespaces", "landlock")
def test_a_command_shares_the_sessions_limit_and_says_why_it_ended(make_executor):
    with make_executor(max_memory=100, preload=[]) as executor:
        session = executor.session("s")
        run_ok(session, "x = 1")
        done = session.command(["python", "-c", "import time; block = b'x' * 400_000_000; time.sleep(20)"])
        assert done.exit_code == 137 and "memory limit of 100 MB" in done.reason
        assert printed(session, "x") == "1"
