import dataclasses
import datetime as dt
import io
import pathlib
import pickle
import socket
import struct
import subprocess
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelexec_kernel.values import DecodeError, EncodeError, digest, dump, load
from kernelexec_kernel.values.kinds import Node, Raw

PARIS = ZoneInfo("Europe/Paris")
Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    content: object


def dumps(value, **options):
    file = io.BytesIO()
    dump(value, file, **options)
    return file.getvalue()


def round_trip(value, **options):
    return load(io.BytesIO(dumps(value, **options)), **options)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(actual, expected, check_exact=True)
    elif isinstance(expected, pd.Index):
        pd.testing.assert_index_equal(actual, expected, exact=True)
        assert getattr(actual, "freq", None) == getattr(expected, "freq", None)
    elif isinstance(expected, pa.Table):
        assert actual.equals(expected, check_metadata=True)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape, actual.flags.writeable) == (expected.dtype, expected.shape, True)
        assert repr(actual) == repr(expected)
    elif isinstance(expected, (set, frozenset, pd.Timestamp)):
        assert actual == expected
    else:
        assert repr(actual) == repr(expected)
    assert digest(actual) == digest(expected)


DAYS = pd.date_range("2024-03-30", periods=3, tz="Europe/Paris", name="day")
FRAME = pd.DataFrame(
    {
        "int": [1, 2, 3],
        "text": ["a", None, "é"],
        "float": [0.5, np.nan, -0.0],
        "mixed": pd.Series([None, np.nan, {"a": [1]}], dtype=object),
        "objects": pd.Series(["a", "b", "c"], dtype=object),
        "nullable": pd.array([1, None, 3], "Int8"),
        "flag": pd.array([True, None, False], "boolean"),
        "string": pd.array(["a", None, ""], "string[python]"),
        "arrow_string": pd.array(["a", None, ""], "string[pyarrow]"),
        "arrow": pd.array([1, None, 3], "int32[pyarrow]"),
        "category": pd.Categorical(["b", None, "a"], ["b", "a"], ordered=True),
        "zoned": DAYS,
        "naive": DAYS.tz_localize(None).as_unit("s"),
        "span": pd.to_timedelta([1, None, 3], unit="s"),
        "period": pd.period_range("2024-01", periods=3, freq="M"),
        "bins": pd.cut([1, 2, 3], 2),
        "sparse": pd.arrays.SparseArray([0, 0, 1]),
        "more": [4, 5, 6],
    }
)
TABLE = pa.table(
    {
        "int": [1, None, 3],
        "bool": [True, None, False],
        "text": ["a", None, "ccc"],
        "view": pa.array(["a", None, "c" * 20], pa.string_view()),
        "null": [None] * 3,
        "list": [[1], None, [2, 3]],
        "pair": pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
        "struct": [{"a": 1, "b": ["x"]}, None, {"a": 2, "b": []}],
        "map": pa.array([[("k", 1)], None, [("l", 2)]], pa.map_(pa.string(), pa.int8())),
        "dictionary": pa.array(["a", None, "b"]).dictionary_encode(),
        "decimal": [Decimal("1.5"), None, Decimal(2)],
        "time": pa.array([1, None, 3], pa.timestamp("ms", "Europe/Paris")),
        "date": [dt.date(2024, 1, 1)] * 3,
    },
    metadata={"origin": "test"},
)
SAMPLES = [
    [None, True, -(2**63), 2**64, float("nan"), -0.0, 1j, "\ud800", "é" * 300, b"x", bytearray(b"y"), range(1, 9, 2)],
    {(1, 2): {3}, None: frozenset([4])},
    [OrderedDict(b=1, a=2), Counter("aab"), deque([1], 3), defaultdict(list, a=[1])],
    [dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=PARIS), dt.date.min, dt.timedelta(-1, 2, 3)],
    [dt.time(1, tzinfo=dt.timezone(dt.timedelta(hours=2), "X")), dt.timezone(dt.timedelta(0))],
    [Decimal("-1.50"), Fraction(1, 3), UUID(int=5), pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/x")],
    [1, None, "a", 2.5, True, ""] * 8,
    ["a\0b"] * 40,
    [{"b": number, "a": str(number)} for number in range(40)],
    np.arange(12).reshape(3, 4)[::2, ::-1],
    np.array(1.5, ">f4"),
    np.empty((0, 3)),
    np.array(["a", "é"]),
    np.array(["2024-01-01", "NaT"], "M8[D]"),
    np.array([[1, "a"], [None, (2,)]], object),
    np.array([(1, [2, 3], "x")], np.dtype([("a", "i1"), ("b", "f8", 2), ("c", "U2")], align=True)),
    np.array([(1, "x")], [("a", "i4"), ("b", "O")]),
    np.ma.array([1, 2], mask=[0, 1], fill_value=7),
    [np.float32(1), np.float64(2), np.longdouble(3), np.bool_(1), np.str_("a"), np.bytes_(b""), np.timedelta64(1, "h")],
    [pd.NA, pd.NaT, pd.Timedelta(1), pd.Period("2024Q1"), pd.Interval(1, 2), pd.Categorical([1, 2])],
    pd.Timestamp("2024-01-01 00:00:00.000000001", tz="Europe/Paris"),
    FRAME,
    FRAME.iloc[1:],
    FRAME.iloc[:0],
    FRAME[["int", "text", "naive"]].describe(include="all"),
    FRAME.set_index(["int", "text"])[["float"]].unstack(0),
    pd.DataFrame([[1, "a", 2]], columns=[0, 0, ("a", 1)]),
    pd.DataFrame(),
    FRAME.dtypes,
    np.ma.array(["a", "b"], mask=[0, 1]),
    np.ma.array([1, 2], "i1", mask=[0, 1]),
    pd.Series([1, 2, 3], DAYS, name=("a", 1)),
    pd.Series([dt.datetime(2024, 1, 1)], dtype=object),
    pd.date_range("2024-01-01", periods=3, freq="ME"),
    pd.RangeIndex(1, 10**12, 3, name="n"),
    pd.MultiIndex.from_product([range(2), ["a", "b"]], names=["x", None]),
    pd.interval_range(0, 3),
    *(pd.Index(FRAME[name]) for name in ("category", "period", "nullable", "span")),
    TABLE,
    TABLE.slice(1),
    TABLE.slice(0, 0),
    pa.concat_tables([TABLE, TABLE.slice(2)]),
]


@pytest.mark.parametrize("value", SAMPLES, ids=lambda value: type(value).__name__)
def test_round_trip_is_exact(value):
    assert_same(round_trip(value), value)


SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.datetimes(), st.decimals()
)
VALUES = st.recursive(
    SCALARS | st.lists(st.none() | st.integers(-9, 9) | st.floats() | st.text(max_size=2), min_size=32, max_size=34),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None)
@given(VALUES)
def test_any_builtin_round_trips(value):
    assert_same(round_trip(value), value)


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, max_examples=600)
@given(st.sampled_from(range(len(SAMPLES))), st.randoms(use_true_random=True))
def test_damaged_files_load_or_raise_decode_error(sample, random):
    data = bytearray(dumps(SAMPLES[sample]))
    with pytest.raises(DecodeError):
        load(io.BytesIO(data[: random.randrange(len(data))]))
    for _ in range(random.randint(1, 3)):
        data[random.randrange(len(data))] = random.choice([0, 1, 255, random.randrange(256)])
    with suppress(DecodeError):
        load(io.BytesIO(data))


def test_huge_integer_and_real_file(tmp_path):
    with open(tmp_path / "value", "w+b", buffering=0) as file:
        dump([-(10**50_000), FRAME], file)
        number, frame = load(file)
    assert number == -(10**50_000)
    for position in range(frame.shape[1]):
        if frame.columns[position] != "sparse":
            frame.iloc[0, position] = frame.iloc[2:, position].array[0] if position != 3 else 1
    assert frame["int"].tolist() == [3, 2, 3]


def test_subclasses_and_objects():
    assert type(round_trip(Point(1, 2))) is tuple
    assert type(round_trip(defaultdict(lambda: 1))) is dict
    value = [Point(1, 2), Box("a"), Box("a"), lambda: 5]
    *objects, function = round_trip(value, allow_pickle=True)
    assert (repr(objects), function()) == (repr(value[:3]), 5)
    with pytest.raises(EncodeError, match=r"Box.*\['rows'\]\[1\]"):
        dumps({"rows": [1, Box(1)]})
    with pytest.raises(EncodeError, match=r"Box.*\['cell'\]\[0\]"):
        dumps(pd.DataFrame({"cell": [Box(1)]}))
    with pytest.raises(DecodeError, match=r"pickled.*\['a'\]"):
        load(io.BytesIO(dumps({"a": Box(1)}, allow_pickle=True)))


def test_what_cannot_be_sent_has_no_digest():
    with open(__file__) as file, socket.socket() as connection:
        for value in (threading.Lock(), (n for n in "a"), file, connection, Box(file)):
            for send in (digest, lambda value: dumps(value, allow_pickle=True)):
                with pytest.raises(EncodeError, match=r"\['x'\]"):
                    send({"x": value})


def nest(levels, wrap):
    value = ()
    for _ in range(levels):
        value = wrap(value)
    return value


def test_cycles_sharing_and_depth():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(EncodeError, match="cycle"):
        dumps(cycle)
    copy = round_trip(cycle, allow_pickle=True)
    assert copy[0] is copy
    assert digest(copy) == digest(cycle)
    shared = nest(60, lambda value: [value, value])
    assert digest(round_trip(shared)) == digest(shared)
    deep = nest(200, lambda value: [value])
    assert round_trip(deep) == deep
    with pytest.raises(EncodeError, match="200 levels"):
        dumps([deep])
    with pytest.raises(EncodeError, match="repeat"):
        dumps(nest(22, lambda value: frozenset([(value, value)])))


def test_equal_values_have_one_digest():
    row = [1, "a" * 100]
    grid = np.arange(6.0).reshape(3, 2)
    for left, right in [
        ({0, 8}, {8, 0}),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ([row, row], [row, pickle.loads(pickle.dumps(row))]),
        (Box([{0, 8}, row, row]), Box([{8, 0}, row, list(row)])),
        (np.array([np.nan]), -np.array([np.nan])),
        (pd.DataFrame(grid, columns=["a", "b"]), pd.DataFrame({"a": grid[:, 0], "b": grid[:, 1]})),
        (FRAME.iloc[1:], FRAME.iloc[1:].copy()),
        (TABLE, pa.concat_tables([TABLE.slice(0, 1), TABLE.slice(1)])),
    ]:
        assert digest(left) == digest(right)


def test_different_values_have_different_digests():
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, Box(1), Box(2), Point(1, 2), (1, 2), np.int64(1), *SAMPLES]
    values += [OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), pa.array(["ab", "c"]), pa.array(["a", "bc"])]
    assert len(set(map(digest, values))) == len(values)


@pytest.mark.parametrize(
    ("forged", "message"),
    [
        (Node("numpy.array", np.dtype(object), (1,), Raw([bytes(8)])), "objects"),
        (Node("numpy.array", np.dtype([("a", "O")]), (1,), Raw([bytes(8)])), "objects"),
        (Node("numpy.array", np.dtype("i8"), (10**6,), Raw([bytes(8)])), "shape"),
        (Node("zone", "../UTC"), "time zone"),
        (Node("deque", range(10**6), None), "from range"),
        (Node("pandas.labels", pd.RangeIndex(10**6), b""), "too long"),
        (Node("pandas.categorical", np.array([5]), Node("pandas.labels", pd.Index([1]), b""), False), "no label"),
        (Node("pyarrow.column", Node("pyarrow.type", "null"), (10**6, Raw([]), [], [])), "longer"),
        ([Node("pandas.name", 1)], "on its own"),
        (Node("pandas.range_index", range(1), Node("pandas.name", 1)), "on its own"),
        ({number * (2**61 - 1) for number in range(1000)}, "same hash"),
    ],
)
def test_forged_parts_are_refused(forged, message):
    with pytest.raises(DecodeError, match=message):
        load(io.BytesIO(dumps(forged)))


def test_references_cannot_deepen_a_value_or_stand_in_keys():
    def tagged(tag, number):
        return tag + struct.pack("<Q", number)

    chain = tagged(b"l*", 301) + tagged(b"t*", 0) + b"".join(tagged(b"t*", 1) + tagged(b"r", n) for n in range(300))
    key = tagged(b"l*", 2) + tagged(b"t*", 0) + tagged(b"e*", 1) + tagged(b"r", 0)
    for tree, message in ((chain, "200 levels"), (key, "reference")):
        with pytest.raises(DecodeError, match=message):
            load(io.BytesIO(b"KXV\x01" + tagged(tree, len(tree))))


def test_strings_load_without_pyarrow(monkeypatch):
    data = dumps(FRAME["arrow_string"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert load(io.BytesIO(data)).tolist() == ["a", pd.NA, ""]


def test_builtins_import_no_data_library():
    code = (
        "import io, sys; from kernelexec_kernel.values import *;"
        "file = io.BytesIO(); value = [list(range(99)), {1j: b''}]; dump(value, file); load(file); digest(value);"
        "print({'numpy', 'pandas', 'pyarrow', 'cloudpickle'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_class_defined_again_keeps_its_instances_digest():
    def build():
        return dataclasses.make_dataclass("Local", ["array"])(np.arange(3))

    assert digest(build()) == digest(build())
