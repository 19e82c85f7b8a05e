"""Libraries with native threads, caches and mapped files, used before and after waking."""

import pytest

from support import cases, crash, printed, run_ok

pytestmark = pytest.mark.slow

CRASH = "\nimport os; os._exit(77)"
DATA = "import numpy as np; x = np.random.default_rng(0).random((600, 300)); y = x[:, 0] > 0.5\n"
COUNT = "db.execute('select count(*) from t').fetchone()[0]"


@pytest.fixture(scope="session")
def executor(analysis_executor):
    return analysis_executor


@pytest.mark.parametrize(
    ("making", "use"),
    cases(
        blas=("", "round((x @ x.T).sum())"),
        arrow=("import pyarrow as pa; t = pa.table({'a': y})", "t.group_by('a').aggregate([]).num_rows"),
        openmp=("from sklearn.cluster import KMeans", "round(KMeans(2, random_state=0).fit(x).inertia_)"),
        joblib=("from joblib import Parallel, delayed", "Parallel(2)(delayed(abs)(n) for n in range(4))"),
        polars=("import polars as pl; t = pl.DataFrame({'a': y})", "t.group_by('a').len().sort('a').rows()"),
        duckdb=("import duckdb", "duckdb.sql('select sum(range) from range(1000000)').fetchall()"),
    ),
)
def test_a_library_gives_the_same_answer_after_waking(session, making, use):
    expected = printed(session, f"{DATA}{making}\n{use}")
    for _ in range(2):
        assert not crash(session, use)
        assert printed(session, use) == expected


@pytest.mark.parametrize(
    "connecting",
    cases(
        sqlite_memory="db = sqlite3.connect(':memory:')",
        sqlite_file="db = sqlite3.connect('db')",
        sqlite_wal="db = sqlite3.connect('db'); db.execute('pragma journal_mode=wal')",
        duckdb_memory="import duckdb; db = duckdb.connect()",
        duckdb_file="import duckdb; db = duckdb.connect('db')",
    ),
)
@pytest.mark.parametrize("pending", cases(committed="", mid_transaction="db.execute('begin')"))
def test_a_database_goes_back_and_stays_usable(session, connecting, pending):
    run_ok(session, f"import sqlite3\n{connecting}\ndb.execute('create table t(a int)')")
    insert = "db.execute('insert into t values (1)')"
    for rows in (1, 2):
        run_ok(session, f"db.commit(); {pending or 'pass'}; {insert}; {'' if pending else 'db.commit()'}")
        assert not crash(session, f"for _ in range(50): {insert}; db.commit()")
        assert printed(session, COUNT) == str(rows)
    run_ok(session, f"{insert}; db.commit(); db.close(); del db")
    if "'db'" in connecting:
        assert printed(session, f"{connecting}\n{COUNT}") == "3"


def test_a_sqlite_file_that_undo_made_again_can_be_written(session):
    run_ok(session, "import os, sqlite3; db = sqlite3.connect('db'); db.execute('create table t(a int)').close()")
    run_ok(session, "os.remove('db')")
    session.undo()
    assert printed(session, f"db.execute('insert into t values (1)'); db.commit(); {COUNT}") == "1"


def test_pending_rows_are_left_alone(session):
    run_ok(session, "import duckdb; db = duckdb.connect(); db.execute('from range(100000)').fetchone()")
    assert printed(session, "db.fetchone()") == "(1,)"
    crash(session, "db.fetchall()")
    assert printed(session, "len(db.fetchall())") == "99998"


@pytest.mark.parametrize(
    "holder",
    cases(
        nested="{'a': [types.SimpleNamespace(db=duckdb.connect())]}",
        closure="(lambda db: lambda: db)(duckdb.connect())",
        relation="duckdb.connect().sql('select 1')",
    ),
)
def test_a_connection_can_be_dropped_after_waking_wherever_it_is_kept(session, holder):
    run_ok(session, f"import duckdb, gc, types; holder = {holder}")
    crash(session)
    run_ok(session, "del holder; gc.collect()")


def test_what_cannot_move_to_a_fresh_worker_is_named(session):
    run_ok(session, "import polars as pl; t = pl.DataFrame({'a': [2, 1]}).sort('a'); numbers = (n for n in [1])")
    assert "`numbers`" in crash(session)
    assert printed(session, "t['a'].to_list()") == "[1, 2]"


def test_a_database_whose_threads_cannot_be_stopped_moves_to_a_fresh_worker(session):
    run_ok(session, "import duckdb; db = duckdb.connect(config={'lock_configuration': True})")
    run_ok(session, "db.execute('create table t as select 7')")
    crash(session)
    assert printed(session, "db.sql('from t').fetchall()") == "[(7,)]"


@pytest.mark.executors("namespaces")
def test_thread_pools_that_have_been_idle_work_after_a_rollback(session):
    work = "frame.to_parquet('a.parquet'); len(pd.read_parquet('a.parquet')), (square @ square).max().item()"
    run_ok(session, "import numpy as np, pandas as pd; square = np.ones((400, 400)); frame = pd.DataFrame(square)")
    for idle_cells in range(3):
        assert printed(session, work) == "(400, 400.0)"
        for _ in range(idle_cells + 1):
            run_ok(session, "pass")
        crash(session)
    assert printed(session, work) == "(400, 400.0)"
