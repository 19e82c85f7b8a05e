"""Python cells read SQL's tables by name, and the side that last made or changed a name wins."""

import uuid

import pandas as pd
import pytest

from kernelexec import BuiltInCodeExecutor, CodeExecutorContext
from support import printed, run_ok, told

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    with BuiltInCodeExecutor(timeout=60, state_dir=tmp_path_factory.mktemp("state")) as opened:
        yield opened


@pytest.fixture
def session(executor):
    with executor.session(uuid.uuid4().hex) as opened:
        sql(opened, "CREATE TABLE t AS SELECT 1 n")
        yield opened


def sql(session, code):
    return run_ok(session, code, language="sql")


def n(session, name="t"):
    return int(printed(session, f"print({name}.n.sum())"))


def test_values_and_types_are_exact_and_sql_keeps_its_table(session):
    sql(
        session, "CREATE TABLE Sums AS SELECT sum(9007199254740993) big, 0.10 price, NULL::INT gap, DATE '2026-01-02' d"
    )
    shown = printed(session, "print(sums.big[0], repr(sums.price[0]), sums.gap.dtype, sums.d.dt.day[0])")
    assert shown == "9007199254740993 Decimal('0.10') Int32 2"
    result = sql(session, "SELECT typeof(d) FROM sums")
    assert "DATE" in result.output and result.notices == []
    sql(session, "DROP TABLE sums")
    assert session.run("FROM sums", "sql").status == session.run("sums").status == "error"


def test_only_a_name_that_is_read_brings_its_table(session):
    sql(session, "CREATE TABLE max AS FROM t")
    run_ok(session, "name = 't.csv'  # t\nprint([t for t in 'ab'], max(1, 2))")
    assert [each.name for each in session.variables()] == ["name"]
    assert printed(session, "%time x = t.n[0]\nprint(x)").endswith("1")


def test_a_copy_is_never_stale(session):
    run_ok(session, "class Report:\n    def total(self): return t.n.sum()\nreport = Report()")
    for value, code in enumerate(["report.total()", "globals()['t'].n[0]", "t.n[0]"], 2):
        sql(session, f"UPDATE t SET n = {value}")
        assert printed(session, f"print({code})") == str(value)
    sql(session, "UPDATE t SET n = 5")
    assert session.get_variable("t").n[0] == 5
    sql(session, "BEGIN; UPDATE t SET n = 7")
    assert n(session) == 7
    session.run("SELECT error('no')", "sql")
    assert n(session) == 5
    sql(session, "UPDATE t SET n = 6")
    assert printed(session, "print(globals().get(chr(116)))") == "None"


def test_a_view_follows_the_frames_that_it_reads(session):
    run_ok(session, "df = t + 1")
    sql(session, "CREATE VIEW v AS SELECT n * 10 n FROM df")
    assert n(session, "v") == 20
    run_ok(session, "df['n'] = 3")
    assert n(session, "v") == 30
    run_ok(session, "del df")
    assert "could not read the SQL view `v`" in session.run("v").error.traceback


def test_the_last_to_change_a_name_wins(session):
    run_ok(session, "t['n'] = 2")
    sql(session, "CREATE TABLE other AS SELECT 0")
    assert n(session) == 2
    sql(session, "CREATE OR REPLACE TABLE t AS SELECT 1 n")
    assert "`t_before_sql`" in told(run_ok(session, "t"), "cell")
    assert (n(session), n(session, "t_before_sql")) == (1, 2)
    run_ok(session, "t = t_before_sql")
    assert n(session) == 2 and "2" in sql(session, "FROM t").output


def test_a_frame_that_is_made_again_is_the_newer(session):
    make = "import pandas as pd; df = pd.DataFrame({'n': [1, 2]})"
    run_ok(session, make)
    sql(session, "CREATE TABLE df AS FROM df WHERE n > 1")
    run_ok(session, make)
    assert n(session, "df") == 3


def test_another_kind_of_variable_stays(session):
    run_ok(session, "total = 5")
    sql(session, "CREATE TABLE total AS FROM t")
    result = run_ok(session, "total")
    assert result.output.strip() == "5" and "`del total`" in told(result, "cell")
    assert run_ok(session, "total; del total").notices == []
    assert n(session, "total") == 1


def test_a_seed_is_pythons_until_sql_changes_it(executor, session):
    context = CodeExecutorContext(session_id=session.session_id, variables={"s": pd.DataFrame({"n": [1]}, index=[7])})
    assert executor.execute("FROM s", "sql", context=context)["status"] == "ok"
    result = run_ok(session, "print(s.index[0])")
    assert (result.output.strip(), result.notices) == ("7", [])
    sql(session, "UPDATE s SET n = 2")
    assert n(session, "s") == 2


def test_it_holds_through_undo_rollback_a_fork_and_a_wake(session):
    sql(session, "CREATE TABLE mine AS FROM t; ALTER TABLE t ADD price DECIMAL DEFAULT 1.5; ALTER TABLE t ADD s TEXT")
    run_ok(session, "mine['n'] = t.n + 40")
    sql(session, "UPDATE t SET n = 2")
    run_ok(session, "t['n'] = 9")
    session.undo()
    assert n(session) == 2
    session.run("t['n'] = 9; 1 / 0", atomic=True)
    assert n(session) == 2
    with session.fork(uuid.uuid4().hex) as branch:
        sql(branch, "UPDATE t SET n = 3")
        assert (n(branch), n(session), n(branch, "mine")) == (3, 2, 41)
    session.hibernate()
    assert sql(session, "UPDATE t SET n = 4").notices == []
    assert (n(session), n(session, "mine")) == (4, 41)


def test_a_table_that_is_too_large_is_an_error_that_loses_nothing(session):
    sql(session, "CREATE VIEW huge AS FROM range(100000000)")
    assert "100,000,000 rows need about 762 MB" in session.run("len(huge)").error.traceback
    run_ok(session, "import numpy as np; whale = np.ones(350 << 17)")
    sql(session, "CREATE VIEW large AS FROM range(30000000)")
    assert "memory limit of 512 MB" in session.run("len(large)").error.traceback
    assert printed(session, "print(t.n[0], whale[0])") == "1 1.0"
