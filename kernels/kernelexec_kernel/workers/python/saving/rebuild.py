"""The functions that saved files call by import path.

They are part of the format: keep this module's path, and each function's name and arguments.
"""

from __future__ import annotations

import array as arrays
import collections
import contextlib
import functools
import importlib
import io
import operator
import os
import pickle
import sys
import tempfile
import types
import warnings
import weakref
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from kernelexec_kernel.workers.folders import located
from kernelexec_kernel.workers.python.compat import random_state
from kernelexec_kernel.workers.python.saving import set_order, statefile, workbooks
from kernelexec_kernel.workers.python.saving.mentions import Place
from kernelexec_kernel.workers.python.saving.statefile import Blob

DUCKDB_SCRATCH = "kernelexec_scratch"


def same(value: Any) -> Any:
    return value


def call(module: str, name: str, /, *arguments: Any, **options: Any) -> Any:
    return operator.attrgetter(name)(importlib.import_module(module))(*arguments, **options)


def call_shell(name: str, *arguments: Any) -> Any:
    return operator.attrgetter(name)(call("IPython", "get_ipython"))(*arguments)


def register_accessor(kind: str, name: str, accessor: Any) -> None:
    call("pandas.api.extensions", f"register_{kind}_accessor", name)(accessor)


def assign(root: Any, path: list[str], key: str, value: Any) -> None:
    """Sets the attribute at the end of `path`, or with a `key` that item of it."""
    if key:
        functools.reduce(getattr, path, root)[key] = value
    else:
        setattr(functools.reduce(getattr, path[:-1], root), path[-1], value)


def warning_filters(filters: list[Any]) -> None:
    warnings.filters[:] = filters  # type: ignore[index]


def with_set_order(value: Any, layouts: list[tuple[Any, set_order.Layout]]) -> Any:
    for target, layout in layouts:
        set_order.arrange(target, layout)
    return value


def put(module: str, steps: Any, is_item: bool, key: Any, value: Any) -> None:
    (operator.setitem if is_item else setattr)(_find(module, steps), key, value)


def refill(module: str, steps: Any, saved: Any, namespace: dict[str, Any]) -> None:
    """Gives a library's container its saved content, and the variables that named it their container."""
    target = _find(module, steps)
    if target is not saved:
        target.clear()
        (target.update if isinstance(target, (dict, set)) else target.extend)(saved)
        namespace.update({name: target for name, value in namespace.items() if value is saved})


def set_and_check(module: str, steps: Any, setter: str, getter: str, value: Any) -> None:
    owner = _find(module, steps)
    with contextlib.suppress(Exception):  # It may refuse to be set twice.
        getattr(owner, setter)(value)
    if getattr(owner, getter)() != value:
        raise ValueError("the library did not take the saved value")


def _find(module: str, steps: Any) -> Any:
    importlib.import_module(module)
    return Place(module, steps).get()


def unseeded_global(module: str) -> None:
    random_state.mark_global_unseeded(module)


def unseeded_setstate(generator: Any, state: Any) -> None:
    generator.setstate(state)
    random_state.mark_unseeded(generator)


def entropy(number: int) -> int:
    return random_state.Entropy(number)


def instance(kind: Any, base: Any) -> Any:
    return (kind if base is BaseException and type(kind.__new__) is types.BuiltinFunctionType else base).__new__(kind)


def container_setstate(target: Any, state: Any) -> None:
    """Uses only the methods of the built-in base class."""
    base, arguments, items, attributes = state
    base.__init__(target, *arguments)
    if base is collections.OrderedDict:
        for key, value in items.items():
            base.__setitem__(target, key, value)
    else:
        (base.update if issubclass(base, (dict, set)) else base.extend)(target, items)
    if attributes is not None:
        object.__setattr__(target, "__dict__", attributes)  # It may be the container itself.


def unpickled(content: Blob) -> Any:
    return pickle.loads(_read(content))


def _read(content: Blob) -> bytearray:
    buffer = bytearray(statefile.size_of(content))
    statefile.current().fill(buffer, content)
    return buffer


def function(code: types.CodeType, home: Any, closure: Any) -> Any:
    return types.FunctionType(code, home if isinstance(home, dict) else vars(home), closure=closure)


def cell() -> Any:
    return types.CellType()


def setstate(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def plain_setstate(target: Any, state: Any) -> None:
    """Does what pickle does for an object that has no `__setstate__`."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        object.__getattribute__(target, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(target, name, value)


def enum_setstate(kind: Any, state: Any) -> None:
    set_class_state, class_state, members = state
    set_class_state(kind, class_state)
    for name, attributes in members.items():
        vars(kind[name]).update(attributes)


def cached(wrapped: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def array(kind: Any, dtype: Any, shape: tuple[int, ...], axes: list[int], content: Blob, writeable: bool) -> Any:
    """Rebuilds an array. `axes` are in the order that they have in memory."""
    import numpy

    if axes in (sorted(axes), sorted(axes, reverse=True)):
        result = numpy.zeros(shape, dtype, "C" if axes == sorted(axes) else "F")
    else:
        result = numpy.zeros([shape[axis] for axis in axes], dtype).transpose(numpy.argsort(axes))
    if content:
        statefile.current().fill(result.transpose(axes).reshape(-1).view("B"), content)
    result.flags.writeable = writeable
    return result if kind is numpy.ndarray else result.view(kind)


def objects_setstate(target: Any, state: Any) -> None:
    """Fills an array of objects in place, since a view of it may exist by now."""
    import numpy

    items, writeable = state
    in_memory_order(target).reshape(-1)[:] = numpy.fromiter(items, object, len(items))
    target.flags.writeable = writeable


def view(root: Any, offset: int, kind: Any, dtype: Any, shape: Any, strides: Any, writeable: bool) -> Any:
    import numpy

    memory = in_memory_order(root).reshape(-1) if isinstance(root, numpy.ndarray) else root
    if dtype.hasobject:
        result = numpy.lib.stride_tricks.as_strided(memory[offset // dtype.itemsize :], shape, strides)
    else:
        memory = memory.view("B") if isinstance(root, numpy.ndarray) else numpy.frombuffer(root, "B")
        result = numpy.ndarray(shape, dtype, memory, offset, strides)
    if kind is not numpy.ndarray:
        result = result.view(kind)
        if kind is type(root):
            result.__array_finalize__(root)  # By this a view of a mapped file learns which file it is.
    if not writeable:
        result.flags.writeable = False
    return result


def memory_axes(value: Any) -> list[int]:
    """Returns an array's axes from the longest stride to the shortest."""
    axes = list(range(value.ndim))
    if value.flags.c_contiguous or value.flags.f_contiguous:
        return axes if value.flags.c_contiguous else axes[::-1]
    return sorted(axes, key=lambda axis: -abs(value.strides[axis]))


def in_memory_order(value: Any) -> Any:
    """Returns a plain view of an array that is C-contiguous if the array has no gaps."""
    return sys.modules["numpy"].asarray(value).transpose(memory_axes(value))


def mapped_array(path: str, mode: str, dtype: Any, offset: int, shape: Any, order: Any) -> Any:
    import numpy

    result = numpy.memmap(located(path), dtype, "r" if mode == "r" else "r+", offset, shape, order)
    result.mode = mode
    return result


def masked_array(data: Any, mask: Any, fill_value: Any, is_hard: bool) -> Any:
    import numpy

    return numpy.ma.MaskedArray(
        data, mask if mask.shape or mask else numpy.ma.nomask, fill_value=fill_value, hard_mask=is_hard
    )


def typed_array(typecode: Any, content: Blob) -> Any:
    result = arrays.array(typecode)
    result.frombytes(bytes(result.itemsize))
    result *= statefile.size_of(content) // result.itemsize
    statefile.current().fill(result, content)
    return result


def frame_setstate(frame: Any, saved: Any) -> None:
    """Marks the blocks that shared their memory, so that pandas copies each before it first writes there."""
    state, shared = saved
    if hasattr(frame, "__setstate__"):
        frame.__setstate__(state)
    with contextlib.suppress(AttributeError, TypeError, IndexError):
        for at in shared:
            frame._mgr.blocks[at].refs.add_reference(_lasting_block())
        return
    frame._mgr = frame.copy()._mgr


@functools.cache
def _lasting_block() -> Any:
    return sys.modules["pandas"].Series([0])._mgr.blocks[0]


def arrow_buffer(content: Blob) -> Any:
    import pyarrow

    return pyarrow.py_buffer(_read(content))


def polars_series(name: str, chunks: list[Any], dtype: Any) -> Any:
    import polars

    return polars.concat([polars.Series(name, chunk).cast(dtype) for chunk in chunks], rechunk=False)


def path(kind: Any, text: str) -> Any:
    return kind(located(text))


def closed_file() -> Any:
    with io.StringIO() as file:
        return file


def raw_file(path: str, name: Any, mode: str, position: int) -> Any:
    def keep_content(path: str, flags: int) -> int:
        return os.open(path, flags & ~(os.O_CREAT | os.O_EXCL | os.O_TRUNC))

    file = io.FileIO(located(path), mode, opener=keep_content)
    file.name = located(name) if isinstance(name, str) else name
    file.seek(position)
    return file


def nameless_file(content: Blob, position: int) -> Any:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    statefile.current().copy(content, file)
    raw = file.detach()
    raw.seek(position)
    return raw


def buffered_file(kind: Any, raw: Any, position: int) -> Any:
    raw.seek(position)
    return kind(raw)


def text_file(buffer: Any, options: Any, position: int) -> Any:
    file = io.TextIOWrapper(buffer, *options)
    file.seek(position)
    return file


def bytes_in_memory(content: Blob, position: int) -> Any:
    file = io.BytesIO()
    statefile.current().copy(content, file)
    file.seek(position)
    return file


def named_temporary_file(file: Any, name: str, delete: bool) -> Any:
    return tempfile._TemporaryFileWrapper(file, located(name), delete and not file.closed)


def temporary_directory(name: str) -> Any:
    directory = tempfile.TemporaryDirectory()
    directory.cleanup()
    directory.name = located(name)
    directory._finalizer = weakref.finalize(directory, int)  # type: ignore[attr-defined]
    return directory


def csv_writer(file: Any, dialect: dict[str, Any]) -> Any:
    return importlib.import_module("csv").writer(file, **dialect)


def unwritten_workbook_setstate(writer: Any, state: dict[str, Any]) -> None:
    vars(writer).update(state)
    workbooks.go_on(writer)


def log_handler(kind: Any) -> Any:
    handler = kind.__new__(kind)
    importlib.import_module("logging").Handler.__init__(handler)  # It makes the lock, and registers the handler.
    return handler


def log_handler_setstate(handler: Any, state: dict[str, Any]) -> None:
    vars(handler).update(state)
    if "baseFilename" in state:
        handler.baseFilename = located(state["baseFilename"])


def database(path: str, content: bytes | str, foreign_keys: int, options: dict[str, Any] | None = None) -> Any:
    """Rebuilds a SQLite connection. Without a path it is in memory, and `content` is its image or an SQL script."""
    import sqlite3

    options = dict(options or {})
    mode = "ro" if options.pop("read_only", False) else "rw"
    connection = sqlite3.connect(_sqlite_uri(path, mode), uri=True, **options)
    if isinstance(content, str):
        connection.executescript(content)
    else:
        image = sqlite3.connect(":memory:")  # A deserialised database cannot grow past 1 GiB, but its copy can.
        image.deserialize(content)
        image.backup(connection)
        image.close()
    connection.execute(f"PRAGMA foreign_keys = {foreign_keys:d}")
    return connection


def sqlite_setstate(connection: Any, state: dict[str, Any]) -> None:
    """Gives a SQLite connection its other databases, each a path or an image, then its temporary objects."""
    for name, source in state["attached"]:
        connection.execute(f"ATTACH ? AS {sql_name(name)}", [_sqlite_uri(source if isinstance(source, str) else "")])
        if isinstance(source, bytes):
            connection.deserialize(source, name=name)
    with connection:
        connection.execute("BEGIN")
        connection.execute("PRAGMA defer_foreign_keys = ON")
        for statement, rows in state["temporary"]:
            if rows is None:
                connection.execute(statement)
            else:
                connection.executemany(statement, rows)
    for name, value in state["pragmas"].items():
        connection.execute(f"PRAGMA {name} = {value:d}")
    setstate(connection, state["attributes"])


def _sqlite_uri(path: str, mode: str = "rw") -> str:
    return f"file:{quote(located(path))}?mode={mode}" if path else ":memory:"


def closed_database(module: str) -> Any:
    connection = importlib.import_module(module).connect(":memory:")
    connection.close()
    return connection


def sqlite_cursor(connection: Any) -> Any:
    with contextlib.suppress(sys.modules["sqlite3"].ProgrammingError):
        return connection.cursor()
    with contextlib.closing(type(connection)(":memory:")) as stand_in:  # The connection has been closed.
        return stand_in.cursor()


def duckdb_default() -> Any:
    default = importlib.import_module("duckdb").default_connection
    return default() if callable(default) else default  # It became a function in DuckDB 1.2.


def duckdb_connection(path: str, read_only: bool, is_default: bool) -> Any:
    duckdb = importlib.import_module("duckdb")
    connection = duckdb.connect(located(path), read_only)
    if is_default:
        duckdb.set_default_connection(connection)
    return connection


def duckdb_setstate(connection: Any, state: dict[str, Any]) -> None:
    """Attaches a DuckDB connection's databases. Each has its path, or its file as a blob if it was in memory."""
    present = {name for (name,) in connection.execute("SELECT database_name FROM duckdb_databases()").fetchall()}
    for name, content, read_only, kind in state["databases"]:
        if name not in present:
            path = located(content) if isinstance(content, str) else ":memory:"
            mode = "READ_ONLY" if read_only else "READ_WRITE"
            connection.execute(f"ATTACH {sql_text(path)} AS {sql_name(name)} (TYPE {sql_name(kind)}, {mode})")
        if content and not isinstance(content, str):
            with _attached(connection, content):
                connection.execute(f"COPY FROM DATABASE {DUCKDB_SCRATCH} TO {sql_name(name)}")
    if "schema" not in state:
        return
    connection.execute(f"USE {'.'.join(map(sql_name, state['schema']))}")
    if state["temporary_tables"]:
        with _attached(connection, state["temporary_rows"]):
            for name, definition in ((sql_name(name), sql) for name, sql in state["temporary_tables"]):
                connection.execute(definition or f"CREATE TEMP TABLE {name} AS FROM {DUCKDB_SCRATCH}.{name} LIMIT 0")
                connection.execute(f"INSERT INTO temp.{name} FROM {DUCKDB_SCRATCH}.{name}")
    for name, value in state["variables"]:
        connection.execute(f"SET VARIABLE {sql_name(name)} = ?", [value])
    for definition in state["temporary_views"]:
        connection.execute(definition)
    for name, value in sorted(state["settings"], key=lambda each: each[0] == "lock_configuration"):
        connection.execute(f"SET {sql_name(name)} = {sql_text(value)}")


@contextlib.contextmanager
def _attached(connection: Any, content: Blob) -> Iterator[None]:
    path = f"{statefile.current().scratch}.duckdb"
    with open(path, "wb") as file:
        statefile.current().copy(content, file)
    try:
        connection.execute(f"ATTACH {sql_text(path)} AS {DUCKDB_SCRATCH} (TYPE duckdb, READ_ONLY)")
        yield
        connection.execute(f"DETACH {DUCKDB_SCRATCH}")
    finally:
        os.unlink(path)


def sql_name(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def sql_text(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))
