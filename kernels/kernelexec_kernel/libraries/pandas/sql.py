"""A DataFrame as an Arrow table that SQL can query."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa

from kernelexec_kernel.workers.python.frames import MIXED_COLUMNS, distinct


def to_table(frame: Any) -> Any:
    columns = [(_label(label), _to_array(column)) for label, column in frame.items()]
    mixed = [label for (label, array), (_, column) in zip(columns, frame.items()) if _is_mixed(column, array)]
    taken = {label.lower(): array for label, array in columns}
    index = []
    for label, level in _index_levels(frame.index):
        array = _to_array(level)
        if label.lower() not in taken:
            index.append((label, array))
        elif array.to_pylist() != taken[label.lower()].to_pylist():
            index.append((f"{label}_index", array))
    columns = [*index, *columns] or [("index", _to_array(frame.index))]  # A table needs a column.
    notes = {MIXED_COLUMNS: ", ".join(mixed)} if mixed else None
    return pa.table([array for _, array in columns], names=distinct(label for label, _ in columns), metadata=notes)


def _is_mixed(column: Any, array: Any) -> bool:
    """Tells whether a column has become text for holding values of several types."""
    is_text = pa.types.is_large_string(array.type) and column.dtype == object
    return bool(is_text) and len(set(map(type, column.dropna()))) > 1


def _index_levels(index: Any) -> Iterator[tuple[str, Any]]:
    """Yields the levels of an index, apart from plain row numbers."""
    for position, name in enumerate(index.names):
        level = index.get_level_values(position)
        if name is not None:
            yield _label(name), level
        elif index.nlevels > 1:
            yield f"level_{position}", level
        elif len(level) and level.dtype.kind not in "iu":
            yield "index", level


def _label(label: object) -> str:
    parts = label if isinstance(label, tuple) else (label,)
    return "_".join(filter(None, map(_text, parts))) or "unnamed"


def _to_array(column: Any) -> Any:
    if isinstance(column.dtype, pd.SparseDtype):
        column = pd.Series(column.to_numpy())
    with contextlib.suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        array = pa.array(column, from_pandas=True)
        if pa.types.is_float16(array.type):
            return pa.array(column.astype("float32"), from_pandas=True)
        if _suits_sql(array.type):
            return array
    return pa.array([None if absent else _text(each) for each, absent in zip(column, column.isna())], pa.large_string())


def _suits_sql(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        return _suits_sql(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return bool(kind.extension_name == "arrow.uuid")
    if pa.types.is_null(kind) or pa.types.is_decimal256(kind) or (pa.types.is_struct(kind) and not kind.num_fields):
        return False
    return all(
        pa.types.is_null(each) or _suits_sql(each) for each in (kind.field(n).type for n in range(kind.num_fields))
    )


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()
