"""cloudpickle, adjusted for a whole namespace that lives on after loading."""

from __future__ import annotations

import contextlib
import enum
import functools
import io
import marshal
import pickle
import sys
import types
from typing import Any

import cloudpickle

from kernelexec_kernel.workers.python.saving import process, rebuild

_FUNCTION_PARTS = ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "annotations", "dict")
# A copy of one of these would be cut off from the process.
_SINGLETONS = {
    "sys": ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__"),
    "os": ("environ",),
    "random": ("_inst",),
    "dataclasses": ("MISSING",),
    "numpy.random.mtrand": ("_rand",),
    "matplotlib": ("rcParams",),
}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, sink: Any, namespace: dict[str, Any]) -> None:
        super().__init__(sink, protocol=5)
        self.memo = {id(namespace): (0, namespace)}  # As the preamble leaves it.
        self._namespace = namespace
        self._singletons = {
            id(vars(sys.modules[module])[name]): (getattr, (sys.modules[module], name))
            for module, names in _SINGLETONS.items()
            for name in names
            if name in getattr(sys.modules.get(module), "__dict__", ())
        }

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._singletons:
            return self._singletons[id(value)]
        if kind is types.FunctionType:
            return self._function(value)
        special = _REDUCERS.get((str(kind.__module__).partition(".")[0], kind.__name__))
        if special:
            return special(value)
        if issubclass(kind, io.IOBase) and not issubclass(kind, (io.StringIO, io.BytesIO)):
            if value.closed:
                return rebuild.closed_file, ()
            raise pickle.PicklingError("an open file cannot be saved")
        reduced = super().reducer_override(value)
        if issubclass(kind, enum.EnumMeta) and reduced is not NotImplemented:
            # cloudpickle leaves out what an enum's `__init__` gave its members.
            members = {
                name: {key: each for key, each in vars(member).items() if not key.endswith("_")}
                for name, member in value.__members__.items()
            }
            return (*reduced[:2], (reduced[5], reduced[2], members), None, None, rebuild.enum_setstate)
        return reduced

    def _function(self, function: Any) -> Any:
        """cloudpickle would give it a private copy of its globals and of its closure."""
        home = function.__globals__
        if home is not self._namespace:
            reduced = super().reducer_override(function)
            home = sys.modules.get(home.get("__name__"))
            if reduced is NotImplemented or getattr(home, "__dict__", None) is not function.__globals__:
                return reduced
        parts = {f"__{part}__": getattr(function, f"__{part}__") for part in _FUNCTION_PARTS}
        return rebuild.function, (function.__code__, home, function.__closure__), parts, None, None, rebuild.setstate


def _cell(cell: Any) -> Any:
    contents = {}
    with contextlib.suppress(ValueError):
        contents["cell_contents"] = cell.cell_contents
    return rebuild.cell, (), contents, None, None, rebuild.setstate


def _cached(function: Any) -> Any:
    module = getattr(function, "__module__", "__main__")
    if module != "__main__" and getattr(sys.modules.get(module), function.__qualname__, None) is function:
        return NotImplemented
    attributes = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    return rebuild.cached, (function.__wrapped__, function.cache_parameters()), attributes


def _connection(connection: Any) -> Any:
    if type(connection).__module__ != "sqlite3":
        raise pickle.PicklingError("a connection to another process cannot be saved")
    cursor = connection.cursor()
    cursor.row_factory = None
    (_, _, path), *others = cursor.execute("PRAGMA database_list").fetchall()
    if any(name != "temp" for _, name, _ in others) or cursor.execute("SELECT 1 FROM sqlite_temp_master").fetchall():
        raise pickle.PicklingError("the connection has attached databases or temporary tables")
    if path and connection.in_transaction:
        raise pickle.PicklingError("the connection had uncommitted changes")
    content: bytes | str = ""
    if not path and cursor.execute("PRAGMA page_count").fetchall()[0][0]:
        content = connection.serialize() if hasattr(connection, "serialize") else "\n".join(connection.iterdump())
    arguments = (process.portable(path), content, cursor.execute("PRAGMA foreign_keys").fetchall()[0][0])
    attributes = {name: getattr(connection, name) for name in ("row_factory", "text_factory", "isolation_level")}
    return rebuild.database, arguments, attributes, None, None, rebuild.setstate


def _polars_series(series: Any) -> Any:
    """Polars' own pickling waits for its thread pool, which a forked process does not have."""
    polars = sys.modules["polars"]
    if series.dtype == polars.Object:
        return polars.Series, (series.name, series.to_list(), polars.Object)
    return rebuild.polars_series, (series.name, [chunk.to_arrow() for chunk in series.get_chunks()], series.dtype)


_REDUCERS: dict[tuple[str, str], Any] = {
    ("builtins", "cell"): _cell,
    # cloudpickle would drop the file name, by which tracebacks find the cell.
    ("builtins", "code"): lambda code: (marshal.loads, (marshal.dumps(code),)),
    ("functools", "_lru_cache_wrapper"): _cached,
    ("functools", "cached_property"): lambda it: (functools.cached_property, (it.func,), {"attrname": it.attrname}),
    ("typing", "NewType"): lambda it: (type(it), (it.__name__, it.__supertype__), vars(it)),
    ("sqlite3", "Connection"): _connection,
    ("multiprocessing", "Connection"): _connection,
    ("polars", "Series"): _polars_series,
    ("polars", "DataFrame"): lambda frame: (type(frame), (frame.get_columns(),)),
}
