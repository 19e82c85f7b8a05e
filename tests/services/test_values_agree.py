"""A value that is read through any interface equals the kernel's. Each is made in the kernel, from source text."""

import asyncio
import datetime
import json
import shlex
import uuid
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kernelexec import BuiltInCodeExecutor, RemoteCodeExecutor
from support import run_ok

pytestmark = pytest.mark.slow

seeded = settings(derandomize=True, deadline=None, max_examples=20, database=None)
PRELUDE = "import datetime, numpy as np, pandas as pd; from decimal import Decimal"
NAMES = {"datetime": datetime, "np": np, "pd": pd, "Decimal": Decimal}

texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=5)
floats = st.floats(allow_nan=False, allow_infinity=False)
longs = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([2**53 + 1, 2**63 - 1])
decimals = st.decimals(-(10**18) + 1, 10**18 - 1, places=9)
nanoseconds = st.integers(-(2**62), 2**62)


def trees(leaves):
    return st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8)


class Interfaces(NamedTuple):
    executors: list
    api: object
    session_id: str

    def run(self, code, language="python"):
        for executor in self.executors:
            run_ok(executor.session(self.session_id), code, language=language)

    def read(self, language="python"):
        """Yields `x` from the local and the remote executor, each blocking and async."""

        async def read_async(executor):
            return await executor.async_session(self.session_id).get_variable("x", language=language)

        for executor in self.executors:
            yield executor.session(self.session_id).get_variable("x", language=language)
            yield asyncio.run(read_async(executor))

    def ask_for_json(self, language="python"):
        return self.api.get(f"/v1/sessions/{self.session_id}/variables/x", params={"language": language})

    def read_json(self, language="python"):
        return self.ask_for_json(language).raise_for_status().json()["value"]


@pytest.fixture(scope="module")
def interfaces(native_server):
    with (
        BuiltInCodeExecutor(undo_depth=0) as local,
        RemoteCodeExecutor(native_server.url, native_server.token) as remote,
        native_server.client() as api,
    ):
        opened = Interfaces([local, remote], api, uuid.uuid4().hex)
        opened.run(PRELUDE)
        yield opened
        remote.session(opened.session_id).close()


@seeded
@given(trees(st.none() | st.booleans() | st.integers(-(2**130), 2**130) | floats | texts))
def test_python(interfaces, value):
    interfaces.run(f"x = {value!a}")
    assert {repr(each) for each in (*interfaces.read(), interfaces.read_json())} == {repr(value)}


# For each kind of column: its values, its source, and how a client reads its JSON.
COLUMNS = [
    (longs, "pd.array({}, 'int64')", int),
    (longs | st.none(), "pd.array({}, 'Int64')", int),
    (st.floats(), "np.array([float(each) for each in {}])", float),
    (texts | st.none(), "pd.Categorical({})", str),
    (decimals, "np.array({}, object)", Decimal),
    (nanoseconds, "pd.to_datetime({}, unit='ns')", pd.Timestamp),
    (st.integers(0, 2**61), "pd.to_datetime({}, unit='ns', utc=True).tz_convert('Asia/Tokyo')", pd.Timestamp),
    (nanoseconds, "pd.to_timedelta({}, unit='ns')", pd.Timedelta),
]


@st.composite
def frames(draw):
    """Gives a frame's source, and a reader for each level and column."""
    height, kinds = draw(st.integers(1, 3)), draw(st.lists(st.sampled_from(COLUMNS), min_size=1, max_size=5))
    sources = []
    for number, (values, source, reader) in enumerate(kinds):
        items = draw(st.lists(values, min_size=height, max_size=height))
        sources.append(f"'c{number}': {source.format(ascii(list(map(repr, items)) if reader is float else items))}")
    levels = [f"c{number}" for number in range(draw(st.integers(0, len(kinds) - 1)))]
    index = f".set_index({levels})" if levels else ""
    return f"pd.DataFrame({{{', '.join(sources)}}}){index}", [reader for _, _, reader in kinds]


def cells(column):
    return [None if pd.isna(each) else each for each in column.tolist()]


@seeded
@given(frames())
def test_a_dataframe(interfaces, drawn):
    source, readers = drawn
    interfaces.run(f"x = {source}")
    frame = eval(source, NAMES)
    for each in interfaces.read():
        pd.testing.assert_frame_equal(each, frame, check_exact=True)
    flat, rows = frame.reset_index(drop=frame.index.names == [None]), interfaces.read_json()
    assert list(rows[0]) == list(flat.columns)
    for (name, column), reader in zip(flat.items(), readers, strict=True):
        assert [None if row[name] is None else reader(row[name]) for row in rows] == cells(column)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("pd.Series([1, 2])", [1, 2]),
        ("pd.Series([3, 9], ['Oslo', 'Lima'])", [{"index": "Oslo", "value": 3}, {"index": "Lima", "value": 9}]),
        ("pd.DataFrame({'n': [1, 2]}).tail(1)", [{"index": 1, "n": 2}]),
        ("pd.DataFrame([[1, 2, 3]], ['a'], ['index', 'n', 'n'])", [{"index_1": "a", "index": 1, "n": 2, "n_1": 3}]),
        ("pd.DataFrame({'m': pd.PeriodIndex(['2026-01'], freq='M')})", [{"m": "2026-01"}]),
        ("np.array(['2026-01-02', 'NaT'], 'M8[ns]')", ["2026-01-02T00:00:00.000000000", None]),
        ("{np.int64(1): np.float64(0.1)}", {"1": 0.1}),
    ],
)
def test_json_keeps_labels_and_times(interfaces, source, expected):
    interfaces.run(f"x = {source}")
    assert interfaces.read_json() == expected


def test_json_refuses_keys_that_would_merge(interfaces):
    interfaces.run("x = {1: 'a', '1': 'b'}")
    assert "two of its keys" in interfaces.ask_for_json().json()["error"]["message"]


SQL_COLUMNS = [
    ("BIGINT", longs, int),
    ("UBIGINT", st.integers(0, 2**64 - 1), int),
    ("HUGEINT", longs | st.integers(-(2**127) + 1, 2**127 - 1), int),
    ("UHUGEINT", st.integers(0, 2**128 - 1), int),
    ("DECIMAL(38, 9)", decimals, Decimal),
    ("DECIMAL(4, 2)", st.decimals(-99, 99, places=2), Decimal),
    ("DOUBLE", floats, float),
    ("VARCHAR", st.text("a '\n\té東", max_size=5), str),
    ("TIMESTAMP", st.datetimes(), datetime.datetime.fromisoformat),
]


@settings(seeded, max_examples=10)
@given(st.tuples(*(st.lists(values | st.none(), min_size=2, max_size=2) for _, values, _ in SQL_COLUMNS)))
def test_sql(interfaces, columns):
    def cast(value, kind):
        return f"""{"NULL" if value is None else "'" + str(value).replace("'", "''") + "'"}::{kind}"""

    kinds = [kind for kind, _, _ in SQL_COLUMNS]
    rows = ", ".join(f"({', '.join(map(cast, row, kinds))})" for row in zip(*columns, strict=True))
    interfaces.run(f"CREATE OR REPLACE TABLE x AS VALUES {rows}", "sql")
    for frame in interfaces.read("sql"):
        assert [cells(column) for _, column in frame.items()] == list(columns)
    for row, expected in zip(interfaces.read_json("sql"), zip(*columns, strict=True), strict=True):
        pairs = zip(row.values(), SQL_COLUMNS, strict=True)
        assert tuple(None if cell is None else reader(cell) for cell, (_, _, reader) in pairs) == expected


@seeded
@given(trees(st.none() | st.booleans() | st.integers(-(2**53), 2**53) | floats | texts), st.integers())
@example(2.0**60, 2**70 + 1)
def test_javascript(interfaces, javascript, value, big):
    interfaces.run(f"var x = [JSON.parse({json.dumps(json.dumps(value))}), {big}n]", "javascript")
    assert [*interfaces.read("javascript"), interfaces.read_json("javascript")] == [[value, big]] * 5


words = st.text("a '\"$\\\n\té東", max_size=5)


@seeded
@given(words | st.lists(words, min_size=1) | st.dictionaries(st.integers(1, 9), words, min_size=1))
def test_bash(interfaces, value):
    if isinstance(value, str):
        source = shlex.quote(value)
    else:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        source = f"({' '.join(f'[{position}]={shlex.quote(item)}' for position, item in items)})"
    interfaces.run(f"unset x; x={source}", "bash")
    assert list(interfaces.read("bash")) == [value] * 4
    assert interfaces.read_json("bash") == json.loads(json.dumps(value))
