"""Outlines and fingerprints. They read through the block manager, which makes no view for copy-on-write to count."""

from __future__ import annotations

import sys
from typing import Any

from kernelexec_kernel.libraries import numpy, pyarrow
from kernelexec_kernel.workers.python.fingerprints import Fingerprint
from kernelexec_kernel.workers.python.introspection import base_among, library_class, package_of
from kernelexec_kernel.workers.python.library import Table, Vector
from kernelexec_kernel.workers.python.summaries import brief

# Where pandas keeps the content of its indexes and extension arrays.
_PARTS = ("_data", "_mask", "_pa_array", "_range", "_codes", "_name", "_names", "_left", "_right")
_MOST_COLUMNS = 64
_REMOVING = ("drop", "dropna", "drop_duplicates", "query")


def outline_frame(frame: Any, most: int) -> Table:
    manager = object.__getattribute__(frame, "_mgr")
    columns, index = manager.axes
    first = (columns if len(columns) <= most else columns[:most]).tolist()
    dtypes = (numpy.dtype_name(manager.blocks[number].dtype) for number in manager.blknos[:most])
    return Table(len(index), len(columns), [each if type(each) is str else _label(each) for each in first], dtypes)


def _label(label: Any) -> str:
    return f"({', '.join(map(brief, label[:5]))})" if type(label) is tuple else brief(label)


def outline_series(series: Any, most: int) -> Vector:
    manager = object.__getattribute__(series, "_mgr")
    return Vector(len(manager.axes[0]), "row", numpy.dtype_name(manager.blocks[0].dtype))


def outline_items(items: Any, most: int) -> Vector | None:
    return Vector(len(items), "item", numpy.dtype_name(items.dtype)) if package_of(type(items)) == "pandas" else None


def digest(fingerprint: Fingerprint, frame: Any) -> object:
    """Fingerprints a frame or a series column by column, because merely reading it can regroup its blocks."""
    manager = object.__getattribute__(frame, "_mgr")
    shape = tuple(map(len, manager.axes))
    if len(shape) == 1:
        columns = [manager.blocks[0].values]
    else:
        numbers = range(shape[0])
        columns = list(map(manager.iget_values, numbers if shape[0] <= _MOST_COLUMNS else fingerprint.sample(numbers)))
    whole = shape[-1] * len(columns) * 8 <= fingerprint.bytes_left
    fingerprint.objects_left -= len(columns) // 4
    return shape, *(_column(fingerprint, each, whole) for each in (*manager.axes, *columns))


def is_mutator(method: str, is_in_place: bool) -> bool:
    """Leaves out the methods that only remove rows or columns, since the shape shows whether they did."""
    return method not in _REMOVING if is_in_place else method in ("update", "insert")


def _column(fingerprint: Fingerprint, values: Any, whole: bool) -> object:
    if type(values) is sys.modules["numpy"].ndarray:
        return numpy.digest(fingerprint, values, whole)
    package = package_of(type(values))
    if package == "pyarrow":
        return pyarrow.digest(fingerprint, values, whole)
    if base_among(values, [list]):
        return tuple(_column(fingerprint, each, whole) for each in values)
    if package != "pandas":
        return fingerprint.visit(values)
    stored = getattr(values, "__dict__", {})
    parts = [stored[name] for name in _PARTS if stored.get(name) is not None]
    if hasattr(type(values), "_ndarray"):
        parts += [values._ndarray, str(values.dtype)]
    if library_class(values, "pandas", "Categorical"):
        parts += [values.categories, values.ordered]
    fingerprint.complete &= bool(parts)
    return id(type(values)), *(_column(fingerprint, each, whole) for each in parts)
