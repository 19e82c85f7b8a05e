"""A table as a DataFrame with the same values. DuckDB's own conversion makes floats of sums and decimals."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import pandas as pd

from kernelexec_kernel.libraries.duckdb.script import quote
from kernelexec_kernel.workers.sql.precedence import Relation

_COPY = "temp.main.kernelexec_exported"
_OBJECT_BYTES = 64
_LONG_INTEGERS = ("hugeint", "uhugeint", "bignum", "varint")
_ONLY_TEXT = ("bit", "time with time zone", "time_ns")
_NESTED = ("list", "array", "struct", "map", "union", "tuple", "variant")
_INEXACT_INSIDE = re.compile(r"HUGEINT|DECIMAL|BIGNUM|VARINT|BIT|VARIANT")
_TIME_INSIDE = re.compile(r"DATE|TIMESTAMP|INTERVAL")
_HOLDS_ODD_TIME = r"regexp_matches({0}::VARCHAR, 'infinity|\(BC\)|\d{{5}}-\d\d-|\d (month|year)')"
_HAS_MONTHS = "datepart('year', {0}) != 0 OR datepart('month', {0}) != 0"
_IS_FAR_OFF = "{0} IS NOT NULL AND coalesce(year(TRY_CAST({0} AS TIMESTAMP)), 0) NOT BETWEEN 1 AND 9999"


def to_frame(connection: Any, source: Relation, call: Callable[..., Any]) -> Any:
    """`call` shows DuckDB the frames that a view may read."""
    rows = call(connection.sql, f"FROM {source.sql}")
    if not any(_may_change(kind.id) for kind in rows.types):
        return call(rows.df)
    with _in_order(connection):
        if source.kind == "table":
            return _by_column(rows)
        # A view may give other rows each time that it is read.
        call(connection.execute, f"CREATE OR REPLACE TEMP TABLE {_COPY} AS FROM {source.sql}")
        try:
            return _by_column(connection.sql(f"FROM {_COPY}"))
        finally:
            connection.execute(f"DROP TABLE {_COPY}")


def measure(connection: Any, source: Relation, call: Callable[..., Any]) -> tuple[int, int]:
    """Returns the number of rows, and about how many bytes they take on their way into a frame."""
    rows = call(connection.sql, f"FROM {source.sql}")
    sizes = " + ".join(_size(f"#{n}", kind.id) for n, kind in enumerate(rows.types, 1))
    [(count, size)] = call(call(connection.execute, f"FROM {source.sql} SELECT count(*), sum({sizes})").fetchall)
    return count, size or 0


def _size(column: str, kind: str) -> str:
    if kind in ("varchar", "blob", *_NESTED):
        return f"coalesce({_OBJECT_BYTES} + {8 if kind in _NESTED else 1} * strlen({column}::VARCHAR), 8)"
    return str(2 * _OBJECT_BYTES if kind in ("decimal", "uuid", "time", *_ONLY_TEXT) else 8)


@contextlib.contextmanager
def _in_order(connection: Any) -> Iterator[None]:
    """Has each column's rows come in the same order, even if a cell has turned that off to save memory."""
    [(was_on,)] = connection.execute("SELECT current_setting('preserve_insertion_order')").fetchall()
    if not was_on:
        connection.execute("SET preserve_insertion_order = true")
    try:
        yield
    finally:
        if not was_on:
            connection.execute("SET preserve_insertion_order = false")


def _by_column(table: Any) -> Any:
    return pd.DataFrame({name: _column(table, quote(name), kind) for name, kind in zip(table.columns, table.types)})


def _may_change(kind: str) -> bool:
    return kind in (*_LONG_INTEGERS, *_ONLY_TEXT, *_NESTED, "decimal", "interval", "date") or "timestamp" in kind


def _column(table: Any, name: str, kind: Any) -> Any:
    def fetch(expression: str, convert: Callable[[Any], object]) -> list[Any]:
        return [None if value is None else convert(value) for (value,) in table.project(expression).fetchall()]

    def has(condition: str) -> bool:
        return bool(table.filter(condition.format(name)).limit(1).fetchall())

    text = f"{name}::VARCHAR"
    if kind.id in _LONG_INTEGERS:
        if has("{0} IS NOT NULL AND TRY_CAST({0}::VARCHAR AS BIGINT) IS NULL"):
            return pd.Series(fetch(text, int), dtype=object)
        expression = f"{text}::BIGINT"
    elif kind.id == "decimal":
        return pd.Series(fetch(text, Decimal), dtype=object)
    elif kind.id in _NESTED and _TIME_INSIDE.search(str(kind)) and has(_HOLDS_ODD_TIME):
        expression = text
    elif kind.id in _NESTED and _INEXACT_INSIDE.search(str(kind)):
        return pd.Series(fetch(name, lambda value: value), dtype=object)
    elif kind.id == "interval":
        expression = text if has(_HAS_MONTHS) else name
    elif kind.id == "date" or "timestamp" in kind.id:
        expression = text if has(_IS_FAR_OFF) else name
    else:
        expression = text if kind.id in _ONLY_TEXT else name
    column = table.project(expression).df().iloc[:, 0]
    is_zone_missing = kind.id == "timestamptz_ns" and column.dtype.kind == "M" and column.dt.tz is None
    return column.dt.tz_localize("UTC") if is_zone_missing else column
