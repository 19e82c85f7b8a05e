"""Values as JSON's types, with every digit and every label, for clients that are not written in Python."""

from __future__ import annotations

import datetime
import decimal
import json
import math
import sys
import uuid
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

MAX_ITEMS = 8 * 2**20


def to_plain(value: object) -> object:
    """Returns a value that `json` can encode. Raises `TypeError` or `ValueError` if it has no such form."""
    return _Converter(is_in_table=False).convert(value)


def to_cells(values: Iterable[object]) -> list[Any]:
    """Returns a table's row or column, in which a value that has no such form becomes text."""
    return list(map(_Converter(is_in_table=True).cell, values))


def named_columns(table: Any) -> dict[str, Any]:
    """Returns a DataFrame's or a Series' columns. Its index comes first, unless that only counts the rows."""
    frame = table.to_frame("value" if table.name is None else table.name) if table.ndim == 1 else table
    index, levels = frame.index, []
    counting = sys.modules["pandas"].RangeIndex(len(index))
    if index.names != [None] or index.dtype.kind not in "iu" or not counting.equals(index):
        for position, name in enumerate(index.names):
            default = f"level_{position}" if index.nlevels > 1 else "index"
            levels.append((default if name is None else name, index.get_level_values(position)))
    # The columns choose their names first, so that a level never takes one of theirs.
    named = [*frame.items(), *levels]
    columns = list(zip(_distinct([str(label) for label, _ in named]), (values for _, values in named)))
    return dict(columns[frame.shape[1] :] + columns[: frame.shape[1]])


def _distinct(labels: list[str]) -> Iterable[str]:
    taken, repeats = set(labels), dict.fromkeys(labels, 0)
    for label in labels:
        name = label
        while repeats[label] and name in taken:
            name = f"{label}_{repeats[label]}"
            repeats[label] += 1
        repeats[label] = repeats[label] or 1
        taken.add(name)
        yield name


def _check_size(count: int) -> None:
    if count > MAX_ITEMS:
        raise ValueError("it has too many items")


class _Converter:
    def __init__(self, *, is_in_table: bool) -> None:
        self._is_in_table = is_in_table
        # A small value whose parts are shared can be huge as a tree. Keeping each part also keeps its id its own.
        self._done: dict[int, tuple[object, object]] = {}

    def cell(self, value: object) -> object:
        """One odd cell does not cost a table its form, but becomes text."""
        try:
            return self.convert(value)
        except TypeError:
            return str(value)

    def convert(self, value: Any) -> object:
        if type(value) is float and self._is_in_table and not math.isfinite(value):
            return None if math.isnan(value) else repr(value)
        if value is None or type(value) in (str, int, float, bool):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = (self._convert_anew(value), value)
        return self._done[id(value)][0]

    def _convert_anew(self, value: Any) -> object:
        if isinstance(value, dict):
            converted = {self._key(key): self.convert(item) for key, item in value.items()}
            if len(converted) < len(value):
                raise TypeError("two of its keys are the same as text")
            return converted
        if isinstance(value, (set, frozenset, range)):
            _check_size(len(value))
        if isinstance(value, (list, tuple, set, frozenset, range)):
            return list(map(self.convert, value))
        pandas: Any = sys.modules.get("pandas")
        if pandas and (value is pandas.NA or value is pandas.NaT):
            return None
        if pandas and isinstance(value, (pandas.DataFrame, pandas.Series)):
            return _rows(value)
        if isinstance(value, (datetime.date, datetime.time)):
            return value.isoformat()
        if isinstance(value, datetime.timedelta):
            return _duration(value)
        if isinstance(value, (decimal.Decimal, uuid.UUID, PurePath)):
            return str(value)
        if hasattr(value, "tolist"):
            return self._convert_array(value)
        if isinstance(value, (str, int, float)):
            return value
        raise TypeError(f"it holds a {type(value).__name__}")

    def _convert_array(self, array: Any) -> object:
        numpy: Any = sys.modules.get("numpy")
        if numpy and isinstance(array, (numpy.ndarray, numpy.generic)):
            _check_size(math.prod(size or 1 for size in array.shape) if not array.size else 0)
            # `tolist` would give a count of nanoseconds for a time, and leave a long double as it is.
            if array.dtype.kind in "mM" or array.dtype.char == "g":
                return [self.convert(each) for each in array] if array.ndim else _text_of_scalar(array)
            if array.dtype.kind == "c":
                raise TypeError("it holds a complex")
        return self.convert(array.tolist())

    def _key(self, key: object) -> str:
        plain = self.convert(key)
        if isinstance(plain, (list, dict)):
            raise TypeError(f"it has a {type(key).__name__} as a key")
        return plain if isinstance(plain, str) else json.dumps(plain)


def _text_of_scalar(scalar: Any) -> str | None:
    return None if str(scalar) in ("NaT", "--") else str(scalar)


def _duration(value: datetime.timedelta) -> str:
    """Returns ISO 8601 text. The sign is in front, since readers take it to cover the days and the rest alike."""
    size = abs(value)
    minutes, seconds = divmod(size.seconds, 60)
    fraction = f".{size.microseconds:06}{getattr(size, 'nanoseconds', 0):03}".rstrip("0").rstrip(".")
    return f"{'-' if value.days < 0 else ''}P{size.days}DT{minutes // 60}H{minutes % 60}M{seconds}{fraction}S"


def _rows(table: Any) -> list[Any]:
    _check_size(len(table))
    columns = {name: to_cells(values.tolist()) for name, values in named_columns(table).items()}
    if table.ndim == 1 and len(columns) == 1:
        return columns.popitem()[1]
    return [{name: values[row] for name, values in columns.items()} for row in range(len(table))]
