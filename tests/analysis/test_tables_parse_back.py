"""The text that a model reads of a table parses back to that table."""

import re
import time
import timeit
import uuid

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelexec import BuiltInCodeExecutor
from kernelexec_kernel.libraries.pandas.cells import of_frame
from support import run_ok

pytestmark = pytest.mark.slow

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
TEXTS = [
    "",
    "a",
    "b",
    "a b",
    "a  b",
    " a",
    "a ",
    " ",
    "'a '",
    "'a'",
    "a\tb",
    "a\nb",
    "a\rb",
    "東京",
    "é",
    "-",
    "|",
    "a ┆ b",
    "1",
]
texts = st.sampled_from(TEXTS)
UNESCAPED = {"\\t": "\t", "\\n": "\n", "\\r": "\r"}


@pytest.fixture(scope="module")
def chat():
    with BuiltInCodeExecutor(timeout=60, undo_depth=0) as executor, executor.session(uuid.uuid4().hex) as session:
        run_ok(session, "import pandas as pd, polars as pl")
        yield session


@st.composite
def labels(draw, count, most_levels):
    depth = draw(st.integers(1, most_levels))
    # Few distinct labels, so that pandas leaves repeated ones blank.
    choices = st.sampled_from(draw(st.lists(texts, min_size=1, max_size=3)))
    levels = [draw(st.lists(choices, min_size=count, max_size=count)) for _ in range(depth)]
    names = draw(st.sampled_from([[None] * depth, [f"level {n}" for n in range(depth)]]))
    return pd.MultiIndex.from_arrays(levels, names=names) if depth > 1 else pd.Index(levels[0], name=names[0])


@st.composite
def frames(draw, most_levels=3):
    height, width = draw(st.integers(1, 7)), draw(st.integers(1, 5))
    kinds = st.sampled_from([texts, st.integers(-(2**63), 2**63 - 1)])
    frame = pd.DataFrame({n: draw(st.lists(draw(kinds), min_size=height, max_size=height)) for n in range(width)})
    if not most_levels:
        return frame.add_prefix("column ")
    return frame.set_axis(draw(labels(height, most_levels))).set_axis(draw(labels(width, most_levels)), axis=1)


def read(session, code, language="python"):
    """Returns the rows of the model's text, or None if that is the library's own."""
    result = run_ok(session, code, language=language)
    if not result.condensed.replacements:
        assert result.to_text().strip() == result.output.strip()
        return None
    lines = result.to_text().split("\n")
    return [list(map(parse, line.split("\t"))) for line in lines]


def parse(cell):
    assert cell == cell.strip()
    is_quoted = cell.strip("'") != cell.strip("'").strip()
    return re.sub(r"\\[tnr]", lambda code: UNESCAPED[code[0]], cell[1:-1] if is_quoted else cell)


def label_rows(index):
    return index.to_frame().to_numpy().tolist()


def cells(frame):
    return [list(map(str, row)) for row in frame.itertuples(index=False)]


def with_dots(items, most, dots):
    return items if not most or len(items) <= most else [*items[: most // 2], dots, *items[-(most // 2) :]]


@seeded
@given(frames(), st.sampled_from([None, 4]), st.sampled_from([None, 2]), st.sampled_from([None, 20]))
def test_a_pandas_frame(chat, frame, most_rows, most_columns, line_width):
    chat.set_variable("frame", frame)
    options = f"max_rows={most_rows}, max_cols={most_columns}, line_width={line_width}, col_space=12"
    rows = read(chat, f"print('Table:', frame.to_string({options}), 'End', sep='\\n')")[1:-1]
    depth = frame.index.nlevels
    expected = [
        [name or "", *[""] * (depth - 1), *with_dots(list(frame.columns.get_level_values(n)), most_columns, "...")]
        for n, name in enumerate(frame.columns.names)
    ]
    expected += [list(frame.index.names)] if frame.index.names[0] else []
    body = [
        [*label, *with_dots(row, most_columns, "...")]
        for label, row in zip(label_rows(frame.index), cells(frame), strict=True)
    ]
    assert rows == expected + with_dots(body, most_rows, ["..."] * len(body[0]))


@seeded
@given(frames(), st.sampled_from([None, 4]))
def test_a_pandas_series(chat, frame, most_rows):
    chat.set_variable("series", frame.iloc[:, 0])
    rows = read(chat, f"print('Table:', series.to_string(max_rows={most_rows}, dtype=True), sep='\\n')")
    body = [label + row for label, row in zip(label_rows(frame.index), cells(frame.iloc[:, :1]), strict=True)]
    heading = [list(frame.index.names)] if frame.index.names[0] else []
    assert rows is None or rows[1:-1] == heading + with_dots(body, most_rows, ["..."] * len(body[0]))


@seeded
@given(frames(most_levels=0))
def test_a_sql_polars_or_markdown_table(chat, frame):
    chat.set_variable("frame", frame)
    heading, body = list(frame.columns), cells(frame)
    rows = read(chat, "FROM frame", "sql")
    assert rows[:-1] == [heading, *body]
    everything, is_last_blank = "".join(map("".join, body)), body[-1] == [""]
    # Neither library shows the spaces at the end of a text.
    if rows := read(chat, "print(pl.from_pandas(frame))"):
        assert [rows[1], *rows[3:]] == [heading, *([cell.rstrip(" ") for cell in row] for row in body)]
    assert rows or is_last_blank or set(everything) & set("┆\n\r")
    if rows := read(chat, "print(frame.to_markdown(index=False, disable_numparse=True))"):
        assert rows == [heading, *([cell.strip() for cell in row] for row in body)]
    assert rows or is_last_blank or set(everything) & set("|\n\r")


def test_the_short_form_costs_much_less_than_the_table():
    def seconds(work):
        return min(timeit.repeat(work, timer=time.thread_time, number=5, repeat=10))

    formatter = pd.io.formats.format.DataFrameFormatter(pd.DataFrame([range(20)] * 50))
    columns = formatter.get_strcols()
    assert seconds(lambda: of_frame(formatter, columns)) < 0.6 * seconds(formatter.get_strcols)
