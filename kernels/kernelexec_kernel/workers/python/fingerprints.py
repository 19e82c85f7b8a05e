"""A number that changes when a value's content does, at a bounded cost and without running the user's code."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import types
import zlib
from collections.abc import Sequence
from typing import Any

from kernelexec_kernel.workers.python.summaries import (
    CONTAINERS,
    attributes,
    base_among,
    class_attribute,
    library_class,
    package_of,
    pandas_manager,
)

_MOST_OBJECTS = 300
_MOST_ITEMS = 10_000
_MOST_BYTES = 2**20
_MOST_COLUMNS = 64
_DEEPEST = 12
_SAMPLES = 64
_ATOMS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes, range)))
# Where pandas keeps the content of its indexes and extension arrays.
_PANDAS_PARTS = ("_data", "_mask", "_pa_array", "_range", "_codes", "_name", "_names", "_left", "_right")


class Fingerprint:
    """Holds no reference to the value, not even a weak one, which would make `ndarray.resize` refuse."""

    def __init__(self, value: Any, namespace: dict[str, Any]) -> None:
        self.complete = True
        """This says whether all of the content went into `digest`."""
        self.reached: set[int] = set()
        """These are the ids of the mutable objects inside the value."""
        self.code: list[types.CodeType] = []
        """This is the code of the functions and methods inside the value that cells defined."""
        self._namespace = namespace
        self._objects, self._items, self._bytes = _MOST_OBJECTS, _MOST_ITEMS, _MOST_BYTES
        self._depth = 0
        self.digest = self._visit(value)

    @property
    def cost(self) -> int:
        """Returns the work done so far, in objects visited or their like in time."""
        return _MOST_OBJECTS - self._objects + (_MOST_ITEMS - self._items) // 100 + (_MOST_BYTES - self._bytes) // 10**4

    def _visit(self, value: Any) -> int:
        kind = type(value)
        if id(kind) in _ATOMS:
            large = kind in (str, bytes) and len(value) > _MOST_BYTES
            return hash((id(kind), len(value), self._sample(value)) if large else (id(kind), value, value == -1))
        if self._objects <= 0 or self._depth >= _DEEPEST:
            self.complete = False
            return id(kind)
        self._objects -= 1
        self._depth += 1
        try:
            return hash((id(kind), self._content(value)))
        except Exception:  # A half-built object, or one that a thread is changing.
            self.complete = False
            return id(kind)
        finally:
            self._depth -= 1

    def _content(self, value: Any) -> object:
        if base := library_class(value, "numpy", "ndarray"):
            if (owner := base.base.__get__(value)) is not None:
                self.reached.add(id(owner))
            self.reached.add(id(value))
            return self._array(base.view(value, base))
        if id(value) in self.reached:
            return None
        self.reached.add(id(value))
        if base := base_among(value, CONTAINERS):
            return self._container(value, base), None if base is type(value) else self._instance(value)
        if (manager := pandas_manager(value)) is not None:
            return self._pandas(manager)
        if base := base_among(value, [bytearray]) or library_class(value, "array", "array"):
            with memoryview(value) as view, view.cast("B") as flat:
                return self._buffer(flat)
        if type(value) is types.FunctionType:
            return self._function(value)
        if base := base_among(value, (types.MethodType, staticmethod, classmethod)):
            return self._each([base.__dict__["__func__"].__get__(value), base is types.MethodType and value.__self__])
        if type(value) is functools.partial:
            return self._each([value.func, *value.args, *value.keywords.values()])
        if type(value) is property:
            return self._each([value.fget, value.fset])
        if base_among(value, [type]):
            return self._class(value)
        if base_among(value, [types.ModuleType]):
            return None
        if library_class(value, "polars", "DataFrame", "Series") is type(value):
            self.complete = False  # To hash the rows would start Polars' threads, which a snapshot cannot keep.
            return value.shape, str(value.schema if len(value.shape) == 2 else value.dtype)
        if package_of(type(value)) == "numpy" and library_class(value, "numpy", "generic"):
            return value.tobytes()
        return self._instance(value)

    def _sample(self, values: Any) -> Any:
        """Returns evenly spaced items, ending with the last."""
        self.complete = False
        step = len(values) // _SAMPLES | 1
        return values[(len(values) - 1) % step :: step]

    def _each(self, items: Sequence[Any]) -> int:
        if _ATOMS.issuperset(map(id, map(type, items))):
            return hash((tuple(items), tuple(map(id, items))))  # The ids tell 1 from 1.0, and -1 from -2.
        room = max(self._objects, 0) + _SAMPLES
        if len(items) > room:
            self.complete = False
        return hash((tuple(map(id, items)), tuple(map(self._visit, items[:room]))))

    def _container(self, value: Any, base: Any) -> object:
        length = base.__len__(value)
        most = length if length <= self._items else _SAMPLES
        self._items -= min(most, length)
        self.complete &= length <= most
        if base in (list, tuple):
            step = 1 if length <= most else length // most
            return length, self._each(base.__getitem__(value, slice((length - 1) % step, None, step)))
        parts: list[Any] = [dict.keys(value), dict.values(value)] if base is dict else [base.__iter__(value)]
        if base_among(value, [collections.OrderedDict]) and _ATOMS.issuperset(
            map(id, map(type, itertools.islice(parts[0], most)))
        ):
            parts.append(collections.OrderedDict.__iter__(value) if length <= most else ())
        return length, *(self._each(list(itertools.islice(part, most))) for part in parts)

    def _buffer(self, view: memoryview) -> object:
        data = (view if len(view) <= max(self._bytes, _SAMPLES) else self._sample(view)).tobytes()
        self._bytes -= len(data)
        return len(view), zlib.crc32(data)

    def _array(self, array: Any, whole: bool = True) -> object:
        holds_objects = array.dtype.hasobject
        fits = array.size <= self._items if holds_objects else array.nbytes <= self._bytes
        part = array if (whole and fits) or array.size <= _SAMPLES else self._sample(array.flat)
        if array.dtype.kind in "OT":
            self._items -= part.size
            items = part.ravel().tolist()
            content = self._each(items) if array.dtype.kind == "O" else hash(tuple(map(str, items)))
        else:
            self._bytes -= part.nbytes
            content = zlib.crc32(part.tobytes())
        return array.shape, array.dtype.str, content

    def _pandas(self, manager: Any) -> object:
        """Fingerprints a frame column by column, because merely reading it can regroup its blocks."""
        shape = tuple(map(len, manager.axes))
        if len(shape) == 1:
            columns = [manager.blocks[0].values]
        else:
            numbers = range(shape[0])
            columns = list(map(manager.iget_values, numbers if shape[0] <= _MOST_COLUMNS else self._sample(numbers)))
        whole = shape[-1] * len(columns) * 8 <= self._bytes
        self._objects -= len(columns) // 4
        return shape, *(self._column(each, whole) for each in (*manager.axes, *columns))

    def _column(self, values: Any, whole: bool) -> object:
        if type(values) is sys.modules["numpy"].ndarray:
            return self._array(values, whole)
        package = package_of(type(values))
        if package == "pyarrow":
            chunks = map(values.chunk, range(min(values.num_chunks, 8)))
            self.complete &= values.num_chunks <= 8
            views = [memoryview(each) for chunk in chunks for each in chunk.buffers() if each and each.size]
            return tuple(self._buffer(each if whole else self._sample(each)) for each in views)
        if package != "pandas" or base_among(values, [list]):
            items = values if base_among(values, [list]) else None
            return self._visit(values) if items is None else tuple(self._column(each, whole) for each in items)
        stored = getattr(values, "__dict__", {})
        parts = [stored[name] for name in _PANDAS_PARTS if stored.get(name) is not None]
        if hasattr(type(values), "_ndarray"):
            parts.append(values._ndarray)
            parts.append(str(values.dtype))
        if library_class(values, "pandas", "Categorical"):
            parts += [values.categories, values.ordered]
        self.complete &= bool(parts)
        return id(type(values)), *(self._column(each, whole) for each in parts)

    def _function(self, function: Any) -> object:
        inner = [function.__dict__.get("__wrapped__")]
        if function.__globals__ is self._namespace:
            self.code.append(function.__code__)
            for cell in function.__closure__ or ():
                try:
                    inner.append(cell.cell_contents)
                except ValueError:
                    continue
        for each in inner:  # For what they reach. A function is not modified by being called.
            self._visit(each)
        return id(function.__code__)

    def _class(self, kind: type) -> object:
        own = [each for each in class_attribute(kind, "__mro__") if package_of(each) == "__main__"]
        members = [pair for each in own for pair in class_attribute(each, "__dict__").items()]
        # Python adds entries such as `__slotnames__` to a class that is only used.
        return self._each([each for name, each in members if name[:2] != "__" or type(each) is types.FunctionType])

    def _instance(self, value: Any) -> object:
        kind = type(value)
        stored = attributes(value)
        if package_of(kind) == "__main__":
            self._visit(kind)
        else:  # A library's private attributes are often caches, which reading fills.
            self._visit(stored.get("__wrapped__"))
            stored = {name: each for name, each in stored.items() if not name.startswith("_")}
            self.complete &= base_among(value, CONTAINERS) is not None
        for base in class_attribute(kind, "__mro__"):
            members = class_attribute(base, "__dict__")
            stored = {name: each for name, each in stored.items() if not _is_cached(members.get(name))}
        return tuple(stored), self._each(list(stored.values()))


def _is_cached(member: Any) -> bool:
    return type(member) is functools.cached_property
