"""What a model reads of an analysis: all that it needs, and little else."""

import unicodedata
import uuid

import pytest
from markdown_it import MarkdownIt

from kernelexec import BuiltInCodeExecutor, CodeExecutorContext, CodeTool, ExecutionResult, Mount
from support import cases, run_ok, told

pytestmark = pytest.mark.slow

SALES = """
import numpy as np, pandas as pd
sales = pd.DataFrame({"Order Total": [1.5, -20.25], "City": ["New York", "Lima"]})
"""


@pytest.fixture(scope="module")
def sandbox():
    with BuiltInCodeExecutor(timeout=60) as executor:
        yield executor


@pytest.fixture
def blank(sandbox):
    with sandbox.session(uuid.uuid4().hex) as session:
        yield session


@pytest.fixture
def chat(blank):
    run_ok(blank, SALES)
    return blank


def read(session, code, language="python", **options):
    """Goes through the dict, as the text of `execute` does."""
    return ExecutionResult.from_dict(session.run(code, language, **options).to_dict()).to_text()


@pytest.mark.parametrize("code", ["sales", "print(sales)", "display(sales)", "print(sales.to_string())"])
def test_a_table_has_no_padding_for_the_model_and_keeps_it_for_people(chat, code):
    result = chat.run(code)
    assert result.to_text() == "\tOrder Total\tCity\n0\t1.50\tNew York\n1\t-20.25\tLima"
    assert result.output == "   Order Total      City\n0         1.50  New York\n1       -20.25      Lima\n"


@pytest.mark.parametrize(
    ("code", "language", "line"),
    cases(
        series=("sales.set_index('City')['Order Total']", "python", "Lima\t-20.25"),
        info=("sales.info()", "python", "0\tOrder Total\t2 non-null\tfloat64"),
        markdown=("print(sales.to_markdown())", "python", "1\t-20.25\tLima"),
        styled=("sales.style.format({'Order Total': '${:,.0f}'})", "python", "1\t$-20\tLima"),
        polars=("import polars; polars.from_pandas(sales)", "python", "-20.25\tLima"),
        sql=("FROM sales", "sql", "-20.25\tLima"),
        repeated_label=("sales.set_index([['a', 'a'], 'City'])", "python", "a\tLima\t-20.25"),
        styled_levels=("sales.set_index([['a', 'a'], 'City']).style", "python", "\tLima\t-20.250000"),
        info_spaces=("sales.add_prefix('a  ').info()", "python", "0\ta  Order Total\t2 non-null\tfloat64"),
    ),
)
def test_other_tables_have_no_padding(chat, code, language, line):
    assert line in read(chat, code, language).split("\n")


def test_text_that_only_looks_like_a_table_is_left_alone(chat):
    assert read(chat, "print('a    1\\nbb  22')") == "a    1\nbb  22"


def test_a_wide_table_gives_up_rows_before_columns(chat):
    text = read(chat, "pd.DataFrame(np.random.rand(1000, 300)).add_prefix('c')")
    assert text.split("\n")[0].split() == [f"c{number}" for number in range(300)]
    assert text.endswith("[1000 rows x 300 columns]") and len(text) < 12_000


def test_long_text_and_a_figure_for_each_column_are_shown_whole(chat):
    assert "word " * 40 + "end" in read(chat, "pd.DataFrame({'note': ['word ' * 40 + 'end']})")
    assert "c40\t" in read(chat, "pd.DataFrame(np.ones((1, 81))).add_prefix('c').dtypes")


def test_an_option_that_the_code_sets_stands(chat):
    assert "..." in read(chat, "pd.set_option('display.max_columns', 2); pd.DataFrame(np.ones((1, 9)))")


def test_a_tables_shape_and_columns_are_told_once(blank):
    city_type = run_ok(blank, "import pandas as pd; print(pd.Series(['a']).dtype)").output.strip()
    assert read(blank, SALES) == f"Variables:\nsales: 2 rows x 2 columns; float64: Order Total; {city_type}: City"
    assert read(blank, "top = sales.head(1)") == "Variables:\ntop: 1 rows x 2 columns"
    assert read(blank, "sales['n'] = 1") == "Variables:\nsales: 2 rows x 3 columns; int64: n"
    assert read(blank, "sales['n'] = 2") == "The code ran and gave no output."


@pytest.mark.parametrize(
    ("code", "text"),
    cases(
        computed=("total = sales['Order Total'].sum()", "Variables:\ntotal: -18.75"),
        typed_in=("rate = 0.2; names = ['a']", "The code ran and gave no output."),
        loop=("for row in sales.City: last = row.upper()", "The code ran and gave no output."),
        printed=("n = len(sales); print(n)", "2"),
        shown_table=("one = pd.DataFrame({'z': [1]}); one", "\tz\n0\t1"),
        an_object=("import argparse; parser = argparse.ArgumentParser()", "The code ran and gave no output."),
    ),
)
def test_only_variables_that_save_a_turn_are_told(chat, code, text):
    result = chat.run(code)
    assert result.to_text() == text
    assert result.variables


def test_an_attached_chart_is_only_named(sandbox):
    reply = CodeTool(sandbox).run({"code": "import matplotlib.pyplot as plt; plt.bar(['a'], [1]); plt.title('Cups')"})
    assert (reply.text, len(reply.images)) == ("Image 1: Cups", 1)
    assert "Text(" in reply.result.output


@pytest.mark.parametrize(
    ("code", "text"),
    cases(
        html=("from IPython.display import HTML; HTML('<style>p{}</style><p>A <b>&lt;b</b></p><li>c')", "A <b\n- c"),
        widget=("import ipywidgets as w; p = w.IntProgress(max=5); display(p); p.value = 4", "value=4"),
        bar=("from tqdm.notebook import trange\nfor _ in trange(7): pass", "7/7"),
        sympy=("import sympy; sympy.init_printing(); [40 + 2.5]", "[42.5]"),
        script=("from IPython.display import HTML; HTML('<div></div><script>draw()</script>')", "no browser"),
        browser=("import webbrowser; webbrowser.open('chart.html');", "no browser"),
    ),
)
def test_a_rich_display_leaves_text_or_a_notice(blank, code, text):
    result = run_ok(blank, code)
    assert text in result.to_text() and not result.images


@pytest.mark.parametrize(
    ("code", "names"),
    cases(
        key=("sales['order_total']", ["Order Total"]),
        several=("sales[['city', 'Order Totl']]", ["City", "Order Total"]),
        attribute=("sales.city", ["City"]),
        grouped=("sales.groupby('City')['total'].sum()", ["Order Total"]),
        query=("sales.query('cty == 1')", ["City"]),
        no_match=("sales['zzz']", ["Order Total", "City"]),
        file=("open('Q3 Sales.csv', 'w'); pd.read_csv('data/q3_sales.csv')", ["Q3 Sales.csv"]),
        sheet=("sales.to_excel('a.xlsx', sheet_name='Q3'); pd.read_excel('a.xlsx', 'q3')", ["Q3"]),
        row=("sales.loc[99]", []),
        program=("import subprocess; subprocess.run(['absent'])", []),
    ),
)
def test_a_wrong_name_gets_the_near_match(chat, code, names):
    result = chat.run(code)
    assert (result.status, told(result, "cell").split("'")[1::2]) == ("error", names)


def test_a_missing_module_says_what_to_use_and_how_to_get_it(blank):
    assert blank.run("import fitz").errors.endswith(
        "Use pypdf or pdfplumber instead. There is no network for pip; "
        "only the application can add it, with packages=['pymupdf'].\n"
    )


def test_a_limit_is_said_once_with_what_to_try(chat):
    text = read(chat, "np.ones(10**8)")
    assert (text.count("512 MB"), text.count("rolled back"), "Avoid copies" in text) == (1, 1, True)
    text = read(chat, "while True: pass", timeout=0.2)
    assert (text.lower().count("timeout"), "SQL" in text) == (1, True)


@pytest.mark.parametrize(
    ("code", "language", "is_flagged"),
    cases(
        first=(r"# add\nprint(1)", "python", True),
        later=(r"x = 1  # it's one\nprint(x)", "python", True),
        no_comment=(r"x = 1\nprint(x)", "python", True),
        bash=(r"# list\nls", "bash", True),
        sql=(r"SELECT 1 -- one\nWHERE false", "sql", True),
        in_a_string=(r"print('a #1\nb')", "python", False),
        quoted_in_a_comment=(r"x = 1  # ends in '\n' here", "python", False),
    ),
)
def test_escaped_line_breaks_are_named(blank, code, language, is_flagged):
    assert ("real ones" in read(blank, code, language)) is is_flagged


def test_a_rewritten_module_is_never_silently_stale(blank):
    blank.write_file("helper.py", "RATE = 1")
    run_ok(blank, "import helper")
    assert "helper.py has changed" in read(blank, "open('helper.py', 'w').write('RATE = 2');")
    assert "helper.py has changed" in read(blank, "helper.RATE")
    assert read(blank, "from helper import RATE; RATE, helper.RATE") == "(2, 2)"
    blank.write_file("helper.py", "RATE = (")
    assert blank.run("import helper").error.name == "SyntaxError"


def test_uploads_are_announced_once_unless_the_code_names_them(blank):
    blank.write_file("Q3 sales.csv", "a")
    result = blank.run("open('known.txt').read()", input_files={"known.txt": "k", "in/other.txt": "o"})
    assert told(result, "added_files").split("'")[1::2] == ["Q3 sales.csv", "in/other.txt"]
    assert blank.run("1").notices == []


def test_a_file_put_into_a_working_directory_is_announced(sandbox, tmp_path):
    context = CodeExecutorContext(working_directory=tmp_path)
    sandbox.execute("open('mine.txt', 'w').close()", "python", context)
    (tmp_path / "theirs.txt").touch()
    assert told(sandbox.execute("1", "python", context), "added_files").split("'")[1::2] == ["theirs.txt"]


def test_the_notebook_says_what_came_from_the_host(sandbox):
    context = CodeExecutorContext(variables={"rows": [1]})
    session = sandbox.session(context.session_id)
    session.set_variable("rate", 0.5)
    sandbox.execute("rows", "python", context, input_files={"in.csv": "a"})
    note, cell = session.to_notebook().cells
    assert note.source.endswith("`rate` (float), `rows` (list), the file `in.csv`.") and cell.source == "rows"


def test_a_name_is_only_text_in_the_notebook(blank):
    names = ["![a](b.png)", "`<img src=x>", "a` [b](c) ``", "$x$ & *y*", "a\n\n# b", "www.example.test"]
    blank.set_variable("__rate__", 1)
    blank.run("1", input_files=dict.fromkeys(names, ""))
    (paragraph,) = [token for token in MarkdownIt().parse(blank.to_notebook().cells[0].source) if token.children]
    assert {token.type for token in paragraph.children} == {"text", "code_inline"}
    spans = [token.content for token in paragraph.children if token.type == "code_inline"]
    assert len(spans) == 7 and all(name in spans or repr(name) in spans for name in ["__rate__", *names])


@pytest.mark.parametrize("name", ["Zürich.csv", "서울.csv", "café/a.csv"])
@pytest.mark.parametrize(("stored", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_name_that_only_looks_the_same_is_spelt_out(chat, name, stored, typed):
    stored, typed = unicodedata.normalize(stored, name), unicodedata.normalize(typed, name)
    chat.write_file(stored, "7")
    assert (ascii(stored) in read(chat, "1")) == (not unicodedata.is_normalized("NFC", stored))
    for code in (f"open({typed!a})", f"pd.DataFrame({{{stored!a}: [1]}})[{typed!a}]"):
        (notice,) = chat.run(code).notices
        assert ascii(stored) in notice and "Unicode" in notice


def test_carriage_returns_hide_no_line_without_a_word(blank):
    assert read(blank, r"printf 'city,n\rOslo,3\rLima,9\r'", "bash") == "city,n\nOslo,3\nLima,9"
    assert read(blank, r"print('\r10%\r20%')").startswith("20%\nNote: Text that a carriage return")
    result = blank.run("from tqdm import trange\nfor _ in trange(500, mininterval=0): pass")
    assert (result.stderr.count("/500"), result.notices) == (1, [])


def test_a_short_table_is_not_found_inside_other_text(chat):
    assert read(chat, "print(pd.Series([1]).to_string()); print('10    15')") == "0\t1\n10    15"


def test_the_description_says_what_this_executor_has(sandbox, tmp_path):
    text = sandbox.tool_definition().description
    assert all(each in text for each in ("statsmodels", "(/mnt/data)", "no network")) and "tensorflow" not in text
    mounts = [Mount(path=tmp_path, writable=True)]
    with BuiltInCodeExecutor(["numpy.linalg"], isolation="landlock", mounts=mounts) as executor:
        text = CodeTool(executor).description
    assert "libraries include numpy." in text and f"{tmp_path} (writable)" in text and "/mnt/data" not in text


def test_background_lines_are_not_hidden_without_a_word_either(blank):
    start = (
        "import threading; go = threading.Event()\nlate = threading.Thread(target=lambda: go.wait() and print({!r}))"
    )
    for text, shown, notices in (("10%\r20%", "20%\n", 1), ("plain", "plain\n", 0)):
        blank.run(start.format(text) + "; late.start()")
        result = blank.run("go.set(); late.join()")
        assert (result.background_output, len(result.notices)) == (shown, notices)
