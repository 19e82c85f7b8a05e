"""After a disaster the session is as it was before the cell, and what could not be is named."""

import pytest

from support import cases, crash, printed, run_ok

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "disaster",
    cases(
        segfault="import ctypes; ctypes.string_at(0)",
        abort="os.abort()",
        own_group="assert os.getpgrp() == os.getpid(); os.killpg(0, 9)",
        stuck_in_c="sum(range(10**12))",
    ),
)
def test_a_disaster_takes_back_variables_and_files(session, disaster):
    run_ok(session, "import os; rows = [1]; numbers = (n for n in range(9)); next(numbers)")
    code = f"rows.clear(); next(numbers); open('new', 'w'); os.chdir('/')\n{disaster}"
    result = session.run(code, timeout=3 if "sum" in disaster else None)
    assert result.state == "rolled_back"
    assert printed(session, "rows, next(numbers), os.listdir()") == "([1], 1, [])"


def test_one_snapshot_serves_any_number_of_crashes(session):
    run_ok(session, "rows = [1]")
    for _ in range(10):
        crash(session, "rows.append(2)")
    assert printed(session, "rows") == "[1]"


@pytest.mark.parametrize(
    ("opening", "damage", "check", "expected"),
    cases(
        reading=("f = open('a', 'rb', 0); f.read(2)", "f.read()", "f.read()", "b'cdef'"),
        deleted_by_cell=("f = open('a', 'rb', 0); f.read(2)", "os.remove('a')", "f.read()", "b'cdef'"),
        appending=("f = open('a', 'a')", "f.write('X'); f.close()", "f.write('g'); f.close(); text()", "'abcdefg'"),
        buffered=("f = open('a', 'w'); f.write('1')", "f.write('X'); f.close()", "f.close(); text()", "'1'"),
        nameless=(
            "f = tempfile.TemporaryFile(buffering=0); f.write(b'12')",
            "f.write(b'XXX')",
            "f.write(b'3'); f.seek(0); f.read()",
            "b'123'",
        ),
        nameless_rewritten=(
            "f = tempfile.TemporaryFile(buffering=0); f.write(b'12'); f.seek(0)",
            "f.write(b'X'); f.truncate()",
            "f.read()",
            "b'12'",
        ),
        temporary=(
            "f = tempfile.NamedTemporaryFile(buffering=0); f.write(b'12')",
            "",
            "f.write(b'3'); text(f.name)",
            "'123'",
        ),
        mapped=(
            "f = open('a', 'r+b'); m = mmap.mmap(f.fileno(), 0)",
            "m[:1] = b'X'; m.flush()",
            "m[1:2] = b'B'; m.flush(); m[:], text()",
            "(b'aBcdef', 'aBcdef')",
        ),
    ),
)
def test_open_files_go_on_where_they_were(session, opening, damage, check, expected):
    session.write_file("a", "abcdef")
    run_ok(session, f"import mmap, os, tempfile\ndef text(name='a'): return open(name).read()\n{opening}")
    for _ in range(2):
        assert not crash(session, damage)
    assert printed(session, check) == expected


def test_a_lock_is_taken_again(session):
    run_ok(session, "import fcntl, subprocess, sys; f = open('f', 'w'); fcntl.lockf(f, fcntl.LOCK_EX)")
    crash(session)
    rival = "import fcntl; fcntl.lockf(open('f', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    assert "BlockingIOError" in run_ok(session, f"subprocess.run([sys.executable, '-c', {rival!r}])").stderr


def test_a_change_to_a_large_nameless_file_is_named(session):
    run_ok(session, "import tempfile; f = tempfile.TemporaryFile(buffering=0); f.write(bytes(5 << 20))")
    assert crash(session, "f.write(b'X')")


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_callers_directory_is_not_rewritten(make_executor, tmp_path, journal):
    with make_executor(working_directory=tmp_path) as executor, executor.session("own") as session:
        run_ok(session, "log = open('log', 'wb', 0); log.write(b'a')")
        assert crash(session, "log.write(b'b'); open('new', 'w')")
        run_ok(session, "log.write(b'c')")
        assert ((tmp_path / "log").read_text(), (tmp_path / "new").exists()) == ("abc", True)

        # The woken connection must not write its old pages over what was committed since.
        run_ok(
            session, f"import sqlite3; db = sqlite3.connect('db'); db.execute('pragma journal_mode={journal}').close()"
        )
        run_ok(session, "db.execute('create table t(a)').close()")
        run_ok(session, "db.execute('insert into t values (1)')")
        assert "file db" in crash(session, "db.executemany('insert into t values (?)', [[2]] * 5000); db.commit()")
        assert session.run("db.commit()").status == "error"
        check = "del db; sqlite3.connect('db').execute('select count(*) from t').fetchone()"
        assert printed(session, check) == "(5001,)"


@pytest.mark.parametrize(
    ("making", "name", "use"),
    cases(
        thread=("t = threading.Thread(target=time.sleep, args=[60]); t.start()", "`t`", "t.join()"),
        socket=("a, b = socket.socketpair()", "`a`", "a.recv(1)"),
        pipe=("r, w = os.pipe()", "pipes", "os.read(r, 1)"),
        child=("p = subprocess.Popen(['sleep', '60'])", "`p`", "p.wait()"),
        process=("p = mp.Process(target=time.sleep, args=[60]); p.start()", "`p`", "p.join()"),
        pool=("p = mp.Pool(1)", "`p`", "p.map(abs, [1])"),
        thread_pool=("import multiprocessing.pool; p = mp.pool.ThreadPool(1)", "`p`", "p.map(abs, [1])"),
        future=("f = futures.ThreadPoolExecutor(1).submit(time.sleep, 60)", "`f`", "f.result()"),
        stream=(
            "r, w = await asyncio.open_connection(sock=(pair := socket.socketpair())[0])",
            "socket",
            "await r.read()",
        ),
        async_child=("p = await asyncio.create_subprocess_exec('sleep', '60')", "child process", "await p.wait()"),
    ),
)
def test_what_is_lost_is_named_and_never_hangs(session, making, name, use):
    imports = "import asyncio, os, socket, subprocess, threading, time, multiprocessing as mp"
    run_ok(session, f"{imports}\nfrom concurrent import futures\n{making}")
    assert name in crash(session)
    assert session.run(use).status in ("ok", "error")


@pytest.mark.parametrize(
    ("making", "use"),
    cases(
        threads=("pool = futures.ThreadPoolExecutor(2)", "assert list(pool.map(abs, [-1, -2])) == [1, 2]"),
        processes=("pool = futures.ProcessPoolExecutor(2)", "assert list(pool.map(abs, [-1, -2])) == [1, 2]"),
        awaiting=("", "assert await asyncio.to_thread(abs, -1) == 1"),
        asyncio_run=("", "assert asyncio.run(asyncio.sleep(0, 1)) == 1"),
        asyncio_queue=(
            "q = asyncio.Queue()",
            "asyncio.get_running_loop().call_later(0.01, q.put_nowait, 1); assert await q.get() == 1",
        ),
        own_loop=("loop = asyncio.new_event_loop()", "loop.run_until_complete(asyncio.sleep(0.01))"),
        task=(
            "t = asyncio.create_task(asyncio.sleep(60)); await asyncio.sleep(0)",
            "await asyncio.sleep(0); assert not t.done()",
        ),
        bash=("", "%%bash\necho hi"),
        logging=(
            "import logging; logging.basicConfig(filename='log')",
            "logging.error('x'); assert open('log').read()",
        ),
        tqdm=("from tqdm import tqdm", "assert sum(tqdm(range(3))) == 3"),
        charts=("import matplotlib.pyplot as plt", "plt.plot([1]); plt.title('a'); plt.savefig('a.png')"),
        pandas=("import pandas as pd", "pd.DataFrame({'a': ['x']}).to_parquet('a'); pd.read_parquet('a').describe()"),
    ),
)
def test_what_can_be_mended_works_and_raises_no_alarm(session, making, use):
    run_ok(session, f"import asyncio\nfrom concurrent import futures\n{making}")
    for _ in range(2):
        run_ok(session, use)
        assert not crash(session)
    assert "Traceback" not in run_ok(session, use).errors


@pytest.mark.parametrize(
    "opening",
    [
        "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()",  # Its fork hook closes the fonts.
        "file = open('a.txt', 'w'); os.register_at_fork(after_in_child=file.close)",
        "files = [open(f'{n}.txt', 'w') for n in range(5)]\n"
        "os.register_at_fork(after_in_child=lambda: [each.close() for each in files])",
    ],
    ids=["chart", "file", "files"],
)
def test_a_file_that_is_closed_while_the_snapshot_is_taken_costs_nothing(session, opening):
    run_ok(session, f"import os, threading\n{opening}")
    run_ok(session, "threading.Thread(target=threading.Event().wait, daemon=True).start(); x = 1")
    crash(session)
    assert printed(session, "x") == "1"
