"""pandas objects, taken apart into NumPy arrays and Arrow buffers so that any two versions understand each other."""

from __future__ import annotations

import contextlib
import datetime as dt
import re
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from . import arrays
from .kinds import Node, NoneType, Options, Part, Unsupported, builder, check_hashes, require, step
from .standard import ZONE, portable_zone

# Untyped, because this module follows several versions of pandas and the stubs describe one.
pd: Any = import_module("pandas")
PANDAS_3 = int(pd.__version__.partition(".")[0]) >= 3
ARRAY = (np.ndarray, pd.api.extensions.ExtensionArray)
MASKED = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray, **dict.fromkeys("iu", pd.arrays.IntegerArray)}
# Checking a calendar frequency walks the calendar, so its multiple is kept small.
FREQUENCY = re.compile(r"-?(\d{0,18}(D|h|min|s|ms|us|ns)|\d{0,3}[A-Za-z]{1,4}(-\w{1,5}){0,3})")


@dataclass
class Labels(Part):
    """An index that is safe to materialise and to hash."""

    values: Any


@dataclass
class Name(Part):
    """A name that was read with no shared parts, and so is safe to hash."""

    value: object


@dataclass
class Block(Part):
    """Columns of a frame, and their positions."""

    values: Any
    positions: Any


def reduce(value: Any, options: Options) -> Node:
    if value is pd.NA or value is pd.NaT:
        return Node("pandas.NA" if value is pd.NA else "pandas.NaT")
    if options.allow_pickle and not type(value).__module__.startswith("pandas"):
        raise Unsupported
    if isinstance(value, pd.DataFrame):
        return Node("pandas.frame", value.index, value.columns, dict(value.attrs), *_blocks(value, options))
    if isinstance(value, pd.Series):
        return Node("pandas.series", _values(value), value.index, Node("pandas.name", value.name), dict(value.attrs))
    if isinstance(value, pd.RangeIndex):
        return Node("pandas.range_index", range(value.start, value.stop, value.step), value.name)
    if isinstance(value, pd.MultiIndex):
        codes = list(map(np.asarray, value.codes))
        return Node("pandas.multi_index", codes, list(value.names), *map(_labels, value.levels))
    if isinstance(value, pd.Index):
        return Node("pandas.index", _values(value), value.name, _frequency(value, options))
    if isinstance(value, pd.Timestamp):
        return Node("pandas.timestamp", value.asm8, _zone(value.tz))
    if isinstance(value, pd.Timedelta):
        return Node("pandas.timedelta", value.asm8)
    if isinstance(value, pd.Period):
        return Node("pandas.period", value.ordinal, value.freqstr)
    if isinstance(value, pd.Interval):
        return Node("pandas.interval", value.left, value.right, value.closed)
    if isinstance(value, pd.api.extensions.ExtensionDtype):
        return Node("pandas.dtype", pd.array([], value))
    if isinstance(value, ARRAY):
        return _extension_array(value, options)
    raise Unsupported


def _values(holder: Any) -> Any:
    return np.asarray(holder) if isinstance(holder.dtype, np.dtype) else holder.array


def _zone(zone: Any) -> object:
    """Returns a zone's portable form.

    One that pandas made from a name goes by it, since each version has its own class.
    """
    portable = portable_zone(zone)
    native = type(zone).__module__.startswith("zoneinfo" if PANDAS_3 else "pytz")
    key = getattr(portable, "key", None)
    return Node("pandas.zone", portable) if native and key and key != "UTC" else portable


def _labels(index: Any) -> Node:
    index = index.to_flat_index()
    # A range is free to write but not to look things up in, so it pays a byte a label.
    return Node("pandas.labels", index, bytes(len(index) if isinstance(index, pd.RangeIndex) else 0))


def _frequency(index: Any, options: Options) -> object:
    if not isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) or index.freq is None:
        return None
    if FREQUENCY.fullmatch(index.freqstr) and pd.tseries.frequencies.to_offset(index.freqstr) == index.freq:
        return index.freqstr
    return index.freq if options.allow_pickle else None


def _blocks(frame: Any, options: Options) -> list[Node]:
    """Returns a frame's blocks. Columns of one plain dtype are written back to back, and read as a single block."""
    blocks = []
    groups: dict[Any, dict[int, Any]] = {}
    for position, label in enumerate(frame.columns):
        values = _values(frame.iloc[:, position])
        if isinstance(values, np.ndarray) and not values.dtype.hasobject:
            groups.setdefault(values.dtype, {})[position] = values
        else:
            blocks.append(Node("pandas.block", values, [position], where=step(label)))
    for dtype, group in groups.items():
        stacked = arrays.stack(group.values(), dtype, (len(group), len(frame)), options)
        blocks.append(Node("pandas.block", stacked, list(group)))
    return blocks


def _extension_array(array: Any, options: Options) -> Node:
    dtype = array.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return Node("pandas.categorical", array.codes, _labels(array.categories), bool(array.ordered))
    if isinstance(dtype, pd.DatetimeTZDtype):
        return Node("pandas.zoned", np.asarray(array.tz_convert(None)), _zone(dtype.tz))
    if isinstance(dtype, pd.PeriodDtype):
        return Node("pandas.periods", array.asi8, array.freqstr)
    if isinstance(dtype, pd.IntervalDtype):
        return Node("pandas.intervals", _values(array.left), _values(array.right), array.closed)
    if type(array) in MASKED.values():
        return Node("pandas.masked", array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0)), array.isna())
    if isinstance(dtype, pd.SparseDtype):
        return Node("pandas.sparse", array.to_dense(), dtype.fill_value, array.kind)
    if isinstance(dtype, pd.StringDtype) and dtype.storage == "python":
        return Node("pandas.strings", dtype.na_value is pd.NA, array.to_numpy(object, na_value=None).tolist())
    if isinstance(dtype, pd.StringDtype):
        from . import tables

        data = array.__arrow_array__().cast("large_string")
        chunks = [data] if options.canonical else map(tables.layout, data.chunks)
        return Node("pandas.arrow_strings", dtype.na_value is pd.NA, *chunks)
    if isinstance(dtype, pd.ArrowDtype):
        return Node("pandas.arrow", array.__arrow_array__())
    if isinstance(array, (pd.arrays.NumpyExtensionArray, pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray)):
        return Node("pandas.array", np.asarray(array))
    raise Unsupported(f"dtype {dtype} has no data-only form")


def _column(values: Any, kinds: str = "biufcmMOS", ndim: int = 1) -> Any:
    require(values.ndim == ndim, "a column has the wrong number of dimensions")
    if isinstance(values, np.ndarray):
        require(type(values) is np.ndarray and values.dtype.kind in kinds, "a column has the wrong dtype")
        if values.dtype.kind in "mM":
            unit = np.datetime_data(values.dtype)
            require(unit in [(name, 1) for name in ("s", "ms", "us", "ns")], "a column has a bad unit of time")
    return values


def _offset_name(text: str) -> str:
    require(FREQUENCY.fullmatch(text) and not re.match(r"-?0", text), f"bad frequency {text!r:.80}")
    return text


@builder("pandas.block", ARRAY, list, opaque=True)
def _block(values: Any, positions: list[int]) -> Block:
    require(set(map(type, positions)) == {int}, "a frame has bad column positions")
    if isinstance(values, np.ndarray):
        values = _column(np.atleast_2d(values), ndim=2)
    require(len(positions) == (len(values) if values.ndim == 2 else 1), "a frame has bad column positions")
    return Block(values, np.array(positions, np.intp))


@builder("pandas.frame", pd.Index, pd.Index, dict, rest=Block, opaque=True)
def _frame(index: Any, columns: Any, attrs: dict[Any, Any], *blocks: Block) -> Any:
    positions = sorted(position for block in blocks for position in block.positions.tolist())
    require(len(positions) == len(columns) and positions == list(range(len(columns))), "a frame lacks columns")
    require(all(block.values.shape[-1] == len(index) for block in blocks), "a column does not match the index")
    pairs = [(block.values, block.positions) for block in blocks]
    # The public constructor would copy the columns, or leave them in fragments, and would guess at their dtypes.
    if PANDAS_3:
        frame = import_module("pandas.api.internals").create_dataframe_from_blocks(pairs, index, columns)
    else:
        internals = import_module("pandas.core.internals")
        make_block = import_module("pandas.core.internals.api").make_block
        manager = internals.BlockManager([make_block(*pair, ndim=2) for pair in pairs], [columns, index])
        frame = pd.DataFrame._from_mgr(manager, manager.axes)
    frame.attrs = attrs
    return frame


@builder("pandas.series", ARRAY, pd.Index, Name, dict, opaque=True)
def _series(values: Any, index: Any, name: Name, attrs: dict[Any, Any]) -> Any:
    require(len(_column(values)) == len(index), "a series does not match its index")
    series = pd.Series(values, index, values.dtype, name.value, copy=False)
    series.attrs = attrs
    return series


@builder("pandas.index", ARRAY, object, (str, NoneType, pd.offsets.BaseOffset))
def _index(values: Any, name: object, frequency: Any) -> Any:
    index = pd.Index(_column(values), dtype=values.dtype, name=name, copy=False, tupleize_cols=False)
    if frequency is not None:
        require(isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)), "only times have a frequency")
        frequency = _offset_name(frequency) if isinstance(frequency, str) else frequency
        with contextlib.suppress(ValueError):  # Versions disagree on some, such as a day when the clocks change.
            index = type(index)(index, freq=frequency)
    return index


@builder("pandas.labels", pd.Index, bytes)
def _build_labels(index: Any, payment: bytes) -> Labels:
    require(not isinstance(index, pd.RangeIndex) or len(index) <= len(payment), "a range of labels is too long")
    require(not isinstance(index, pd.MultiIndex), "labels have levels of their own")
    if index.dtype == object:
        check_hashes(index.tolist())
    return Labels(index)


def _codes(codes: Any, labels: Labels) -> Any:
    require(isinstance(codes, np.ndarray), "bad codes")
    require(((_column(codes, "i") >= -1) & (codes < len(labels.values))).all(), "a code has no label")
    return codes


@builder("pandas.multi_index", list, list, rest=Labels)
def _multi_index(codes: list[Any], names: list[object], *levels: Labels) -> Any:
    require(len(levels) == len(codes), "an index's levels and codes differ in number")
    return pd.MultiIndex(codes=list(map(_codes, codes, levels)), levels=[level.values for level in levels], names=names)


@builder("pandas.categorical", np.ndarray, Labels, bool)
def _categorical(codes: Any, labels: Labels, ordered: bool) -> Any:
    return pd.Categorical.from_codes(_codes(codes, labels), dtype=pd.CategoricalDtype(labels.values, ordered))


@builder("pandas.strings", bool, list)
def _strings(uses_na: bool, items: list[Any]) -> Any:
    require(set(map(type, items)) <= {str, np.str_, NoneType}, "a column of strings holds other objects")
    values = arrays.objects((len(items),), items)
    if uses_na or PANDAS_3:
        return pd.array(values, pd.StringDtype("python") if uses_na else pd.StringDtype("python", np.nan))
    values[pd.isna(values)] = np.nan
    return values


@builder("pandas.arrow_strings", bool, rest=tuple)
def _arrow_strings(uses_na: bool, *chunks: tuple[Any, ...]) -> Any:
    if find_spec("pyarrow") is None:
        return _strings(uses_na, [item for chunk in chunks for item in _split_strings(*chunk[:3])])
    from . import tables

    data = tables.build_column(import_module("pyarrow").large_string(), *chunks)
    if uses_na:
        return pd.arrays.ArrowStringArray(data)
    try:
        dtype = pd.StringDtype("pyarrow", np.nan)
    except TypeError:  # Its name before pandas 2.3.
        return pd.StringDtype("pyarrow_numpy").construct_array_type()(data)
    return dtype.construct_array_type()(data, dtype=dtype) if PANDAS_3 else dtype.construct_array_type()(data)


def _split_strings(length: int, valid: Any, buffers: list[Any]) -> list[str | None]:
    """Reads Arrow's layout of strings where pyarrow is not installed."""
    offsets, data = np.frombuffer(buffers[0], "<i8")[: length + 1], buffers[1].tobytes()
    require((offsets >= 0).all() and (np.diff(offsets) >= 0).all(), "a column of strings has bad offsets")
    spans = zip(np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little"), offsets, offsets[1:])
    return [data[start:stop].decode() if present else None for present, start, stop in spans]


@builder("pandas.timestamp", np.datetime64, ZONE)
def _timestamp(moment: Any, zone: dt.tzinfo | None) -> Any:
    return pd.Timestamp(moment) if zone is None else pd.Timestamp(moment).tz_localize(dt.timezone.utc).tz_convert(zone)


@builder("pandas.zoned", np.ndarray, dt.tzinfo)
def _zoned(moments: Any, zone: dt.tzinfo) -> Any:
    return pd.array(_column(moments, "M"), copy=False).tz_localize(dt.timezone.utc).tz_convert(zone)


@builder("pandas.periods", np.ndarray, str)
def _periods(ordinals: Any, frequency: str) -> Any:
    return pd.arrays.PeriodArray(_column(ordinals, "i"), dtype=pd.PeriodDtype(_offset_name(frequency)))


@builder("pandas.intervals", ARRAY, ARRAY, str)
def _intervals(left: Any, right: Any, closed: str) -> Any:
    return pd.arrays.IntervalArray.from_arrays(_column(left, "iufmM"), _column(right, "iufmM"), closed)


@builder("pandas.sparse", np.ndarray, (int, float, complex, str, np.generic, NoneType, type(pd.NA), dt.date), str)
def _sparse(values: Any, fill: object, kind: str) -> Any:
    return pd.arrays.SparseArray(_column(values), kind=kind, dtype=pd.SparseDtype(values.dtype, fill))


BOUND = (int, float, np.number, pd.Timestamp, pd.Timedelta)
builder("pandas.zone", ZoneInfo)(lambda zone: pd.DatetimeTZDtype(tz=zone.key).tz)
builder("pandas.dtype", pd.api.extensions.ExtensionArray)(lambda array: array.dtype)
builder("pandas.NA")(lambda: pd.NA)
builder("pandas.NaT")(lambda: pd.NaT)
builder("pandas.name", object)(Name)
builder("pandas.range_index", range, object)(lambda span, name: pd.RangeIndex.from_range(span, name))
builder("pandas.timedelta", np.timedelta64)(pd.Timedelta)
builder("pandas.period", int, str)(lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=_offset_name(frequency)))
builder("pandas.interval", BOUND, BOUND, str)(pd.Interval)
builder("pandas.masked", np.ndarray, np.ndarray)(lambda data, mask: MASKED[data.dtype.kind](_column(data), mask))
builder("pandas.arrow", object)(pd.arrays.ArrowExtensionArray)
builder("pandas.array", np.ndarray)(lambda values: pd.array(_column(values), values.dtype, copy=False))
