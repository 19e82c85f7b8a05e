"""Short accounts of values. They run none of the user's code, which could be slow, fail or consume an iterator.

So a value is recognised by its real type, and read through the methods of the library class that it derives from.
"""

from __future__ import annotations

import collections
import inspect
import itertools
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.introspection import (
    attributes,
    base_among,
    class_attribute,
    for_type,
    library_class,
    package_of,
)
from kernelexec_kernel.workers.python.library import Array, Table, Vector

CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_LONGEST = 600
_MOST_COLUMNS = 20
_MOST_COMPARED_COLUMNS = 2000
_MOST_ITEMS = 5
_PRINTABLE = {
    "builtins": ("bool", "float", "complex", "range"),
    "datetime": ("date", "time", "timedelta"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "pathlib": ("PosixPath", "PurePosixPath"),
    "uuid": ("UUID",),
    "zoneinfo": (),
}


class Extent(NamedTuple):
    """The size of a value, without a reference to it."""

    length: int
    columns: list[Any] | None = None


def type_name(value: Any) -> str:
    return cut(class_attribute(type(value), "__name__"), 100)


def outline(value: Any, most_columns: int) -> Table | Vector | Array | None:
    read = for_type(library.known.outlines, type(value))
    return read(value, most_columns) if read else None


def extent(value: Any) -> Extent | None:
    try:
        if base := base_among(value, CONTAINERS):
            return Extent(base.__len__(value))
        found = outline(value, _MOST_COMPARED_COLUMNS)
    except Exception:
        return None
    if isinstance(found, Table):
        return Extent(found.rows, found.labels if found.width == len(found.labels) else None)
    return Extent(found.length) if isinstance(found, Vector) else None


def summarise(value: Any, before: Extent | None = None) -> str:
    try:
        text = _describe(value, before)
    except Exception:  # A half-built object, or a library whose insides have moved.
        return ""
    return cut(text, _LONGEST)


def _describe(value: Any, before: Extent | None) -> str:
    if (text := scalar(value, 80)) is not None:
        return text
    if base := base_among(value, CONTAINERS):
        return _container(value, base, before)
    found = outline(value, _MOST_COLUMNS)
    if isinstance(found, Table):
        rows, width, labels, dtypes = found
        columns = _listed((f"{cut(label, 30)} {dtype}" for label, dtype in zip(labels, dtypes)), width, 350)
        shape = f"{count(rows, 'row', before)} x {count(width, 'column')}{_column_changes(value, before)}"
        return f"{shape}: {columns}" if width else shape
    if isinstance(found, Vector):
        return f"{count(found.length, found.unit, before)}, {found.dtype}"
    if isinstance(found, Array):
        return f"shape {found.shape}, {found.dtype}"
    if type(value) is types.FunctionType:
        return _signature(value)
    if base_among(value, [type]):
        bases = ", ".join(class_attribute(each, "__name__") for each in class_attribute(value, "__bases__"))
        return f"class {class_attribute(value, '__name__')}({bases})".replace("(object)", "")
    public = {name: each for name, each in attributes(value).items() if not name.startswith("_")}
    return _listed((f"{name}={brief(each)}" for name, each in public.items()), len(public), 150)


def scalar(value: Any, room: int) -> str | None:
    if base := base_among(value, (str, bytes, bytearray)):
        length = base.__len__(value)
        start = repr(base.__getitem__(value, slice(room)))
        return start if length <= room else f"{start}... ({length:,} {'characters' if base is str else 'bytes'})"
    if type(value) is int:
        return repr(value) if value.bit_length() <= 256 else f"{value.bit_length():,} bits"
    return cut(str(value), room) if value is None or _is_printable(value) else None


def _is_printable(value: Any) -> bool:
    package, scalars = package_of(type(value)), library.known.scalars
    if not library_class(value, package, *(_PRINTABLE.get(package) or scalars.get(package, ()))):
        return False
    zone = package_of(type(getattr(value, "tzinfo", None)))  # To print a time is to call its zone.
    return zone in _PRINTABLE or zone in scalars


def brief(value: Any) -> str:
    return scalar(value, 24) or f"<{type_name(value)}>"


def _container(value: Any, base: Any, before: Extent | None) -> str:
    length = base.__len__(value)
    if base is dict:
        pairs = list(itertools.islice(dict.items(value), _MOST_ITEMS))
        items = [f"{brief(key)}: {brief(each)}" for key, each in pairs]
    else:
        items = [brief(each) for each in list(itertools.islice(base.__iter__(value), _MOST_ITEMS))]
    return count(length, "item", before) + (f": {_listed(items, length, 200)}" if length else "")


def _column_changes(value: Any, before: Extent | None) -> str:
    now = extent(value) if before else None
    if not (before and now) or before.columns is None or now.columns is None:
        return ""
    parts = []
    for verb, these, those in (("added", now.columns, before.columns), ("removed", before.columns, now.columns)):
        others = set(those)
        if labels := [cut(label, 30) for label in these if label not in others]:
            parts.append(f"{verb} {_listed(labels, len(labels), 70)}")
    return f" ({'; '.join(parts)})" if parts else ""


class _ShownValue(str):
    """Stands in for a default value, whose own `repr` may be the user's code."""

    __repr__ = str.__str__


def _signature(function: Any) -> str:
    for _ in range(10):
        if type(inner := function.__dict__.get("__wrapped__")) is types.FunctionType:
            function = inner
    defaults = tuple(_ShownValue(brief(each)) for each in function.__defaults__ or ())
    bare = types.FunctionType(function.__code__, {}, None, defaults, function.__closure__)
    bare.__kwdefaults__ = {name: _ShownValue(brief(each)) for name, each in (function.__kwdefaults__ or {}).items()}
    return f"{'async ' if inspect.iscoroutinefunction(bare) else ''}{function.__name__}{inspect.signature(bare)}"


def count(number: int, noun: str, before: Extent | None = None) -> str:
    was = f" (was {before.length:,})" if before and before.length != number else ""
    return f"{number:,} {noun}{'' if number == 1 else 's'}{was}"


def _listed(items: Iterable[str], total: int, room: int) -> str:
    shown: list[str] = []
    for item in items:
        room -= len(item) + 2
        if shown and room < 0:
            break
        shown.append(item)
    if total > len(shown):
        shown.append(f"... {total - len(shown):,} more")
    return ", ".join(shown)


def cut(text: str, room: int) -> str:
    """Shortens text, and makes its lone surrogates fit to send."""
    text = str.encode(str.__getitem__(text, slice(room + 1)), errors="replace").decode()
    return text if len(text) <= room else text[: room - 3] + "..."
