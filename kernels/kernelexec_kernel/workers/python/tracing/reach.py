"""What a value leads to: the mutable objects that it may share with others, and the session's own functions."""

from __future__ import annotations

import collections
import enum
import functools
import gc
import itertools
import pathlib
import types
from collections.abc import Callable, Iterable
from typing import Any

from kernelexec_kernel.workers.python import library, own_modules, tracebacks
from kernelexec_kernel.workers.python.introspection import class_attribute, for_type, package_of

_MOST_OBJECTS = 2000
_MOST_ITEMS = 500
_MOST_TEXTS = 200
_ATOMS = frozenset(map(id, (type(None), bool, int, float, complex, bytes, range, slice, type(...))))
_CONTAINERS = (list, dict, set, tuple, frozenset, collections.deque)
_FIXED_PACKAGES = frozenset(
    {"datetime", "decimal", "fractions", "re", "uuid", "zoneinfo", "dateutil", "pytz", "typing"}
)
_WRAPPERS = (types.CellType, types.MethodType, functools.partial, staticmethod, classmethod, property)


class Reach:
    """Holds no reference to the value. It runs none of the user's code, and its cost is bounded."""

    def __init__(self, value: object, namespace: dict[str, Any]) -> None:
        self.objects: set[int] = set()
        """These are the ids of the mutable objects in the value."""
        self.buffers: set[int] = set()
        """These arrays hold a table's data. Tables copy on write, so they matter only to an array that views one."""
        self.code: list[types.CodeType] = []
        self.texts: list[str] = []
        self.is_opaque = False
        """This says that using the value may change it in a way that nothing shows, as with an iterator."""
        self.is_partial = False
        """This says that it has mutable items which were not all looked at."""
        self._namespace = namespace
        self._visited = {id(namespace)}
        waiting = collections.deque([value])
        while waiting and len(self._visited) < _MOST_OBJECTS:
            each = waiting.popleft()
            if type(each) is str:
                if len(self.texts) < _MOST_TEXTS:
                    self.texts.append(each)
            elif id(type(each)) not in _ATOMS and id(each) not in self._visited:
                self._visited.add(id(each))
                try:
                    waiting += _reader(type(each))(self, each)
                except Exception:  # A half-built object, or one that a thread is changing.
                    self.is_opaque = True
        if waiting and not self.is_opaque:
            self.is_partial = True
        self.is_opaque |= self.is_partial

    def shares_with(self, other: Reach) -> bool:
        if (self.is_partial and other.objects) or (other.is_partial and self.objects):
            return True
        return bool(self.objects & other.objects or self.objects & other.buffers or self.buffers & other.objects)

    def nothing(self, value: object) -> Iterable[object]:
        return ()

    def leaf(self, value: object) -> Iterable[object]:
        """Reads a mutable value that holds no other, and whose changes show."""
        self.objects.add(id(value))
        return ()

    def hidden(self, value: object) -> Iterable[object]:
        """Reads a mutable value that holds no other, and whose changes may not show."""
        self.is_opaque = True
        return self.leaf(value)

    def _path(self, value: Any) -> Iterable[object]:
        return [pathlib.PurePath.__str__(value)]

    def _container(self, value: Any) -> Iterable[object]:
        base: Any = next(each for each in _CONTAINERS if issubclass(type(value), each))
        if base not in (tuple, frozenset):
            self.objects.add(id(value))
        if base.__len__(value) <= _MOST_ITEMS:
            return gc.get_referents(value) if base is not dict else [*gc.get_referents(value), *dict.values(value)]
        items = list(itertools.islice(dict.values(value) if base is dict else base.__iter__(value), _MOST_ITEMS // 10))
        if base is list:
            items += list.__getitem__(value, slice(None, None, -list.__len__(value) // 50))
        self.is_partial |= any(Reach(each, self._namespace).objects for each in items[:5] + items[-60::6])
        return items

    def _function(self, function: Any) -> Iterable[object]:
        inner = [function.__closure__, function.__defaults__, function.__kwdefaults__, *vars(function).values()]
        if function.__globals__ is self._namespace:
            self.code.append(function.__code__)
            self.objects.add(id(function))
            # A call can change what a function holds, and no fingerprint counts that.
            self.is_opaque |= bool(function.__closure__) or any(map(_is_mutable, function.__defaults__ or ()))
            return inner
        if own_modules.is_own(str(function.__module__)):
            return self.hidden(function.__globals__)
        return [vars(function).get("__wrapped__")]

    def _module(self, module: Any) -> Iterable[object]:
        members = types.ModuleType.__getattribute__(module, "__dict__")
        return self.hidden(members) if own_modules.is_own(str(members.get("__name__"))) else ()

    def _class(self, kind: type) -> Iterable[object]:
        if package_of(kind) != "__main__":
            return ()
        self.objects.add(id(kind))
        members = class_attribute(kind, "__dict__").items()
        own = (each for name, each in members if name[:2] != "__" or type(each) is types.FunctionType)
        return [*class_attribute(kind, "__bases__"), *own]

    def _builtin(self, function: Any) -> Iterable[object]:
        return [function.__self__]

    def _code(self, code: Any) -> Iterable[object]:
        if tracebacks.is_cell(code.co_filename):
            self.code.append(code)
        return ()

    def _own_instance(self, value: object) -> Iterable[object]:
        self.objects.add(id(value))
        return [type(value), *gc.get_referents(value)]

    def _other(self, value: object) -> Iterable[object]:
        self.hidden(value)
        code = [value.gi_code] if type(value) is types.GeneratorType else []
        # A library's objects lead on to its globals, which all of them would seem to share.
        return [*code, *(it for it in gc.get_referents(value) if not (type(it) is dict and "__builtins__" in it))]


def _is_mutable(value: object) -> bool:
    return id(type(value)) not in _ATOMS and id(type(value)) not in (id(str), id(tuple))


_Read = Callable[[Reach, Any], Iterable[object]]
_readers: dict[int, tuple[type, _Read]] = {}


def _reader(kind: type) -> _Read:
    if id(kind) not in _readers:  # By id, since a metaclass may define hashing.
        if len(_readers) > _MOST_OBJECTS:
            _readers.clear()
        _readers[id(kind)] = kind, _choose_reader(kind)
    return _readers[id(kind)][1]


def _choose_reader(kind: type) -> _Read:
    package, known = package_of(kind), library.known.contents
    if read := for_type(known, kind) or known.get(package):
        return read
    by_base: list[tuple[Any, _Read]] = [
        (_CONTAINERS, Reach._container),
        (type, Reach._class),
        (types.FunctionType, Reach._function),
        (types.ModuleType, Reach._module),
        (types.BuiltinFunctionType, Reach._builtin),
        (types.CodeType, Reach._code),
        (pathlib.PurePath, Reach._path),
        ((enum.Enum, str, int, float, types.FrameType), Reach.nothing),
        (bytearray, Reach.leaf),
        (_WRAPPERS, lambda _, it: gc.get_referents(it)),
    ]
    for base, read in by_base:
        if issubclass(kind, base):
            return read
    if package in _FIXED_PACKAGES:
        return Reach.nothing
    is_own = all(package_of(each) in ("__main__", "abc") or each is object for each in class_attribute(kind, "__mro__"))
    return Reach._own_instance if is_own else Reach._other
