"""No commit is lost when a run and another program both use a database in a folder that nobody named."""

import contextlib
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from kernelexec import WorkspaceError
from kernelexec.cli import main, stand_in
from kernelexec.cli.stand_in import StandIn

# Locks tell processes apart, so the other program has to be one.
PROGRAM = """
import importlib, os, sys
database = importlib.import_module(sys.argv[1]).connect(sys.argv[2])
for line in sys.stdin:
    database.execute(line).fetchall()
    if "uncommitted" not in line:
        database.commit()
    print(flush=True)
os._exit(0)
"""
WAL = "PRAGMA journal_mode = WAL"
ENGINES = pytest.mark.parametrize(("engine", "setup"), [(sqlite3, WAL), (sqlite3, "SELECT 1"), (duckdb, "SELECT 1")])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / ".env").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@contextlib.contextmanager
def program(path, engine=sqlite3):
    """Yields a function that commits statements. The program ends without closing, and so leaves its log."""

    def commit(*statements):
        for statement in statements:
            print(statement, file=process.stdin, flush=True)
            assert process.stdout.readline()

    command = [sys.executable, "-c", PROGRAM, engine.__name__, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield commit


def insert(value):
    return f"INSERT INTO t VALUES ({value})"


def rows(path, *statements, engine=sqlite3):
    with contextlib.closing(engine.connect(str(path))) as database:
        for statement in statements:
            database.execute(statement)
        database.commit()
        return [value for (value,) in database.execute("SELECT a FROM t ORDER BY a").fetchall()]


def create(path, setup=WAL, engine=sqlite3):
    rows(path, setup, "CREATE TABLE t (a INT)", insert(1), engine=engine)


def aside(capsys):
    return Path(capsys.readouterr().err.split()[-1])


@ENGINES
def test_commits_that_are_still_in_a_log_go_both_ways(folder, capsys, engine, setup):
    with program("store", engine) as commit:
        commit(setup, "CREATE TABLE t (a INT)", insert(1))
    with StandIn(folder, "a", [], []) as place, program(place.path / "store", engine) as commit:
        commit(insert(2))
        place.hand_back()
        commit(insert(3))
    assert rows("store", engine=engine) == [1, 2, 3]
    assert (sorted(os.listdir()), capsys.readouterr().err) == ([".env", "store"], "")


@ENGINES
@pytest.mark.parametrize("code_writes", [False, True])
def test_another_programs_commits_stay(folder, capsys, engine, setup, code_writes):
    create("store", setup, engine)
    with StandIn(folder, "a", [], []) as place:
        with program("store", engine) as commit:
            commit(insert(2))
        rows(place.path / "store", *([insert(3)] if code_writes else []), engine=engine)
    assert rows("store", engine=engine) == [1, 2]
    assert rows(aside(capsys) / "store", engine=engine) == [1, 3] if code_writes else not capsys.readouterr().err


@pytest.mark.parametrize("setup", [WAL, "PRAGMA synchronous = OFF"])
def test_reading_a_live_database_leaves_nothing(folder, setup):
    create("a.db", setup)
    with program("a.db") as commit:
        commit(setup, insert(2), f"{insert(3)} -- uncommitted")
        with StandIn(folder, "a", [], []) as place:
            commit("SELECT 1")
            assert rows(place.path / "a.db") == [1, 2]
        commit(insert(4))
    assert rows("a.db") == [1, 2, 3, 4] and sorted(os.listdir()) == [".env", "a.db"]


@pytest.mark.parametrize("setup", [WAL, "SELECT 1"])
def test_an_idle_connection_goes_on(folder, capsys, setup):
    create("a.db", setup)
    with program("a.db") as commit:
        commit("SELECT * FROM t")
        with StandIn(folder, "a", [], []) as place:
            rows(place.path / "a.db", insert(2))
        commit(insert(3))
    if setup == WAL:
        assert (rows("a.db"), rows(aside(capsys) / "a.db")) == ([1, 3], [1, 2])
    else:
        assert rows("a.db") == [1, 2, 3]


@pytest.mark.parametrize("exists", [False, True])
def test_a_run_in_a_nested_folder(folder, capsys, exists):
    Path("inner").mkdir()
    if exists:
        rows("inner/a.db", WAL, "CREATE TABLE t (a INT)")
    with StandIn(folder, "a", [], []) as outer, program(outer.path / "inner/a.db") as commit:
        commit(WAL, "CREATE TABLE IF NOT EXISTS t (a INT)", insert(1))
        outer.hand_back()
        with StandIn(folder / "inner", "b", [], []) as inner:
            rows(inner.path / "a.db", "CREATE TABLE IF NOT EXISTS t (a INT)", insert(2))
    assert (rows("inner/a.db"), rows(aside(capsys) / "inner/a.db")) == ([2], [1])


def test_a_database_that_cannot_grow_stays_whole(folder, capsys):
    create("a.db")
    original, limits = Path("a.db").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as stack, pytest.raises(WorkspaceError), StandIn(folder, "a", [], []) as place:
        rows(place.path / "a.db", insert(2), "CREATE TABLE large AS SELECT zeroblob(300000)")
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    assert Path("a.db").read_bytes() == original and rows(aside(capsys) / "a.db") == [1, 2]


def test_ctrl_c_waits_until_a_database_is_written_back(folder, monkeypatch):
    def copy_with_ctrl_c(source, target):
        target.write(source.read(4096))
        signal.raise_signal(signal.SIGINT)
        target.write(source.read())

    create("a.db")
    with pytest.raises(KeyboardInterrupt), StandIn(folder, "a", [], []) as place:
        rows(place.path / "a.db", insert(2))
        monkeypatch.setattr(shutil, "copyfileobj", copy_with_ctrl_c)
    assert rows("a.db") == [1, 2]


def test_a_database_can_be_moved_or_take_a_files_place(folder):
    Path("old").mkdir()
    Path("plain").write_text("text")
    for name in ("old/a.db", "b.db", "changed.db"):
        create(name)
    with StandIn(folder, "a", [], []) as place:
        (place.path / "old").rename(place.path / "new")
        (place.path / "b.db").rename(place.path / "plain")
        (place.path / "changed.db").unlink()
        rows("changed.db", insert(2))
        place.hand_back()
    assert (rows("new/a.db"), rows("plain"), rows("changed.db")) == ([1], [1], [1, 2])
    assert sorted(os.listdir()) == [".env", "changed.db", "new", "plain"]


def test_a_database_that_is_locked_is_not_taken_for_an_empty_one(folder, capsys):
    with program("a.duckdb", duckdb) as commit:
        commit("CREATE TABLE t (a INT)", insert(1))
        with StandIn(folder, "a", [], []) as place, pytest.raises(duckdb.IOException):
            duckdb.connect(place.path / "a.duckdb")
    assert "'a.duckdb', which is locked" in capsys.readouterr().err and rows("a.duckdb", engine=duckdb) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_a_run_that_never_closes_its_database(folder, capsys, monkeypatch, isolation):
    monkeypatch.setattr(stand_in, "MAX_COPIED_BYTES", 50_000)
    create("a.db")
    Path("large.db").write_bytes(bytes(60_000))
    code = f"import os, sqlite3; c = sqlite3.connect('a.db')\n# %%\nc.execute({insert(2)!r}); c.commit()"
    assert main(["run", "-c", f"{code}; os.remove('large.db')", "--isolation", isolation]) == 0
    assert "'large.db', which is too large" in capsys.readouterr().err
    assert rows("a.db") == [1, 2] and sorted(os.listdir()) == [".env", "a.db", "large.db"]
