"""The data-only form of values: only `DecodeError`, and what loads can be sent on and arrives the same."""

import datetime as dt
import functools
import io
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa

from fuzz import value_trees
from fuzz.targets import Target
from kernelexec_kernel.values import DecodeError, EncodeError, digest, load


def check(data: bytes) -> bool:
    try:
        value = load(io.BytesIO(data))
    except DecodeError:
        return False
    try:
        again = value_trees.dumps(value)
    except EncodeError:
        return True
    assert digest(load(io.BytesIO(again))) == digest(value)
    return True


@functools.cache
def seeds() -> list[bytes]:
    paris, shared = ZoneInfo("Europe/Paris"), [1]
    days = pd.date_range("2024-03-30", periods=3, tz=paris, name="day")
    builtins = [
        [None, True, 2**70, 0.5, 1j, "é" * 70, b"x", bytearray(b"y"), range(1, 9, 2), shared, shared],
        [{(1, 2): {3}, None: frozenset([4])}, OrderedDict(a=2), Counter("aab"), deque([1], 3), defaultdict(list)],
        [dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=paris), dt.date.min, dt.time(1, tzinfo=dt.UTC)],
        [Decimal("-1.50"), Fraction(1, 3), UUID(int=5), pathlib.Path("a/b")],
        [1, None, "a", 2.5, True] * 7,
        [{"a": number} for number in range(32)],
    ]
    arrays = [
        np.arange(6).reshape(3, 2),
        np.array(["a", "é"]),
        np.array([1.5, 2, 3], ">f4"),
        np.array(["2024-01-01", "NaT"], "M8[D]"),
        np.array([(1, [2, 3], "x")], [("a", "i1"), ("b", "f8", 2), ("c", "U2")]),
        np.array([(1, "x")], [("a", "i4"), ("b", "O")]),
        np.ma.array([1, 2], mask=[False, True]),
        [np.float32(1), np.str_("a"), np.timedelta64(1, "h")],
    ]
    columns: list[Any] = [
        *(pd.Series([1, None, 3], dtype=kind) for kind in ("Int8", "int32[pyarrow]", "Sparse[float]")),
        *(pd.Series(["a", None, ""], dtype=kind) for kind in ("string[python]", "string[pyarrow]", "category")),
        pd.period_range("2024-01", periods=3, freq="M"),
        pd.interval_range(0, 3),
        days,
    ]
    frames = [
        *map(pd.Series, columns),
        pd.DataFrame({"a": [1, 2, 3], "b": [None, "x", 1]}, days),
        pd.MultiIndex.from_product([range(2), ["a", "b"]], names=["x", None]),
        [pd.NA, pd.NaT, pd.Timedelta(1), pd.Period("2024Q1"), pd.Interval(1, 2), days[0], days.dtype],
    ]
    arrow = [
        pa.table({"a": [True, None], "b": [None, None]}, metadata={"origin": "here"}),
        pa.array([{"a": 1, "b": ["x"]}, None]),
        pa.array([[1, 2], None], pa.list_(pa.int8(), 2)),
        pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
        pa.array(["a", None]).dictionary_encode(),
        pa.array(["a", None], pa.string_view()),
        pa.array([b"ab", None], pa.binary(2)),
        pa.array([Decimal("1.5"), None]),
        pa.array([1, None], pa.timestamp("ms", "Europe/Paris")),
    ]
    return [value_trees.dumps(value) for value in (*builtins, *arrays, *frames, *arrow)]


TARGET = Target(check, seeds, lambda data, chance: value_trees.mutate(data, chance, donors=seeds()))
