"""cloudpickle, adjusted for a whole namespace that lives on after loading."""

from __future__ import annotations

import enum
import sys
import types
from typing import Any

import cloudpickle

from kernelexec_kernel.workers.folders import portable
from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.introspection import package_of, type_key
from kernelexec_kernel.workers.python.saving import library_changes, rebuild, statefile
from kernelexec_kernel.workers.python.saving.reducers import Reducer, Reducers, files, iterators, objects, sqlite

_FUNCTION_PARTS = ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "annotations", "dict")
_LONGEST_PATH = 4096
# A copy of one of these would be cut off from the process.
_SINGLETONS = {
    "sys": ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__"),
    "os": ("environ",),
    "random": ("_inst",),
    "dataclasses": ("MISSING",),
}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles values so that the functions among them use the namespace into which they are loaded."""

    def __init__(self, file: Any, namespace: dict[str, Any]) -> None:
        super().__init__(file, protocol=5)
        self.memo = {id(namespace): (0, namespace)}  # As the preamble leaves it.
        self.seen: dict[Any, Any] = {}
        self._namespace = namespace
        self._reducers: dict[int, Reducer | None] = {}
        self._exact, self._inherited = self._tables()
        listed = library.in_use(_SINGLETONS | library.known.singletons)
        homes = [(module, name) for module, names in listed for name in names]
        homes += [(library_changes.library_home(name, value), name) for name, value in list(namespace.items())]
        self._singletons = {
            id(vars(module)[name]): (getattr, (module, name))
            for module, name in homes
            if name in getattr(module, "__dict__", ())
        }

    def note(self, difference: str) -> None:
        """Does nothing, since a single value is expected to come back as a copy."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._singletons:
            return self._singletons[id(value)]
        if kind is types.FunctionType:
            return self._function(value)
        if id(kind) not in self._reducers:  # By id, since a cell's metaclass may not be hashable.
            self._reducers[id(kind)] = self._find_reducer(kind)
        if reducer := self._reducers[id(kind)]:
            return reducer(self, value)
        reduced = super().reducer_override(value)
        if issubclass(kind, enum.EnumMeta) and reduced is not NotImplemented:
            # cloudpickle leaves out what an enum's `__init__` gave its members.
            members = {
                name: {key: each for key, each in vars(member).items() if not key.endswith("_")}
                for name, member in value.__members__.items()
            }
            return (*reduced[:2], (reduced[5], reduced[2], members), None, None, rebuild.enum_setstate)
        return reduced

    def _tables(self) -> tuple[Reducers, Reducers]:
        """Returns the reducers for exact types, and those that serve subclasses too."""
        return objects.EXACT | iterators.EXACT, objects.INHERITED | library.known.plain_reducers

    def _find_reducer(self, kind: type) -> Reducer | None:
        inherited = (self._inherited.get(key(base)) for base in kind.__mro__ for key in (type_key, package_of))
        listed = self._exact.get(type_key(kind)) or next(filter(None, inherited), None)
        return listed or (objects.forwarding_object if objects.forwards_attributes(kind) else None)

    def _function(self, function: Any) -> Any:
        """Reduces a function so that it shares its globals and its closure.

        cloudpickle would give it private copies.
        """
        home = function.__globals__
        if home is not self._namespace:
            reduced = super().reducer_override(function)
            home = sys.modules.get(home.get("__name__"))
            if reduced is NotImplemented or getattr(home, "__dict__", None) is not function.__globals__:
                return reduced
        parts = {f"__{part}__": getattr(function, f"__{part}__") for part in _FUNCTION_PARTS}
        return rebuild.function, (function.__code__, home, function.__closure__), parts, None, None, rebuild.setstate


class StatePickler(Pickler):
    """Pickles one variable after another into a state file, with one memo for all of them."""

    def __init__(self, file: statefile.StateWriter, namespace: dict[str, Any]) -> None:
        super().__init__(file, namespace)
        self.file = file
        self.differences: list[str] = []
        self.folders: dict[str, list[str]] = {}
        """This has each variable with a path inside it that loading cannot update, and the folders of those paths."""
        self._variable = ""

    def _tables(self) -> tuple[Reducers, Reducers]:
        exact, inherited = super()._tables()
        return (
            exact | objects.FOR_SAVES | files.EXACT | sqlite.EXACT | library.known.reducers,
            inherited | files.INHERITED | library.known.inherited_reducers,
        )

    def dump_variable(self, name: str, value: Any) -> None:
        """Writes the next pickle."""
        self._variable = name
        if type(value) is str and len(value) < _LONGEST_PATH and "\0" not in value and portable(value) != value:
            value = _Made(rebuild.path, str, portable(value))  # The pickler has no hook for strings.
        with self.file.apart():
            self.dump(value)
        if self.file.folders_named:
            self.folders[name] = sorted(self.file.folders_named)
            self.file.folders_named.clear()

    def note(self, difference: str) -> None:
        """Records a way in which the variable that is being pickled will come back changed."""
        self.differences.append(f"`{self._variable}` {difference}.")


class _Made:
    """Loads as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call
