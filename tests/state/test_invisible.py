"""A live session behaves as it would with no snapshots."""

import psutil
import pytest

from kernelexec import UnsafeLocalCodeExecutor
from support import cases, printed, run_ok, wait_until

pytestmark = pytest.mark.slow

IMPORTS = "import fcntl, gc, os, random, signal, socket, subprocess, sys, tempfile, threading, time, weakref\n"
COMPANY = cases(
    alone="",
    native_threads="import pyarrow as pa; pa.table({'a': [1]}).group_by('a').aggregate([])",
    python_thread="threading.Thread(target=threading.Event().wait, daemon=True).start()",
)
TRY_LOCK = "subprocess.run([sys.executable, '-c', 'import fcntl; fcntl.lockf(open(\"f\", \"w\"), 6)']).returncode"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    cases(
        pipe=("r, w = os.pipe()", "os.close(w); os.read(r, 1)", "b''"),
        socket=("a, b = socket.socketpair()", "a.close(); b.recv(1)", "b''"),
        flock=("f = open('f', 'w'); fcntl.flock(f, 2)", "f.close(); print(fcntl.flock(open('f'), 6))", "None"),
        posix_lock=(
            "f = open('f', 'w'); fcntl.lockf(f, 2)",
            f"held = {TRY_LOCK}; f.close(); held, {TRY_LOCK}",
            "(1, 0)",
        ),
        offset=("f = tempfile.TemporaryFile(buffering=0); f.write(b'abc'); f.seek(1)", "f.read()", "b'bc'"),
        buffer=("f = open('f', 'w'); f.write('a')", "f.close(); open('f').read()", "'a'"),
        temporary=("d = tempfile.TemporaryDirectory()", "os.path.isdir(d.name)", "True"),
        finaliser=(
            "a = lambda: 0; a.me = a; weakref.finalize(a, lambda: open('f', 'a').write('x'))",
            "del a; gc.collect(); open('f').read()",
            "'x'",
        ),
    ),
)
def test_resources_are_the_live_workers_alone(session, first, second, expected):
    run_ok(session, IMPORTS + first)
    run_ok(session, "pass")
    assert printed(session, second) == expected


def test_a_terminal_hangs_up():
    with UnsafeLocalCodeExecutor() as executor, executor.session("terminal") as session:
        run_ok(session, "import os; ours, theirs = os.openpty()")
        assert "Input/output error" in session.run("os.close(theirs); os.read(ours, 1)").errors


@pytest.mark.parametrize("company", COMPANY)
def test_no_child_shows(session, company):
    run_ok(session, f"{IMPORTS}{company}\nseen = []; signal.signal(signal.SIGCHLD, lambda *_: seen.append(1))")
    assert session.run("os.wait()").error.name == "ChildProcessError"
    assert printed(session, "seen") == "[]"
    assert printed(session, "subprocess.run(['true']); time.sleep(0.01); seen") == "[1]"


@pytest.mark.parametrize("company", COMPANY[:2])
def test_fork_hooks_do_not_run(session, company):
    hook = "lambda: open('called', 'w')"
    run_ok(session, f"{IMPORTS}{company}\nos.register_at_fork(before={hook}, after_in_child={hook})")
    run_ok(session, "pass")
    assert printed(session, "os.listdir()") == "[]"


@pytest.mark.parametrize("company", COMPANY)
def test_random_sequences_go_on(session, company):
    seed, draw = "random.seed(1); np.random.seed(1)", "random.random(), np.random.rand()"
    expected = printed(session, f"{IMPORTS}{company}\nimport numpy as np; {seed}; {draw}")
    run_ok(session, seed)
    assert printed(session, draw) == expected
    session.undo()
    assert printed(session, draw) == expected


def test_nothing_piles_up(session):
    count = "import os; len(os.listdir('/proc/self/fd'))"
    descriptors, processes = printed(session, count), len(psutil.Process().children(recursive=True))
    for number in range(200):
        session.run("os._exit(1)" if number % 10 == 5 else "pass")
    assert printed(session, count) == descriptors
    # Leaves room for the stock of unused kernels, which may have been refilled meanwhile.
    wait_until(lambda: len(psutil.Process().children(recursive=True)) <= processes + 10)
