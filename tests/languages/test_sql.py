"""SQL cells, and the tables and DataFrames that pass between them, Python and the host."""

import json
from decimal import Decimal

import pandas as pd
import pytest

from kernelexec import BuiltInCodeExecutor, CodeExecutorContext
from kernelexec.errors import VariableError
from support import printed, run_ok, told

pytestmark = pytest.mark.slow

RESOURCE = "application/vnd.dataresource+json"
SPIN = "SELECT count(*) FROM range(10000000000000) r(i) WHERE hash(i) = 1"


def sql(session, code, **options):
    return session.run(code, language="sql", **options)


def rows(session, code, **options):
    result = run_ok(session, code, language="sql", **options)
    return [tuple(row.values()) for row in result.displays[-1].data[RESOURCE]["data"]]


def test_statements_run_in_turn_up_to_an_error(session):
    code = (
        "\ufeffCREATE TABLE t(a TEXT); -- ;\r\nINSERT INTO t VALUES ('é;'), ($$;$$);\nFROM t; /* ; /* ; */ */\nSELEC 1;"
    )
    result = sql(session, code + "DROP TABLE t")
    assert result.output.strip() == "2 rows inserted\na\n--\né;\n;\n(2 rows)"
    assert result.status == "error" and "at line 4" in result.errors and "LINE 4" in result.errors
    assert rows(session, "DELETE FROM t WHERE a = ';' RETURNING a") == [(";",)]
    assert printed(session, "CHECKPOINT; SET threads = 1; -- nothing", language="sql") == ""
    assert "boom" in sql(session, "SELECT boom").errors


def test_a_word_in_a_string_or_comment_is_no_keyword(session):
    code = "CREATE TABLE t(a TEXT); INSERT INTO t VALUES ('returning'); UPDATE t /* returning */ SET a = 'new'"
    assert printed(session, code, language="sql") == "1 row inserted\n1 row updated"


def test_a_timeout_or_an_aborted_transaction_keeps_the_tables(session):
    sql(session, "CREATE TABLE t AS SELECT 1 a")
    for before, spin in (("SELECT 1", SPIN), ("BEGIN; DELETE FROM t", f"CREATE TABLE u AS {SPIN}")):
        run_ok(session, before, language="sql")
        assert sql(session, spin, timeout=0.5).status == "timeout"
        assert rows(session, "FROM t") == [(1,)]
    assert told(sql(session, "BEGIN; DELETE FROM t; SELECT error('no')"), "cell")
    assert rows(session, "FROM t") == [(1,)]


def test_results_are_bounded_and_json(session):
    for verb in ("FROM", "CALL"):
        assert sql(session, f"{verb} range(100000000)").output.strip().endswith("(first 100 rows; there are more)")
    assert len(json.loads(json.dumps(rows(session, "FROM test_all_types()"), allow_nan=False))) == 3
    query = "SET TimeZone = 'Asia/Tokyo'; SELECT 1 a, 1.5 a, 'nan'::DOUBLE, [{'k': true}], to_timestamp(0), NULL"
    assert rows(session, query) == [(1, 1.5, "nan", [{"k": True}], "1970-01-01T09:00:00+09", None)]
    assert sql(session, "SELECT repeat('x', 1000000)").truncated


def test_files_and_env(session):
    for name in ("d.csv", "d.parquet", "d.json"):
        assert rows(session, f"COPY (SELECT 42 a) TO '{name}'; FROM '{name}'") == [(42,)]
    assert rows(session, "SELECT getenv('WHO')", env={"WHO": "me"}) == [("me",)]
    assert rows(session, "SELECT getenv('WHO')") == [("",)]


def test_tables_cross_to_and_from_the_host(session):
    name, frame = 'a"; DROP TABLE t; --', pd.DataFrame({"x y": [1, 2], "s": ["a", None]})
    session.set_variable(name, frame, language="sql")
    pd.testing.assert_frame_equal(session.get_variable(name, language="sql"), frame)
    sql(session, "CREATE VIEW v AS SELECT 1 a, now() b, uuid() c, [1] d, 1.5 e, 'x'::BLOB f, TIME '01:00' g")
    assert session.get_variable("V", language="sql")["a"].tolist() == [1]
    assert [(each.name, each.type) for each in session.variables(language="sql")] == [(name, "table"), ("v", "view")]
    assert session.get_variable("absent", None, language="sql") is None
    with pytest.raises(VariableError):
        session.set_variable("n", 1, language="sql")


def test_sql_sees_pythons_frames_as_they_are_now(session):
    run_ok(session, "import pandas as pd; df = pd.DataFrame({'a': [1]}); other = df + 9")
    assert rows(session, "CREATE VIEW v AS FROM Df; FROM DF, other") == [(1, 10)]
    run_ok(session, "df['a'] = 2")
    assert rows(session, "FROM v") == [(2,)]
    assert session.get_variable("v", language="sql")["a"].tolist() == [2]
    session.run("df['a'] = 3; 1 / 0", atomic=True)
    assert rows(session, "FROM df") == [(2,)]
    assert "CREATE TABLE df" in sql(session, "INSERT INTO df VALUES (1)").errors
    assert rows(session, "DROP TABLE IF EXISTS df; CREATE TABLE df AS SELECT a * 10 a FROM df; FROM df") == [(20,)]
    run_ok(session, "del other")
    assert rows(session, "FROM df") == [(20,)]
    assert "does not exist" in sql(session, "FROM other").errors


def test_awkward_frames_can_be_queried(session):
    code = """import pandas as pd
df = pd.DataFrame({'k': ['a', 'b'], 'mixed': [1, 'x'], 0: [1j, None]})
df['K'] = pd.period_range('2020', periods=2, freq='Y')
df['bin'] = pd.cut([1, 2], [0, 5])
sums = pd.DataFrame({'k': ['a', 'a'], 'n': [1, 2]}).groupby('k').agg({'n': ['sum']})
df = df.iloc[[1, 0]]"""
    run_ok(session, code)
    assert rows(session, "FROM df") == [("b", "x", None, "2021", "(0, 5]"), ("a", "1", "1j", "2020", "(0, 5]")]
    assert rows(session, "SELECT k, n_sum FROM sums") == [("a", 3)]
    run_ok(session, "counts = df.groupby('k').agg(k=('k', 'size')); kept = df[['k']].set_index('k', drop=False)")
    assert rows(session, "SELECT k_index, counts.k, kept.* FROM counts, kept ORDER BY ALL LIMIT 1") == [("a", 1, "a")]


def test_a_seeded_table_follows_python_until_sql_changes_it(executor, session):
    seeds = {name: pd.DataFrame({"a": [1]}) for name in ("follows", "changed", "replaced", "deleted")}
    context = CodeExecutorContext(session_id=session.session_id, variables=seeds)
    assert executor.execute("UPDATE changed SET a = 5", "sql", context=context)["status"] == "ok"
    run_ok(session, "follows['a'] = replaced['a'] = 2; del deleted")
    session.set_variable("replaced", pd.DataFrame({"a": [7]}), language="sql")
    assert rows(session, "FROM follows, changed, replaced") == [(2, 5, 7)]
    assert "does not exist" in sql(session, "FROM deleted").errors
    run_ok(session, "changed['a'] = 3")
    assert rows(session, "FROM changed, changed_old") == [(3, 5)]


@pytest.mark.parametrize("kind", ["TABLE", "TEMP TABLE", "VIEW"])
def test_a_name_means_the_newer_of_a_table_and_a_frame(session, kind):
    sql(session, f"CREATE {kind} Sales AS SELECT 1 a; CREATE VIEW total AS SELECT sum(a) FROM sales")
    run_ok(session, "import pandas as pd; sales = pd.DataFrame({'a': [2]})")
    assert sql(session, "SELECT 'sales.csv', sales FROM (SELECT 1 sales)").notices == []
    assert "`sales_old`" in sql(session, "FROM total").notices[0]
    assert rows(session, "FROM sales, sales_old, total") == [(2, 1, 2)]
    assert sql(session, "CREATE TABLE sales AS SELECT a + 1 a FROM sales").notices == []
    run_ok(session, "unrelated = 1")
    assert "`sales`" in told(sql(session, "FROM sales"), "cell")
    assert rows(session, "FROM sales") == [(3,)]
    run_ok(session, "sales.loc[0, 'a'] = 4")
    assert rows(session, "FROM (SELECT 0 WHERE true), sales, sales_old_2") == [(0, 4, 3)]


def test_the_host_reads_and_sets_tables_in_step_with_python(session):
    session.set_variable("t", pd.DataFrame({"a": [1]}), language="sql")
    run_ok(session, "import pandas as pd; t = pd.DataFrame({'a': [2]})")
    assert rows(session, "CREATE VIEW v AS FROM t; FROM v") == [(2,)]
    run_ok(session, "t['a'] = 3")
    assert session.get_variable("v", language="sql")["a"].tolist() == [3]


def test_a_table_that_cannot_give_way_is_an_error(session):
    sql(session, "ATTACH 'mine.db'; USE mine; CREATE TABLE t AS SELECT 1 a")
    run_ok(session, "import pandas as pd; t = pd.DataFrame({'a': [2]})")
    assert "a newer DataFrame" in sql(session, "FROM t").errors
    assert rows(session, "FROM mine.main.t") == [(1,)]
    assert rows(session, "DROP TABLE t; FROM t") == [(2,)]


def test_a_column_of_mixed_types_is_named(session):
    run_ok(
        session, "import pandas as pd; odd = pd.DataFrame({'n': [9, '10'], 's': pd.Series(['a', None], dtype=object)})"
    )
    (notice,) = sql(session, "SELECT max(n) FROM odd").notices
    assert notice.endswith("so SQL has them as text: n.")
    run_ok(session, "twins = pd.DataFrame({'n': [9, '10'], 'N': [1, 2]})")
    (notice,) = sql(session, "SELECT max(n) FROM twins").notices
    assert notice.endswith("so SQL has them as text: n.")


def test_which_is_newer_outlasts_hibernation(make_executor, tmp_path):
    with make_executor(state_dir=tmp_path) as executor:
        session = executor.session("s")
        run_ok(session, "import pandas as pd; older = pd.DataFrame({'a': [1]})")
        sql(session, "CREATE TABLE older AS SELECT 2 a; CREATE TABLE newer AS SELECT 3 a")
        run_ok(session, "newer = pd.DataFrame({'a': [4]})")
        session.hibernate()
        assert rows(session, "FROM older, newer") == [(2, 4)]


def test_every_type_can_be_read_and_none_is_changed(session):
    sql(session, "SET preserve_insertion_order = false; CREATE VIEW every AS FROM test_all_types()")
    assert len(session.get_variable("every", language="sql")) == 3
    expected = {
        "sum(9007199254740993)": 9007199254740993,
        "[12345678901234567.89]": [Decimal("12345678901234567.89")],
        "{'n': 9007199254740993::HUGEINT}": {"n": 9007199254740993},
        "INTERVAL 1 YEAR": "1 year",
        "INTERVAL 36 HOURS": pd.Timedelta(hours=36),
        "'infinity'::DATE": "infinity",
        "DATE '2026-01-02'": pd.Timestamp("2026-01-02"),
        "'101'::BIT": "101",
    }
    sql(session, f"CREATE TABLE t AS SELECT {', '.join(expected)}")
    frame = session.get_variable("t", language="sql")
    assert [column.tolist()[0] for _, column in frame.items()] == list(expected.values())
    assert frame.dtypes.iloc[0] == "int64"
    assert rows(session, "FROM t")[0][:3] == (9007199254740993, ["12345678901234567.89"], {"n": 9007199254740993})
    assert [each.name for each in session.variables(language="sql")] == ["every", "t"]


def test_the_database_survives_hibernation(make_executor, tmp_path):
    code = """CREATE TYPE mood AS ENUM ('ok'); CREATE SEQUENCE s; CREATE MACRO twice(x) AS 2 * x;
    CREATE TABLE t(id INT PRIMARY KEY DEFAULT nextval('s'), m mood); INSERT INTO t(m) VALUES ('ok');
    CREATE TABLE child(id INT REFERENCES t(id)); INSERT INTO child VALUES (1);
    CREATE VIEW v AS FROM df; CREATE TEMP VIEW w AS FROM df; CREATE TEMP TABLE scratch(a INT);
    BEGIN; INSERT INTO child VALUES (1)"""
    with make_executor(state_dir=tmp_path) as executor:
        run_ok(executor.session("s"), "import pandas as pd; df = pd.DataFrame({'a': [21]})")
        run_ok(executor.session("s"), code, language="sql")
    with make_executor(state_dir=tmp_path) as executor:
        session = executor.session("s")
        assert "`scratch`" in run_ok(session, "INSERT INTO t(m) VALUES ('ok')", language="sql").notices[0]
        assert rows(session, "SELECT twice(a), t.id, m FROM v, t, child ORDER BY 2") == [(42, 1, "ok"), (42, 2, "ok")]
        assert rows(session, "FROM w") == [(21,)]


def test_the_sandbox_downloads_nothing_and_spills_to_disk():
    with BuiltInCodeExecutor(timeout=60) as executor:
        session = executor.session("s")
        assert rows(session, "INSTALL json; SELECT current_setting('autoinstall_known_extensions')") == [(False,)]
        for code in ("INSTALL spatial", "LOAD spatial", "FROM read_xlsx('a.xlsx')"):
            assert "the network is off" in sql(session, code).errors
        code = "CREATE TABLE big AS SELECT hash(range) h FROM range(40000000); SELECT count(*) FROM big"
        assert rows(session, code) == [(40_000_000,)]


def test_sql_forgets_the_frames_of_a_lost_kernel():
    with BuiltInCodeExecutor(undo_depth=0) as executor:
        session = executor.session("s")
        run_ok(session, "import pandas as pd; frame = pd.DataFrame({'n': [41]})")
        assert "41" in printed(session, "FROM frame", language="sql")
        session._handle.submit(lambda core: core.runtime.worker("python").replace(None)).result()
        session._handle.submit(lambda core: core.runtime.lose("python", "It died.")).result()
        assert session.variables() == []
        assert session.run("FROM frame", "sql").status == "error"
