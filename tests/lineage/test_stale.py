"""The model hears once when it uses a value whose input has changed, and hears nothing in ordinary work."""

import pytest

from support import cases, run_ok

pytestmark = pytest.mark.executors("namespaces")

START = [
    "import pandas as pd; df = pd.read_csv('sales.csv')",
    "LATE = 3",
    "df['late'] = df.n > LATE",
    "total = df.n.sum()\nlate = df.late.sum()",
]


@pytest.fixture
def analysis(session):
    session.write_file("sales.csv", "city,n\nOslo,3\nLima,9\n")
    for code in START:
        run_ok(session, code)
    return session


def stale_texts(session, code):
    return [each.text for each in run_ok(session, code).findings if each.kind == "stale"]


@pytest.mark.parametrize(
    ("cells", "stale"),
    cases(
        new_column=(["df['m'] = 1", "df = df.assign(k=2)", "for c in 'xy': df[c] = 0"], set()),
        other_column=(["df['city'] = df.city.str.upper()"], set()),
        sorted=(["df = df.sort_values('n').reset_index(drop=True)"], set()),
        same_again=([START[1], "import pandas as pd", START[2]], set()),
        deleted=(["del df, LATE"], set()),
        fed_back=(["mean = df.n.mean()", "df['n'] = df.n.fillna(mean)", *START[2:]], set()),
        scratch=(["part = df[:1]; a = part.n.sum()", "part = df[1:]; b = part.n.sum()"], set()),
        constant=(["LATE = 5"], {"df", "late"}),
        half_repaired=(["LATE = 5", START[2]], {"late"}),
        repaired=(["LATE = 5", *START[2:]], set()),
        column=(["df.loc[0, 'n'] = 0"], {"total"}),
        filtered=(["df = df[df.n > 3]"], {"total", "late"}),
        function=(["def f(n): return n", "out = f(1)", "def f(n): return -n"], {"out"}),
        database=(
            ["import sqlite3; c = sqlite3.connect(':memory:')", "pd.Series([LATE]).to_sql('t', c)", "LATE = 5"],
            {"c", "df", "late"},
        ),
        query=(
            ["import sqlite3; c = sqlite3.connect(':memory:'); q = 'select 1'", "pd.read_sql(q, c)", "q = 'select 2'"],
            set(),
        ),
        report=(
            ["import docx; d = docx.Document()", "d.add_paragraph(str(total))", "d.save('r.docx')", "total = 0"],
            {"d", "r.docx"},
        ),
        command=(
            ["open('t', 'w').write(str(total))", "!cp t u.txt; cp u.txt v.txt", "total = 0"],
            {"t", "u.txt", "v.txt"},
        ),
        file=(["open('t', 'w').write(str(total))", "total = 0"], {"t"}),
    ),
)
def test_what_makes_a_value_stale(analysis, cells, stale):
    for code in cells:
        run_ok(analysis, code)
    assert {each.name for each in analysis.stale()} == stale


def test_it_is_said_once_with_the_cells_to_run(analysis):
    analysis.write_file("sales.csv", "city,n\nOslo,4\nLima,9\n")
    assert stale_texts(analysis, "share = late / 2; print('sales.csv', share)") == [
        "`late` is stale: 'sales.csv' was replaced since. Run the code of cells 1, 3 and 4 again."
    ]
    analysis.hibernate()
    assert stale_texts(analysis, "late, share") == []


def test_the_same_upload_again_changes_nothing(analysis):
    assert analysis.run("total", input_files={"sales.csv": analysis.read_file("sales.csv")}).findings == []
    assert analysis.stale() == analysis.rerun() == []


def test_a_comparison_hears_nothing(analysis):
    analysis.write_file("sales.csv", "city,n\nOslo,4\n")
    assert stale_texts(analysis, "print(total, pd.read_csv('sales.csv').n.sum())") == []
    assert stale_texts(analysis, "new = pd.read_csv('sales.csv')") == stale_texts(analysis, "new.n.sum() - total") == []
    assert stale_texts(analysis, "total")


def test_native_readers_commands_and_sql_are_followed(analysis):
    run_ok(analysis, "import pyarrow.csv; rows = len(pyarrow.csv.read_csv('sales.csv'))")
    run_ok(analysis, "CREATE TABLE t AS FROM 'sales.csv'", language="sql")
    run_ok(analysis, "from_sql = len(t)")
    analysis.command("echo Pune,1 >> sales.csv")
    assert {"rows", "t", "from_sql"} < {each.name for each in analysis.stale()}
    analysis.rerun()
    assert analysis.peek("rows, from_sql, len(df)").output == "(3, 3, 3)\n"
    analysis.undo()
    assert analysis.get_variable("from_sql") == len(analysis.get_variable("t", language="sql")) == 2
