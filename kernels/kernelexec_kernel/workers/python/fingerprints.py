"""A number that changes when a value's content does, at a bounded cost and without running the user's code."""

from __future__ import annotations

import collections
import functools
import itertools
import types
import zlib
from collections.abc import Sequence
from typing import Any

from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.introspection import (
    attributes,
    base_among,
    class_attribute,
    for_type,
    library_class,
    package_of,
)
from kernelexec_kernel.workers.python.summaries import CONTAINERS

_MOST_OBJECTS = 300
_MOST_ITEMS = 10_000
_MOST_BYTES = 2**20
_DEEPEST = 12
SAMPLES = 64
_ATOMS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes, range)))


class Fingerprint:
    """Holds no reference to the value, not even a weak one, which would make `ndarray.resize` refuse."""

    def __init__(self, value: Any, namespace: dict[str, Any]) -> None:
        self.complete = True
        """This says whether all of the content went into `digest`."""
        self.reached: set[int] = set()
        """These are the ids of the mutable objects inside the value."""
        self.owner: int | None = None
        """If the value is a view, this is the id of the array that a write to it changes."""
        self.code: list[types.CodeType] = []
        """This is the code of the functions and methods inside the value that cells defined."""
        self._visited: set[int] = set()
        self._namespace = namespace
        self.objects_left, self.items_left, self.bytes_left = _MOST_OBJECTS, _MOST_ITEMS, _MOST_BYTES
        self._depth = 0
        self.digest = self.visit(value)

    @property
    def cost(self) -> int:
        """Returns the work done so far, in objects visited or their like in time."""
        items, size = _MOST_ITEMS - self.items_left, _MOST_BYTES - self.bytes_left
        return _MOST_OBJECTS - self.objects_left + items // 100 + size // 10**4

    def visit(self, value: Any) -> int:
        kind = type(value)
        if id(kind) in _ATOMS:
            large = kind in (str, bytes) and len(value) > _MOST_BYTES
            return hash((id(kind), len(value), self.sample(value)) if large else (id(kind), value, value == -1))
        if self.objects_left <= 0 or self._depth >= _DEEPEST:
            self.complete = False
            return id(kind)
        self.objects_left -= 1
        self._depth += 1
        try:
            return hash((id(kind), self._content(value)))
        except Exception:  # A half-built object, or one that a thread is changing.
            self.complete = False
            return id(kind)
        finally:
            self._depth -= 1

    def _content(self, value: Any) -> object:
        if id(value) in self._visited:
            return None
        self._visited.add(id(value))
        self.reached.add(id(value))
        if base := base_among(value, CONTAINERS):
            return self._container(value, base), None if base is type(value) else self._instance(value)
        if base := base_among(value, [bytearray]) or library_class(value, "array", "array"):
            with memoryview(value) as view, view.cast("B") as flat:
                return self.buffer(flat)
        if type(value) is types.FunctionType:
            return self._function(value)
        if base := base_among(value, (types.MethodType, staticmethod, classmethod)):
            return self.each([base.__dict__["__func__"].__get__(value), base is types.MethodType and value.__self__])
        if type(value) is functools.partial:
            return self.each([value.func, *value.args, *value.keywords.values()])
        if type(value) is property:
            return self.each([value.fget, value.fset])
        if base_among(value, [type]):
            return self._class(value)
        if base_among(value, [types.ModuleType]):
            return None
        if read := for_type(library.known.fingerprints, type(value)):
            return read(self, value)
        return self._instance(value)

    def note_owner(self, owner: object) -> None:
        """The value that is being visited is a view of another."""
        self.reached.add(id(owner))
        if self._depth == 1:
            self.owner = id(owner)

    def sample(self, values: Any) -> Any:
        """Returns evenly spaced items, ending with the last."""
        self.complete = False
        step = len(values) // SAMPLES | 1
        return values[(len(values) - 1) % step :: step]

    def each(self, items: Sequence[Any]) -> int:
        if _ATOMS.issuperset(map(id, map(type, items))):
            return hash((tuple(items), tuple(map(id, items))))  # The ids tell 1 from 1.0, and -1 from -2.
        room = max(self.objects_left, 0) + SAMPLES
        if len(items) > room:
            self.complete = False
        return hash((tuple(map(id, items)), tuple(map(self.visit, items[:room]))))

    def _container(self, value: Any, base: Any) -> object:
        length = base.__len__(value)
        most = length if length <= self.items_left else SAMPLES
        self.items_left -= min(most, length)
        self.complete &= length <= most
        if base in (list, tuple):
            step = 1 if length <= most else length // most
            return length, self.each(base.__getitem__(value, slice((length - 1) % step, None, step)))
        parts: list[Any] = [dict.keys(value), dict.values(value)] if base is dict else [base.__iter__(value)]
        if base_among(value, [collections.OrderedDict]) and _ATOMS.issuperset(
            map(id, map(type, itertools.islice(parts[0], most)))
        ):
            parts.append(collections.OrderedDict.__iter__(value) if length <= most else ())
        return length, *(self.each(list(itertools.islice(part, most))) for part in parts)

    def buffer(self, view: memoryview) -> object:
        data = (view if len(view) <= max(self.bytes_left, SAMPLES) else self.sample(view)).tobytes()
        self.bytes_left -= len(data)
        return len(view), zlib.crc32(data)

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
            self.visit(each)
        return id(function.__code__)

    def _class(self, kind: type) -> object:
        own = [each for each in class_attribute(kind, "__mro__") if package_of(each) == "__main__"]
        members = [pair for each in own for pair in class_attribute(each, "__dict__").items()]
        # Python adds entries such as `__slotnames__` to a class that is only used.
        return self.each([each for name, each in members if name[:2] != "__" or type(each) is types.FunctionType])

    def _instance(self, value: Any) -> object:
        kind = type(value)
        stored = attributes(value)
        if package_of(kind) == "__main__":
            self.visit(kind)
        else:  # A library's private attributes are often caches, which reading fills.
            self.visit(stored.get("__wrapped__"))
            stored = {name: each for name, each in stored.items() if not name.startswith("_")}
            self.complete &= base_among(value, CONTAINERS) is not None
        for base in class_attribute(kind, "__mro__"):
            members = class_attribute(base, "__dict__")
            stored = {name: each for name, each in stored.items() if not _is_cached(members.get(name))}
        return tuple(stored), self.each(list(stored.values()))


def _is_cached(member: Any) -> bool:
    return type(member) is functools.cached_property
