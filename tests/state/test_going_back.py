"""Going back gives exactly the earlier state, changes nothing, or names what differs."""

import os
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelexec import BuiltInCodeExecutor, StateError, VariableError
from kernelexec.session import eviction
from kernelexec.system import machine
from kernelexec.workspace import monitor
from support import cases, crash, others, printed, run_ok, told, wait_until

pytestmark = pytest.mark.slow


def by_atomic(session, code):
    result = session.run(f"{code}\n1 / 0", atomic=True)
    assert (result.error.name, result.state) == ("ZeroDivisionError", "rolled_back")
    return others(result, "rolled_back")


def by_crash(session, code):
    assert not crash(session, code)
    return []


def by_undo(session, code):
    run_ok(session, code)
    session.undo()
    return others(run_ok(session, "pass"), "undone")


def by_restore(session, code):
    session.checkpoint(name := uuid.uuid4().hex)
    run_ok(session, code)
    session.restore(name)
    return others(run_ok(session, "pass"), "restored")


ways = pytest.mark.parametrize("go_back", [by_atomic, by_crash, by_undo, by_restore])


@ways
@pytest.mark.parametrize("change", cases(close="db.close()", write="insert(9)", checkpoint="insert(9); db.close()"))
def test_a_wal_database_keeps_its_committed_rows(session, go_back, change):
    run_ok(session, "import sqlite3; db = sqlite3.connect('db'); db.execute('pragma journal_mode=wal').fetchall()")
    run_ok(session, "def insert(n): db.execute('insert into t values (?)', [n]); db.commit()")
    run_ok(session, "db.execute('create table t (n)'); insert(1)")
    go_back(session, change)
    run_ok(session, "insert(2)")
    rows = "import sqlite3; print(sqlite3.connect('db').execute('select n from t').fetchall())"
    assert session.command([sys.executable, "-c", rows]).stdout == b"[(1,), (2,)]\n"
    run_ok(session, "db.close()")
    assert printed(session, rows) == "[(1,), (2,)]"


@ways
@pytest.mark.parametrize(
    "change",
    cases(
        write="m += 1",
        remove="m += 1; os.remove('m')",
        replace="np.zeros(9).tofile('new'); os.replace('new', 'm')",
        rename="os.rename('m', 'n'); m += 1",
        unmap="m += 1; del m",
    ),
)
def test_a_mapped_file_goes_back_to_the_last_good_cell(session, go_back, change):
    run_ok(session, "import os, numpy as np; m = np.memmap('m', 'i8', 'w+', shape=2**18); m[:] = 1")
    run_ok(session, "m.sum()")
    run_ok(session, "m[:] = 5")  # Its pages are dirty already, so this moves no time stamp.
    assert go_back(session, change) == []
    assert printed(session, "m[0] = 7; print(*np.fromfile('m', 'i8')[:2], m[-1], os.listdir())") == "7 5 5 ['m']"


@ways
@pytest.mark.parametrize("folder", cases(temporary="tempfile.gettempdir()", home="pathlib.Path.home()"))
def test_the_temporary_and_home_folders_go_back(session, go_back, folder):
    run_ok(session, f"import pathlib, tempfile; old = pathlib.Path({folder}, 'old'); old.write_text('1')")
    assert go_back(session, "old.write_text('2'); old.with_name('new').touch()") == []
    assert printed(session, "print(old.read_text(), old.with_name('new').exists())") == "1 False"


@ways
@pytest.mark.parametrize(
    ("making", "place"),
    cases(
        block=("from multiprocessing import shared_memory as s; it = s.SharedMemory(create=True, size=4)", "it.buf[0]"),
        array=("import multiprocessing; it = multiprocessing.RawArray('b', 4)", "it[0]"),
    ),
)
def test_shared_memory_goes_back(session, go_back, making, place):
    run_ok(session, f"{making}; {place} = 1")
    go_back(session, f"{place} = 2")
    assert printed(session, place) == "1"


def test_shared_memory_with_no_file_is_named(session):
    run_ok(session, "import mmap, numpy as np; block = mmap.mmap(-1, 8); view = np.frombuffer(block); other = [1]")
    (notice,) = by_undo(session, "block[0] = 2")
    assert "`block`, `view`" in notice


@ways
def test_hard_links_stay_one_file(session, go_back):
    run_ok(session, "import os; open('a', 'w').write('1'); os.link('a', 'b')")
    assert go_back(session, "os.remove('a'); os.remove('b')") == []
    with session.fork(uuid.uuid4().hex) as fork:
        assert [printed(each, "os.path.samefile('a', 'b')") for each in (session, fork)] == ["True", "True"]


def test_undo_keeps_and_names_what_a_command_wrote_afterwards(session):
    run_ok(session, "for name in 'ab': open(name, 'w').write('cell')")
    session.command("echo command > a")
    session.undo()
    assert "'a'" in told(run_ok(session, "pass"), "files")
    assert {each.path: session.read_file(each.path) for each in session.list_files()} == {"a": b"command\n"}


def test_a_rollback_leaves_a_running_processs_log_whole(session):
    run_ok(session, "import os, time")
    writer = "echo one; until [ -e go ]; do sleep 0.01; done; echo two; touch done; read line; echo three"
    process = session.spawn(f"exec > log; {writer}")
    wait_until(lambda: "log" in [each.path for each in session.list_files()] and session.read_file("log"))
    notices = by_atomic(session, "open('go', 'w').close()\nwhile not os.path.exists('done'): time.sleep(0.01)")
    assert "'log'" in notices[0]
    assert "'done'" in notices[1]
    process.write("\n")
    process.wait()
    assert session.read_file("log") == b"one\ntwo\nthree\n"


@pytest.mark.parametrize("is_announced", [True, False])
def test_a_restore_names_the_uploads_that_it_takes_away(session, is_announced):
    session.write_file("early.csv", "1")
    session.write_file("replaced.csv", "1")
    run_ok(session, "pass")
    session.checkpoint("start")
    session.write_file("later.csv", "2")
    session.write_file("replaced.csv", "2")
    if is_announced:
        run_ok(session, "for name in ('early.csv', 'own.csv'): open(name, 'w').write('3')")
    session.restore("start")
    assert told(run_ok(session, "pass"), "files").split("'")[1::2] == ["later.csv", "replaced.csv"]


@pytest.mark.parametrize("undo_depth", [0, 1])
def test_a_restore_that_cannot_load_changes_nothing(tmp_path, undo_depth):
    with BuiltInCodeExecutor(state_dir=tmp_path, preload=[]) as executor:
        session = executor.session("s")
        run_ok(session, "big = b'x' * (100 << 20); open('old', 'w').close()")
        session.checkpoint("big")
        run_ok(session, "del big; import os; os.remove('old')")
        session.checkpoint("small")
    for is_live in (True, False):
        with BuiltInCodeExecutor(state_dir=tmp_path, max_memory=64, undo_depth=undo_depth, preload=[]) as executor:
            session = executor.session("s")
            if is_live:
                run_ok(session, "work = 'new'; open('new', 'w').write(work)")
                run_ok(session, "place=Lima", language="bash")
            with pytest.raises(StateError, match=r"'big' was not restored.*as it was.*memory limit"):
                session.restore("big")
            result = run_ok(session, "print(work, os.listdir())")
            assert (result.output, result.notices) == ("new ['new']\n", [])
            assert printed(session, "echo $place", language="bash") == "Lima"
            assert session.checkpoint(str(is_live)).parent == ("small" if is_live else "True")


def test_what_stays_behind_in_shared_memory_is_named(make_executor):
    with make_executor(preload=[]) as executor:
        session = executor.session("s")
        run_ok(session, "import os; open(os.environ.get('KERNELEXEC_SHARED_MEMORY', '/dev/shm') + '/x', 'w').close()")
        session.checkpoint("c")
        (notice,) = run_ok(session.fork("f"), "1").notices
        assert "'x'" in notice and session.hibernate() == [notice]
        session.restore("c")
        assert "'/dev/shm/x'" in told(run_ok(session, "1"), "files")


def test_lost_edits_to_a_private_mapping_are_named(session):
    run_ok(session, "import numpy as np; np.save('a', np.arange(5000)); m = np.load('a.npy', mmap_mode='c'); m[-1] = 0")
    assert "a.npy" in by_atomic(session, "np.save('a', np.arange(5000))")[0]


def test_a_running_program_does_not_block_a_restore(session):
    run_ok(session, "import os, shutil; shutil.copy('/bin/cat', 'cat')")
    session.checkpoint("c")
    run_ok(session, "os.utime('cat')")
    process = session.spawn(["./cat"])
    process.write("begun\n")
    assert process.read().stdout == b"begun\n"
    session.restore("c")
    assert len(run_ok(session, "1").notices) == 1


def test_the_copies_for_undo_are_freed_as_they_pass_the_budget(tmp_path):
    with BuiltInCodeExecutor(state_dir=tmp_path, max_undo_disk=3, preload=[]) as executor:
        session = executor.session("s")
        for _ in range(12):
            run_ok(session, "import os; open('f', 'wb').write(os.urandom(2 << 20))")
        session.list_files()  # It waits for the last cell's copies.
        assert stored_megabytes(tmp_path) < 11


def test_an_earlier_value_is_not_given_for_one_that_was_lost():
    with BuiltInCodeExecutor(undo_depth=0, preload=[]) as executor:
        session = executor.session("s")
        run_ok(session, "x = 1")
        session.checkpoint("c")
        run_ok(session, "x = 2")
        session._handle.submit(lambda core: core.runtime.kernel.end()).result()
        with pytest.raises(VariableError, match="saved after cell 1"):
            session.get_variable("x")
        assert (session.run("x").state, session.get_variable("x")) == ("lost", 1)


def test_with_no_state_dir_a_session_hibernates_all_the_same():
    with BuiltInCodeExecutor(max_sessions=1, preload=[]) as executor:
        parent = executor.session("parent")
        run_ok(parent, "total = 1; open('/tmp/note', 'w').write('kept')")
        fork = parent.fork("fork")
        run_ok(fork, "total = 99; lazy = (n for n in [1])")
        assert (parent.get_variable("total"), fork.get_variable("total")) == (1, 99)
        assert "`lazy`" in run_ok(fork, "pass").notices[0]
        assert fork.hibernate() == []
        result = run_ok(parent, "print(total, open('/tmp/note').read())")
        assert (result.output, result.state, result.notices) == ("1 kept\n", "kept", [])


def test_a_session_is_not_evicted_while_a_caller_waits_for_its_command():
    with BuiltInCodeExecutor(max_sessions=1, idle_timeout=0.2, preload=[]) as executor, ThreadPoolExecutor() as threads:
        busy = executor.session("busy")
        command = threads.submit(busy.command, "touch began; sleep 1; echo ok")
        wait_until(busy.list_files)
        run_ok(executor.session("other"), "1")
        assert command.result().stdout == b"ok\n"


def test_idle_sessions_hibernate_while_memory_is_short(monkeypatch):
    def live():
        return [each.session_id for each in executor.manager.sessions() if each.status != "stopped"]

    with BuiltInCodeExecutor(preload=[]) as executor:
        for name in "abc":
            run_ok(executor.session(name), f"name = {name!r}")
        with monkeypatch.context() as short:
            short.setattr(eviction, "_LEAST_IDLE_SECONDS", 0)
            short.setattr(
                machine, "free_memory", lambda: 0 if executor.manager._handle.pool.factory.live_kernels > 1 else 2**40
            )
            wait_until(lambda: live() == ["c"])
        assert [executor.session(name).get_variable("name") for name in "abc"] == list("abc")


def stored_megabytes(folder):
    files = {(each := path.stat()).st_ino: each.st_blocks / 2048 for path in folder.glob("sessions/*/chunks/*")}
    return sum(files.values())


def test_only_what_has_changed_is_stored(tmp_path):
    with BuiltInCodeExecutor(state_dir=tmp_path) as executor:
        session = executor.session("s")
        session.write_file("input", os.urandom(20 * 2**20))
        run_ok(session, "import os, numpy as np; early = []; file = open('input', 'r+b'); raw = os.urandom(20 << 20)")
        run_ok(session, "table = np.random.rand(5 << 19); words = [os.urandom(50).hex() for _ in range(200_000)]")
        session.checkpoint("first")
        session.hibernate()
        before = stored_megabytes(tmp_path)
        assert 75 < before < 90
        for turn in range(8):
            run_ok(session, f"early.append({turn}); print(os.urandom(10_000).hex())")
            session.checkpoint(str(turn))
            if turn % 3 == 0:
                session.hibernate()
        for fork in session.fork_many(["a", "b"]):
            run_ok(fork, "early.clear()")
            fork.hibernate()
        assert stored_megabytes(tmp_path) - before < 2
        run_ok(session, "table[1 << 20] = 0")
        session.checkpoint("one value")
        assert stored_megabytes(tmp_path) - before < 7
        for name in "sa":
            executor.manager.delete(name)
        assert 55 < stored_megabytes(tmp_path) < 70
        assert printed(executor.session("b"), "print(len(file.read()), len(words))") == f"{20 << 20} 200000"


def test_a_checkpoint_does_not_store_the_earlier_cells_again(tmp_path):
    with BuiltInCodeExecutor(state_dir=tmp_path, preload=[]) as executor:
        session = executor.session("s")
        for turn in range(30):
            run_ok(session, f"def step(): return {turn}  # {os.urandom(10_000).hex()}")
            session.checkpoint(str(turn))
        assert stored_megabytes(tmp_path) < 4  # The cells have 0.6 MB, in the record, the variables and a source file.


@pytest.mark.executors("namespaces")
def test_an_upload_looks_at_no_other_file(session, monkeypatch):
    run_ok(session, "pass")
    session.write_file("first", "x")
    looks = []
    monkeypatch.setattr(monitor, "scan", lambda *given, **named: looks.append(given))
    monkeypatch.setattr("kernelexec.kernel.limits.disk.DiskGuard.measure", looks.append)
    for number in range(100):
        session.write_file(f"in/{number}", "x")
    assert looks == []
