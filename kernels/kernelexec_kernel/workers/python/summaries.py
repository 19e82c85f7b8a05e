"""Short accounts of values. They run none of the user's code, which could be slow, fail or consume an iterator.

So a value is recognised by its real type, and read through the methods of the library class that it derives from.
"""

from __future__ import annotations

import collections
import inspect
import itertools
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_LONGEST = 600
_MOST_COLUMNS = 20
_MOST_COMPARED_COLUMNS = 2000
_MOST_ITEMS = 5
_PRINTABLE = {
    "builtins": ("bool", "float", "complex", "range"),
    "datetime": ("date", "timedelta"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "pathlib": ("PosixPath", "PurePosixPath"),
    "uuid": ("UUID",),
    "pandas": ("Timedelta", "Period"),
}
_LIBRARIES = ("builtins", "datetime", "zoneinfo", "pytz", "dateutil", "numpy", "pandas")


class Extent(NamedTuple):
    """The size of a value, without a reference to it."""

    length: int
    columns: list[Any] | None = None


def class_attribute(kind: type, name: str) -> Any:
    """Reads `__name__`, `__mro__` and the like past any metaclass."""
    return type.__dict__[name].__get__(kind)


def type_name(value: Any) -> str:
    return cut(class_attribute(type(value), "__name__"), 100)


def package_of(kind: type) -> str:
    module = class_attribute(kind, "__dict__").get("__module__", None) or class_attribute(kind, "__module__")
    return module.partition(".")[0] if type(module) is str else ""


def library_class(value: Any, module: str, *names: str) -> Any:
    """Returns whichever of the module's named classes `value` is an instance of. It imports nothing."""
    members = getattr(sys.modules.get(module), "__dict__", {})
    return base_among(value, [members[name] for name in names if name in members])


def base_among(value: Any, classes: Iterable[Any]) -> Any:
    for base in classes:
        if type.__subclasscheck__(base, type(value)):
            return base
    return None


def attributes(value: Any) -> dict[str, Any]:
    """Returns an instance's own attributes and slots."""
    found: dict[str, Any] = {}
    for kind in class_attribute(type(value), "__mro__"):
        members = class_attribute(kind, "__dict__")
        stored = members.get("__dict__")
        if base_among(stored, (types.GetSetDescriptorType, types.MemberDescriptorType)):
            found.update(itertools.islice(dict.items(stored.__get__(value)), 1000))
        if "__slots__" in members:
            for name, slot in list(members.items()):
                if type(slot) is types.MemberDescriptorType:
                    try:
                        found[name] = slot.__get__(value)
                    except AttributeError:
                        continue
    return {name: each for name, each in found.items() if type(name) is str}


def pandas_manager(value: Any) -> Any:
    """Returns the block manager of a DataFrame or Series.

    Reading through it makes no view for copy-on-write to count.
    """
    return object.__getattribute__(value, "_mgr") if library_class(value, "pandas", "DataFrame", "Series") else None


def extent(value: Any) -> Extent | None:
    try:
        if base := base_among(value, CONTAINERS):
            return Extent(base.__len__(value))
        if found := table(value, _MOST_COMPARED_COLUMNS):
            rows, width, labels, _ = found
            return Extent(rows, labels if width == len(labels) else None)
        manager = pandas_manager(value)
        return None if manager is None else Extent(len(manager.axes[0]))
    except Exception:
        return None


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
    if found := table(value, _MOST_COLUMNS):
        rows, width, labels, dtypes = found
        columns = _listed((f"{cut(label, 30)} {dtype}" for label, dtype in zip(labels, dtypes)), width, 350)
        shape = f"{count(rows, 'row', before)} x {count(width, 'column')}{_column_changes(value, before)}"
        return f"{shape}: {columns}" if width else shape
    if (manager := pandas_manager(value)) is not None:
        return f"{count(len(manager.axes[0]), 'row', before)}, {_dtype(manager.blocks[0].dtype)}"
    if base := library_class(value, "numpy", "ndarray"):
        return f"shape {base.shape.__get__(value)}, {_dtype(base.dtype.__get__(value))}"
    if library_class(value, "pandas", "Index", "Categorical") and package_of(type(value)) == "pandas":
        return f"{count(len(value), 'item')}, {_dtype(value.dtype)}"
    if library_class(value, "polars", "Series") is type(value):
        return f"{count(len(value), 'row')}, {value.dtype}"
    if library_class(value, "pyarrow", "Array", "ChunkedArray") and package_of(type(value)) == "pyarrow":
        return f"{count(len(value), 'item')}, {value.type}"
    if type(value) is types.FunctionType:
        return _signature(value)
    if base_among(value, [type]):
        bases = ", ".join(class_attribute(each, "__name__") for each in class_attribute(value, "__bases__"))
        return f"class {class_attribute(value, '__name__')}({bases})".replace("(object)", "")
    public = {name: each for name, each in attributes(value).items() if not name.startswith("_")}
    return _listed((f"{name}={_brief(each)}" for name, each in public.items()), len(public), 150)


def scalar(value: Any, room: int) -> str | None:
    if base := base_among(value, (str, bytes, bytearray)):
        length = base.__len__(value)
        start = repr(base.__getitem__(value, slice(room)))
        return start if length <= room else f"{start}... ({length:,} {'characters' if base is str else 'bytes'})"
    if type(value) is int:
        return repr(value) if value.bit_length() <= 256 else f"{value.bit_length():,} bits"
    if base_among(value, (*CONTAINERS, type)):
        return None
    package = package_of(type(value))
    if (
        value is None
        or library_class(value, package, *_PRINTABLE.get(package, ())) is type(value)
        or (package == "numpy" and library_class(value, "numpy", "number", "bool_", "datetime64"))
        or (
            package in _LIBRARIES
            and library_class(value, "datetime", "datetime", "time")
            and package_of(type(value.tzinfo)) in _LIBRARIES
        )
    ):
        return cut(str(value), room)
    return None


def _brief(value: Any) -> str:
    return scalar(value, 24) or f"<{type_name(value)}>"


def _container(value: Any, base: Any, before: Extent | None) -> str:
    length = base.__len__(value)
    if base is dict:
        pairs = list(itertools.islice(dict.items(value), _MOST_ITEMS))
        items = [f"{_brief(key)}: {_brief(each)}" for key, each in pairs]
    else:
        items = [_brief(each) for each in list(itertools.islice(base.__iter__(value), _MOST_ITEMS))]
    return count(length, "item", before) + (f": {_listed(items, length, 200)}" if length else "")


def table(value: Any, most: int) -> tuple[int, int, list[str], Iterable[str]] | None:
    """Returns the numbers of rows and columns, and the first columns' labels and (lazily) dtypes."""
    if library_class(value, "pandas", "DataFrame"):
        manager = pandas_manager(value)
        columns, index = manager.axes
        labels = [each if type(each) is str else _label(each) for each in _first(columns, most)]
        dtypes = (_dtype(manager.blocks[number].dtype) for number in manager.blknos[:most])
        return len(index), len(columns), labels, dtypes
    if base := library_class(value, "polars", "DataFrame"):
        rows, width = base.shape.__get__(value)
        return rows, width, base.columns.__get__(value)[:most], map(str, base.dtypes.__get__(value))
    if library_class(value, "pyarrow", "Table", "RecordBatch") is type(value):
        schema = value.schema
        return value.num_rows, len(schema), schema.names[:most], (str(field.type) for field in schema)
    return None


def _first(index: Any, most: int) -> Any:
    return (index if len(index) <= most else index[:most]).tolist()


def _label(label: Any) -> str:
    return f"({', '.join(map(_brief, label[:_MOST_ITEMS]))})" if type(label) is tuple else _brief(label)


def _dtype(dtype: Any) -> str:
    return str(dtype.name) if package_of(type(dtype)) in _LIBRARIES else type_name(dtype)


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


class _Shown(str):
    """Stands in for a default value, whose own `repr` may be the user's code."""

    __repr__ = str.__str__


def _signature(function: Any) -> str:
    for _ in range(10):
        if type(inner := function.__dict__.get("__wrapped__")) is types.FunctionType:
            function = inner
    defaults = tuple(_Shown(_brief(each)) for each in function.__defaults__ or ())
    bare = types.FunctionType(function.__code__, {}, None, defaults, function.__closure__)
    bare.__kwdefaults__ = {name: _Shown(_brief(each)) for name, each in (function.__kwdefaults__ or {}).items()}
    return f"{'async ' * inspect.iscoroutinefunction(bare)}{function.__name__}{inspect.signature(bare)}"


def count(number: int, noun: str, before: Extent | None = None) -> str:
    was = f" (was {before.length:,})" if before and before.length != number else ""
    return f"{number:,} {noun}{'s' * (number != 1)}{was}"


def _listed(items: Iterable[str], total: int, room: int) -> str:
    shown: list[str] = []
    for item in items:
        room -= len(item) + 2
        if shown and room < 0:
            break
        shown.append(item)
    return ", ".join(shown + [f"... {total - len(shown):,} more"] * (total > len(shown)))


def cut(text: str, room: int) -> str:
    """Shortens text, and makes its lone surrogates fit to send."""
    text = str.encode(str.__getitem__(text, slice(room + 1)), errors="replace").decode()
    return text if len(text) <= room else text[: room - 3] + "..."
