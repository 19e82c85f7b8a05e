"""What a model is told of a SQL cell: its findings, its new tables, and its rows and errors in few words."""

import uuid

import pytest

from kernelexec import BuiltInCodeExecutor
from support import run_ok

pytestmark = pytest.mark.slow

TABLES = """
CREATE TABLE orders AS FROM (VALUES (1, '1'), (2, '€2,000'), (2, 'NaN '), (3, '€3,000'), (4, NULL)) t(shop, amount);
CREATE TABLE shops AS FROM (VALUES (1, 'a'), (1, 'b'), (2, 'c'), (3, 'd'), (4, 'e')) t(shop, owner);
CREATE TABLE few AS FROM (VALUES (2, 'c'), (3, 'd')) t(id, owner);
CREATE TABLE visits AS SELECT range % 2 + 2 id FROM range(6);
COPY orders TO 'orders.csv';
"""


@pytest.fixture(scope="module")
def chat():
    with BuiltInCodeExecutor(timeout=60, undo_depth=0) as executor, executor.session(uuid.uuid4().hex) as session:
        sql(session, TABLES)
        yield session


def sql(session, code):
    return run_ok(session, code, language="sql")


@pytest.mark.parametrize(
    ("code", "kind", "count", "text"),
    [
        (
            "SELECT sum(TRY_CAST(amount AS INT)) FROM orders",
            "values_lost",
            2,
            "amount: 2 of 3 values became NULL, such as '€2,000'.",
        ),
        (
            "CREATE TABLE clean AS SELECT * REPLACE (TRY(amount::INT) AS amount) FROM 'orders.csv' WHERE shop != 2",
            "values_lost",
            1,
            "amount: 1 of 2 values became NULL, such as '€3,000'.",
        ),
        (
            "WITH o AS (FROM read_csv('orders.csv') WHERE shop < 3) SELECT try_strptime(amount, '%d') FROM o",
            "values_lost",
            1,
            "amount: 1 of 2 values became NULL, such as '€2,000'.",
        ),
        (
            "FROM orders LEFT JOIN shops USING (shop)",
            "rows_multiplied",
            1,
            "Join on shop: 5 rows became 6; 1 key repeats on the right, such as 1.",
        ),
        (
            "CREATE TABLE owned AS (FROM orders o JOIN few f ON f.id = o.shop WHERE o.shop > 1)",
            "rows_unmatched",
            1,
            "Join on shop: 1 of 4 rows were dropped for want of a match, such as 4.",
        ),
        (
            "SELECT count(*) FROM (FROM orders LEFT JOIN few ON shop = id)",
            "rows_unmatched",
            2,
            "Join on shop: 2 of 5 rows found no match, such as 1.",
        ),
    ],
)
def test_damage_is_named_once(chat, code, kind, count, text):
    result = sql(chat, code)
    assert [(each.kind, each.count, each.text) for each in result.findings] == [(kind, count, text)]
    assert text in result.to_text()
    assert sql(chat, code.replace("CREATE", "CREATE OR REPLACE")).findings == []


@pytest.mark.parametrize(
    "code",
    [
        "SELECT TRY_CAST(regexp_replace(amount, '[€,]', '', 'g') AS INT) FROM careful",
        "SELECT TRY_CAST(nullif(nullif(amount, '€2,000'), '€3,000') AS INT) FROM careful",
        "SELECT amount, TRY_CAST(amount AS INT) FROM careful WHERE TRY_CAST(amount AS INT) IS NULL",
        "SELECT count(TRY_CAST(amount AS INT)), sum(coalesce(TRY_CAST(amount AS INT), 0)) FROM careful",
        "FROM careful JOIN (SELECT DISTINCT shop FROM shops) USING (shop)",
        "FROM careful JOIN shops USING (shop) WHERE owner != 'b'",
        "FROM careful JOIN (FROM few WHERE owner = 'c') ON shop = id",
        "FROM careful LEFT JOIN few ON shop = id WHERE id IS NULL",
        "SELECT coalesce(owner, 'nobody') FROM careful LEFT JOIN few ON shop = id",
        "FROM careful SEMI JOIN few ON shop = id",
        "FROM careful a JOIN careful b USING (shop)",
        "FROM few JOIN visits USING (id)",
    ],
)
def test_careful_code_hears_nothing(chat, code):
    # Its counts are like no other table's, so that a finding would be news.
    sql(chat, "CREATE TABLE IF NOT EXISTS careful AS FROM orders, range(7)")
    assert sql(chat, code).findings == []


def test_try_cast_does_not_raise_for_a_csv_file(chat):
    query = "SELECT TRY_CAST(amount AS DOUBLE) a FROM 'orders.csv'"
    assert "a\n1.0\nNULL\n" in sql(chat, query).to_text()
    assert "(1.0,), (None,)" in run_ok(chat, f"import duckdb; duckdb.sql({query!r}).fetchall()").output


def test_looking_has_no_effects(chat):
    sql(chat, "CREATE SEQUENCE s; CREATE MACRO draw() AS nextval('s'); CREATE VIEW drawn AS SELECT draw() shop")
    sql(chat, "SELECT TRY_CAST(id || nextval('s') AS INT) FROM few; SELECT TRY_CAST(id || draw() AS INT) FROM few")
    sql(chat, "FROM drawn JOIN few ON shop = id")
    assert sql(chat, "SELECT nextval('s') n").to_text() == "n\n6\n(1 row)"
    lazy = "SELECT TRY_CAST(range::TEXT AS INT) FROM long WHERE (CASE WHEN range < 500000 THEN '1' ELSE 'x' END)::BOOL"
    sql(
        chat, f"CREATE TABLE long AS FROM range(600000); SET threads = 1; {lazy} LIMIT 1; BEGIN; {lazy} LIMIT 1; COMMIT"
    )


def test_a_new_table_gives_its_shape_and_types(chat):
    text = sql(chat, """CREATE TABLE made AS SELECT range n, 'x' "code " FROM range(1200)""").to_text()
    assert text == "Variables:\nmade: 1,200 rows x 2 columns; BIGINT: n; VARCHAR: 'code '"
    assert sql(chat, "ALTER TABLE made ALTER n TYPE DOUBLE").to_text().endswith("2 columns; DOUBLE: n")
    assert sql(chat, "CREATE VIEW seen AS SELECT n FROM made").to_text().endswith("seen: view of 1 column: n DOUBLE")


def test_the_model_reads_as_many_rows_as_of_a_dataframe_unless_it_asks(chat):
    footers = {
        "range(60)": "(60 rows)",
        "range(61)": "(first 10 of 61 rows)",
        "range(999)": "(first 10 of over 100 rows)",
        "range(999) LIMIT 80": "(80 rows)",
    }
    assert {source: sql(chat, f"FROM {source}").to_text().split("\n")[-1] for source in footers} == footers


def test_an_error_comes_once(chat):
    assert chat.run("SELECT nothing FROM few", "sql").to_text().count("not found") == 1


def test_spaces_around_a_label_are_seen(chat):
    run_ok(chat, "import pandas as pd; df = pd.DataFrame({'k ': ['North', 'North '], 'n': [1, 2]})")
    for code, language in [("FROM df", "sql"), ("df", "python"), ("df.groupby('k ').n.sum()", "python")]:
        text = run_ok(chat, code, language=language).to_text()
        assert "'k '" in text and "'North '" in text and "'North'" not in text
    assert "'k '" in run_ok(chat, "df.dtypes").to_text()
    assert "'k '" in run_ok(chat, "df.info()").to_text()
    assert "'a '" in run_ok(chat, "pd.Series([1], ['a '])").to_text()


def test_duckdb_in_python_shows_no_progress_bar(chat):
    code = """import duckdb
for connection in (duckdb, duckdb.connect()):
    print(*connection.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0])"""
    assert run_ok(chat, code).output.split() == ["False"] * 2
