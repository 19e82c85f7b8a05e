"""Forks that share their parent's memory, and nothing else."""

import itertools
import uuid

import psutil
import pytest

from kernelexec import BuiltInCodeExecutor
from support import cases, crash, printed, run_ok, told, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.executors("namespaces")]

LAZY = "lazy = (n for n in range(99)); next(lazy)"


def branches(session, count=2, **options):
    return session.fork_many([uuid.uuid4().hex for _ in range(count)], **options)


def keepers():
    return {each.pid for each in psutil.Process().children(recursive=True) if each.name() == "kx-keeper"}


@pytest.mark.parametrize("ending", ["close", "restart", "stop answering", "be killed"])
def test_branches_outlive_their_parent_and_leave_nothing(ending, tmp_path):
    before = keepers()
    with BuiltInCodeExecutor(state_dir=tmp_path) as executor:  # It keeps no spare kernels.
        parent = executor.session("parent")
        run_ok(parent, LAZY)
        (keeper,) = keepers() - before
        left, right = branches(parent)
        run_ok(parent, "import subprocess; daemon = subprocess.Popen(['setsid', 'sleep', '654'])")
        front = psutil.Process(keeper).children()[-1]
        assert front.name() == "kx-front"
        if ending in ("stop answering", "be killed"):
            front.suspend() if ending == "stop answering" else front.kill()
            assert parent.run("pass", timeout=0.1).state == "lost"
        else:
            getattr(parent, ending)()
        wait_until(lambda: len(psutil.Process(keeper).children(recursive=True)) == 1)
        (grandchild,) = branches(left, 1)
        left.close()
        crash(right, "next(lazy)")
        assert [printed(each, "next(lazy)") for each in (right, grandchild)] == ["1", "1"]
    wait_until(lambda: keepers() <= before)


@pytest.mark.parametrize("step", ["os.waitpid", "socket.recv_fds", "os.pipe"])
def test_a_keeper_that_is_held_up_costs_no_branch_its_state(step, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, socket, sys, time
def slowly(*arguments, call={step}):
    if sys._getframe(1).f_globals["__name__"].endswith(".nesting"):
        open({str(tmp_path / "held up")!r}, "w").close()
        time.sleep(1)
    return call(*arguments)
{step} = slowly
""")
    with BuiltInCodeExecutor(env={"PYTHONPATH": str(tmp_path)}, preload=[]) as executor:
        family = [executor.session("parent")]
        run_ok(family[0], LAZY)
        for _ in range(2):
            family += branches(family[-1], 1)
        for ancestor in family[:2]:
            ancestor.close()
        assert printed(family[2], "next(lazy)") == "1"
    assert (tmp_path / "held up").exists()


def test_any_depth(session):
    run_ok(session, "depth = 0")
    for _ in range(35):  # Namespaces nest 32 deep.
        run_ok(session, "depth += 1")
        parent, (session,) = session, branches(session, 1)
        parent.close()
    with session:
        assert printed(session, "depth") == "35"


def test_a_finished_script_magic_is_no_obstacle(session):
    run_ok(session, LAZY)
    run_ok(session, "%%bash\ntrue")
    with branches(session, 1)[0] as branch:
        for each in (branch, session):
            assert [printed(each, code) for code in ("next(lazy)", "%%bash\necho hi")] == ["1", "hi"]


def test_many_calls_from_one_state_all_make_branches(session):
    run_ok(session, LAZY)
    for _ in range(33):
        branches(session, 1)[0].close()
    with branches(session, 1)[0] as last:
        assert printed(last, "next(lazy)") == "1"
    crash(session, "next(lazy)")
    assert [printed(session, "next(lazy)") for _ in range(2)] == ["1", "2"]
    with branches(session, 1)[0] as later:
        assert printed(later, "next(lazy)") == "3"


def test_a_parent_that_can_move_no_deeper_keeps_its_state(session):
    run_ok(session, f"{LAZY}; count = 0")
    session.checkpoint("first")
    for count in range(1, 35):
        run_ok(session, "count += 1")
        with branches(session, 1)[0] as fork:
            assert printed(fork, "count") == str(count)
    assert printed(session, "next(lazy)") == "1"
    session.restore("first")
    assert printed(session, "count, next(lazy)") == "(0, 1)"


@pytest.mark.parametrize(
    ("make", "check", "expected"),
    cases(
        sockets=(
            "server = socket.create_server(('127.0.0.1', 7002)); one, other = socket.socketpair(); one.send(b'a')",
            "other.recv(1), socket.create_connection(('127.0.0.1', 7002), 5).send(b'b'), server.accept()[0].recv(1)",
            "(b'a', 1, b'b')",
        ),
        file=(
            "f = open('f', 'w'); f.write('a'); os.chmod('f', 0o400)",
            "f.write('b'); f.close(); open('f').read()",
            "'ab'",
        ),
        lock=(
            "f = open('f', 'w'); fcntl.lockf(f, fcntl.LOCK_EX)",
            "'WRITE' in open(f'/proc/self/fdinfo/{f.fileno()}').read()",
            "True",
        ),
        listing=(
            "[open(f'{n}', 'w').close() for n in range(9)]; entries = os.scandir(); next(entries)",
            "len(list(entries)) == len(os.listdir()) - 1",
            "True",
        ),
        directory=("os.mkdir('sub'); os.chdir('sub')", "os.path.basename(os.getcwd())", "'sub'"),
        random=("random.seed(1); from tqdm import tqdm; list(tqdm([1]))", "random.randrange(1000)", "137"),
        timer=("signal.alarm(500)", "signal.alarm(0) > 0", "True"),
        ended_child=(
            "child = subprocess.Popen('exit 3', shell=True); os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)",
            "child.wait()",
            "3",
        ),
        native_threads=(
            "import zmq; context = zmq.Context(); pull = context.socket(zmq.PULL); pull.bind('tcp://127.0.0.1:7003')",
            "(push := context.socket(zmq.PUSH)).connect('tcp://127.0.0.1:7003'); push.send(b'a'); pull.poll(9000)",
            "1",
        ),
    ),
)
def test_a_fork_takes_nothing_from_its_parent(session, make, check, expected):
    run_ok(session, f"import fcntl, os, random, signal, socket, subprocess; {LAZY}; {make}")
    with branches(session, 1)[0]:
        result = run_ok(session, f"assert next(lazy) == 1; {check}")
        assert (result.output.strip(), result.notices) == (expected, [])


@pytest.mark.parametrize(
    ("make", "write", "read"),
    cases(
        open_file=(
            "f = open('/tmp/f', 'w+'); f.write('0')",
            "f.seek(0); f.write('{}'); f.flush()",
            "f.seek(0); f.read()",
        ),
        nameless_file=(
            "f = tempfile.TemporaryFile('w+'); f.write('0')",
            "f.seek(0); f.write('{}')",
            "f.seek(0); f.read()",
        ),
        mapped_file=("m = np.memmap('m', mode='w+', shape=9)", "m[0] = {}", "str(open('m', 'rb').read()[0])"),
        shared_memory=("m = mmap.mmap(-1, 9)", "m[0] = {}", "str(m[0])"),
        shared_value=("v = multiprocessing.Value('i')", "v.value = {}", "str(v.value)"),
    ),
)
def test_what_one_writes_no_other_sees(session, make, write, read):
    run_ok(session, f"import mmap, multiprocessing, sqlite3, tempfile, numpy as np; {LAZY}; {make}")
    left, right, untouched = branches(session, 3)
    with left, right, untouched:
        for number, each in enumerate((left, right, session), 1):
            run_ok(each, f"next(lazy); {write.format(number)}")
        assert [printed(each, read) for each in (untouched, left, right, session)] == ["'0'", "'1'", "'2'", "'3'"]


@pytest.mark.parametrize(
    "setup", cases(empty="", journal="create table u(n)", wal="pragma journal_mode=wal; create table u(n)")
)
def test_each_fork_writes_to_its_own_sqlite_file(session, setup):
    run_ok(session, f"import sqlite3; db = sqlite3.connect('a.db'); db.executescript({setup!r}).close()")
    with session.fork("sqlite-fork") as fork:
        for number, each in enumerate((fork, session)):
            run_ok(each, "db.execute('create table t(n)').close()")
            run_ok(each, "other = sqlite3.connect('a.db'); other.execute('select * from t').fetchall(); other.close()")
            run_ok(each, f"db.execute('insert into t values ({number})').close(); db.commit()")
            assert printed(each, "sqlite3.connect('a.db').execute('select n from t').fetchall()") == f"[({number},)]"


def test_a_branch_keeps_an_open_sqlite_transaction_and_says_to_connect_again(session):
    run_ok(session, "import sqlite3; db = sqlite3.connect('a.db'); db.execute('create table t(n)').close()")
    run_ok(session, "db.execute('insert into t values (1)').close()")
    with session.fork("sqlite-fork") as fork:
        result = run_ok(fork, "db.commit(); sqlite3.connect('a.db').execute('select n from t').fetchall()")
        assert result.output == "[(1,)]\n"
        assert "a.db" in told(result, "left_out")


@pytest.mark.parametrize(
    "code",
    cases(
        polars="import polars as pl; value = pl.DataFrame({'a': [7]})['a']",
        private_mapping="import numpy as np; np.save('a', [7]); value = np.load('a.npy', mmap_mode='c')",
    ),
)
def test_what_cannot_be_shared_is_saved_and_the_rest_is_named(session, code):
    run_ok(session, f"{LAZY}; {code}")
    for fork in branches(session):
        with fork:
            result = run_ok(fork, "int(value.sum())")
            assert (result.output, "`lazy`" in told(result, "left_out")) == ("7\n", True)


def test_libraries_with_threads_work_in_a_branch(analysis_executor):
    session = analysis_executor.session(uuid.uuid4().hex)
    work = "frame.to_parquet('a'); len(pd.read_parquet('a')), (square @ square).max().item(), "
    work += "duckdb.sql('select count(*) from frame').fetchall()[0]"
    run_ok(session, f"import duckdb, numpy as np, pandas as pd; square = np.ones((400, 400)); {LAZY}")
    run_ok(session, f"frame = pd.DataFrame(square); {work}")
    run_ok(session, "pass")
    for branch in branches(session):
        with branch:
            assert printed(branch, f"next(lazy); {work}") == "(400, 400.0, (400,))"
    assert printed(session, f"next(lazy); {work}") == "(400, 400.0, (400,))"
    session.close()


def test_memory_is_shared_and_each_branch_has_its_own_limit():
    def proportional_megabytes():
        # Only root may read a front's memory, and it holds no variables.
        processes = [each for each in psutil.Process().children(recursive=True) if each.name() != "kx-front"]
        return sum(each.memory_full_info().pss for each in processes) >> 20

    with BuiltInCodeExecutor(max_memory=300) as executor:
        executor.manager.warm_up()
        parent = executor.session("parent")
        run_ok(parent, f"data = b'x' * 200 * 2**20; {LAZY}")
        before = proportional_megabytes()
        assert before >= 200
        first, *others = branches(parent, 4)
        assert [printed(each, "data.count(b'x') >> 20") for each in others] == ["200"] * 3
        assert proportional_megabytes() - before < 200
        assert first.run("more = b'y' * 150 * 2**20").status == "out_of_memory"
        for each in (first, parent, *others):
            assert printed(each, "more = b'y' * 50 * 2**20; next(lazy)") == "1"


def test_branches_use_up_neither_their_parents_tasks_nor_room_for_sessions():
    threads = (
        "import threading; [threading.Thread(target=threading.Event().wait, daemon=True).start() for _ in range(40)];"
    )
    with BuiltInCodeExecutor(max_processes=4, max_sessions=12) as executor:
        parent = executor.session("parent")
        run_ok(parent, f"{LAZY}; x = 1")
        forks = branches(parent, 13)
        assert [each.status for each in executor.manager.sessions()].count("idle") == 12
        for each in itertools.chain(forks[:11], [parent]):
            run_ok(each, f"next(lazy); {threads}")
        assert printed(forks[-1], "x") == "1"
