"""Nothing is left behind. A session's processes share a file lock, which shows their end without any pid."""

import fcntl
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from kernelexec import ClosedError, CodeExecutorContext
from support import printed, run_ok, running, wait_until

SPAWN = """
import fcntl, subprocess
lock = open('lock', 'w'); fcntl.flock(lock, fcntl.LOCK_EX)
subprocess.run("trap '' TERM HUP INT; sleep 90 &", shell=True, start_new_session=True, pass_fds=[lock.fileno()])
"""

HOST = """
import pickle, sys
make_executor, folder, code = pickle.load(sys.stdin.buffer)
executor = make_executor(working_directory=folder)
print(executor.session("s").run(code).status, flush=True)
sys.stdin.read()
"""


def is_held(folder):
    with open(folder / "lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.parametrize("ending", ["close", "restart"])
def test_a_busy_sessions_daemons_end_with_its_kernel(executor, session, tmp_path, ending):
    executor.execute(SPAWN, context=CodeExecutorContext(session.session_id, working_directory=tmp_path))
    with running(session):
        assert is_held(tmp_path)
        getattr(session, ending)()
        assert not is_held(tmp_path)


@pytest.mark.not_on_cluster(reason="named sessions stay on their nodes when an executor closes")
def test_closing_an_executor_ends_its_processes_and_removes_its_files(make_executor, tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setattr(tempfile, "tempdir", scratch)
        with make_executor(working_directory=tmp_path) as executor:
            run_ok(executor.session("s"), SPAWN)
            assert is_held(tmp_path)
        assert not is_held(tmp_path)
        assert list(Path(scratch).iterdir()) == []


@pytest.mark.slow
@pytest.mark.not_on_cluster(reason="named sessions outlive their driver")
@pytest.mark.parametrize("killed", [False, True], ids=["exit", "sigkill"])
def test_nothing_outlives_the_host(make_executor, tmp_path, killed):
    with subprocess.Popen([sys.executable, "-c", HOST], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        host.stdin.write(pickle.dumps((make_executor, tmp_path, SPAWN)))
        host.stdin.flush()
        assert host.stdout.readline() == b"ok\n" and is_held(tmp_path)
        family = psutil.Process(host.pid).children(recursive=True)
        if killed:
            host.kill()
    wait_until(lambda: not is_held(tmp_path) and not any(map(is_alive, family)))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_of_the_host_can_neither_use_nor_close_its_sessions(executor, session):
    def meddle():
        with pytest.raises(ClosedError, match="forked"):
            session.run("mine = 2")
        executor.close()

    run_ok(session, "mine = 1")
    child = multiprocessing.get_context("fork").Process(target=meddle, daemon=True)
    child.start()
    child.join()
    assert (child.exitcode, printed(session, "mine")) == (0, "1")


@pytest.mark.slow
def test_resources_do_not_grow_with_the_number_of_sessions(make_executor, monkeypatch):
    def usage_after(count):
        for _ in range(count):
            assert executor.execute("open('a', 'w').close()")["status"] == "ok"
        executor.manager.warm_up()
        host = psutil.Process()
        return host.num_fds(), host.num_threads(), len(host.children(recursive=True)), len(list(os.walk(scratch)))

    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setattr(tempfile, "tempdir", scratch)
        with make_executor() as executor:
            before, after = usage_after(3), usage_after(14)
    assert all(late - early < 12 for early, late in zip(before, after, strict=True)), (before, after)
