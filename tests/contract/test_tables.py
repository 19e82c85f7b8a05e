import math
import random

import pandas as pd
import pytest

from kernelexec import LimitError, OptionError, VariableError, VariableNotFoundError
from support import cases, run_ok

SALES = """import pandas as pd
sales = pd.DataFrame(
    {"city": ["Oslo", "Lima", None, "Pune", "Bern"], "total": [3, 9, 3, None, 3]},
    pd.Index(list("vwxyz"), name="shop"),
)"""


def shops(page):
    return "".join(row[0] for row in page.rows)


def test_a_live_table_is_paged_and_sorted_without_a_cell(session):
    run_ok(session, SALES)
    page = session.table("sales", offset=1, limit=2)
    assert (page.columns, page.offset, page.total_rows) == (["shop", "city", "total"], 1, 5)
    assert page.rows == [["w", "Lima", 9], ["x", None, 3]]
    assert shops(session.table("sales", sort="total")) == "vxzwy"
    assert shops(session.table("sales", sort="total", descending=True)) == "wvxzy"
    assert shops(session.table("sales", sort="shop", descending=True, offset=3)) == "wv"
    assert session.table("sales", offset=9).rows == session.table("sales", limit=0).rows == []
    after = session.run("''.join(sales.index)")
    assert (after.output, after.execution_count) == ("'vwxyz'\n", 2)


@pytest.mark.whole_on("namespaces")
@pytest.mark.parametrize(
    ("code", "columns", "rows"),
    cases(
        series=("pd.Series([2, 1], name='n')", ["n"], [[1], [2]]),
        filtered=("pd.DataFrame({'n': [5, 0, 2, 1]})[1:][lambda t: t.n > 0]", ["index", "n"], [[3, 1], [2, 2]]),
        same_names=("pd.DataFrame([[1, 4], [2, 3]], columns=['n', 'n'])", ["n", "n_1"], [[2, 3], [1, 4]]),
        levels=(
            "pd.DataFrame({'a': 'x', 'b': [1, 2], 'n': [4, 3]}).set_index(['a', 'b'])",
            ["a", "b", "n"],
            [["x", 2, 3], ["x", 1, 4]],
        ),
        mixed=("pd.DataFrame({'n': ['a', None, 2, [1]]})", ["n"], [[2], [[1]], ["a"], [None]]),
        exact=("pd.DataFrame({'n': pd.array([2**63 - 1, None, 1], 'Int64')})", ["n"], [[1], [2**63 - 1], [None]]),
        infinite=("pd.DataFrame({'n': [float('inf'), 0.1 + 0.2]})", ["n"], [[0.1 + 0.2], ["inf"]]),
        ordered=("pd.DataFrame({'n': pd.Categorical(['hi', 'lo'], ['lo', 'hi'], True)})", ["n"], [["lo"], ["hi"]]),
        zoned=(
            "pd.DataFrame({'n': pd.to_datetime([None, '2026-01-02']).tz_localize('Asia/Tokyo')})",
            ["n"],
            [["2026-01-02T00:00:00+09:00"], [None]],
        ),
        empty=("pd.DataFrame({'n': []})", ["n"], []),
        polars=(
            "__import__('polars').DataFrame({'key': list('abcd'), 'row': [float('nan'), 2, None, 2]}, strict=False)",
            ["key", "row"],
            [["b", 2], ["d", 2], ["a", None], ["c", None]],
        ),
    ),
)
def test_values_keep_their_meaning_when_sorted_by_the_last_column(session, code, columns, rows):
    run_ok(session, f"import pandas as pd\ntable = {code}")
    page = session.table("table", sort=columns[-1])
    assert (page.columns, page.rows, page.total_rows) == (columns, rows, len(rows))
    assert session.table("table", sort=columns[-1], offset=len(rows)).rows == []


@pytest.mark.executors("namespaces")
@pytest.mark.parametrize("descending", [False, True])
def test_the_pages_of_a_sorted_table_follow_on(session, descending):
    choices = {"n": [-(2**63), -1, 0, 2**63 - 1], "x": [-math.inf, 0.5, math.inf, math.nan]}
    frame = pd.DataFrame({name: random.Random(name).choices(each, k=40) for name, each in choices.items()})
    session.set_variable("frame", frame.rename_axis("row"))
    for sort in choices:
        pages = (session.table("frame", offset=n, limit=7, sort=sort, descending=descending) for n in range(0, 40, 7))
        expected = frame.sort_values(sort, ascending=not descending, kind="stable").index
        assert [row[0] for page in pages for row in page.rows] == list(expected)


def test_what_cannot_be_paged_is_refused_with_the_cause(session):
    run_ok(session, f"{SALES}\nn = 1; long = pd.Series(range(250_001)); heavy = pd.Series(['x' * 2**20] * 17)")
    with pytest.raises(VariableNotFoundError):
        session.table("absent")
    with pytest.raises(VariableError, match="int, not a DataFrame"):
        session.table("n")
    with pytest.raises(VariableError, match=r"no column 'Total'.*'total'"):
        session.table("sales", sort="Total")
    with pytest.raises(OptionError, match="offset"):
        session.table("sales", offset=-1)
    with pytest.raises(OptionError, match="needs sort"):
        session.table("sales", descending=True)
    with pytest.raises(LimitError, match="250,000 values"):
        session.table("long", limit=10**6)
    with pytest.raises(LimitError, match="16 MB"):
        session.table("heavy")
    assert session.table("long", offset=250_000, limit=10**6).rows == [[250_000]]


def test_a_call_can_ask_for_its_displayed_tables(session):
    result = session.run(f"{SALES}\ndisplay('text', sales.city)\nsales", table_rows=2)
    text, series, frame = (each.table for each in result.displays)
    assert text is None and series.rows == [["v", "Oslo"], ["w", "Lima"]]
    assert frame == session.table("sales", limit=2)
    assert session.run("sales").displays[0].table is None
    circular = session.run("loop = []; loop.append(loop); pd.Series([loop])", table_rows=1)
    assert circular.status == "ok" and "without its data" in circular.notices[0]
    forged = "display({'application/vnd.kernelexec.table+json': dict(columns=[], rows=[[1]], total_rows=1)}, raw=True)"
    assert session.run(forged).displays[0].table is None


def test_sql_tables_and_results(session):
    result = session.run("CREATE TABLE t AS FROM range(300) r(n); FROM t; FROM t LIMIT 2", "sql", table_rows=150)
    first, second = (each.table for each in result.displays)
    assert (first.rows, first.total_rows) == ([[n] for n in range(150)], None)
    assert (second.columns, second.rows, second.total_rows) == (["n"], [[0], [1]], 2)
    assert result.output == session.run("FROM t; FROM t LIMIT 2", "sql").output
    shown = session.run("CREATE TABLE d AS SELECT 1.10 AS n; FROM d", "sql", table_rows=1).displays[0].table
    assert shown == session.table("d") and shown.rows == [["1.10"]]
    page = session.table("t", sort="n", descending=True, limit=1)
    assert (page.rows, page.total_rows) == ([[299]], 300)


@pytest.mark.linux("the stand-in for macOS's sandbox cannot start a kernelspec")
@pytest.mark.executors("namespaces")
def test_a_stock_kernel_has_them_too(make_executor):
    with make_executor(kernel="python3") as executor:
        session = executor.session("stock")
        assert session.run(f"{SALES}\nsales", table_rows=1).displays[0].table == session.table("sales", limit=1)
