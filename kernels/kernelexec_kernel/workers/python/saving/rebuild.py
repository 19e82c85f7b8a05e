"""The functions that saved files call by import path.

They are part of the format: keep each function's arguments, and add one that moves or is renamed to `moved`.
"""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import functools
import importlib
import io
import itertools
import operator
import os
import pickle
import tempfile
import types
import warnings
import weakref
from typing import Any

from kernelexec_kernel.workers.folders import located
from kernelexec_kernel.workers.python.compat import random_state
from kernelexec_kernel.workers.python.saving import set_order, statefile
from kernelexec_kernel.workers.python.saving.mentions import Place
from kernelexec_kernel.workers.python.saving.statefile import Blob


def same(value: Any) -> Any:
    return value


def call(module: str, name: str, /, *arguments: Any, **options: Any) -> Any:
    return operator.attrgetter(name)(importlib.import_module(module))(*arguments, **options)


def call_shell(name: str, *arguments: Any) -> Any:
    return operator.attrgetter(name)(call("IPython", "get_ipython"))(*arguments)


def assign(root: Any, path: list[str], key: str, value: Any) -> None:
    """Sets the attribute at the end of `path`, or with a `key` that item of it."""
    if key:
        functools.reduce(getattr, path, root)[key] = value
    else:
        setattr(functools.reduce(getattr, path[:-1], root), path[-1], value)


def warning_filters(filters: list[Any]) -> None:
    warnings.filters[:] = filters  # type: ignore[index]


def with_set_order(value: Any, layouts: list[tuple[Any, set_order.Layout]]) -> Any:
    """Only earlier releases write this call, once for each variable."""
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
    random_state.generators()[module].mark_unseeded(importlib.import_module(module))


def unseeded_setstate(generator: Any, state: Any) -> None:
    generator.setstate(state)
    random_state.mark_unseeded(generator)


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
    return pickle.loads(read(content))


def read(content: Blob) -> bytearray:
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


class Ahead:
    """Yields some items and then a source's. It absorbs another of its kind, or each save would add a layer."""

    def __init__(self, items: Any, source: Any) -> None:
        self.items = collections.deque(items)
        if type(source) is Ahead:
            self.items += source.items
            source = source.source
        self.source: Any = source

    def __iter__(self) -> Ahead:
        return self

    def __next__(self) -> Any:
        return self.items.popleft() if self.items else next(self.source)


def advanced(kind: Any, arguments: Any, steps: int) -> Any:
    iterator = kind(*arguments)
    next(itertools.islice(iterator, steps, steps), None)
    return iterator


def groups(source: Any, key: Any, group_key: Any, ahead: list[tuple[Any, Any]]) -> Any:
    """Returns a `groupby` that is inside a group, and has read the keys and items that are `ahead`."""
    known = [group_key, *(each for each, _ in ahead)]
    if isinstance(key, functools.partial) and key.func is next_key:
        known, key = known + key.args[0], key.args[1]
    items = Ahead([None, *(item for _, item in ahead)], source)
    grouped = itertools.groupby(items, functools.partial(next_key, known, key))
    next(next(grouped)[1])
    return grouped


def next_key(known: list[Any], key: Any, item: Any) -> Any:
    return known.pop(0) if known else item if key is None else key(item)


def tee(ahead: list[Any], shared: tuple[Any]) -> Any:
    return itertools.tee(Ahead(ahead, copy.copy(shared[0])), 1)[0]


def typed_array(typecode: Any, content: Blob) -> Any:
    result = array.array(typecode)
    result.frombytes(bytes(result.itemsize))
    result *= statefile.size_of(content) // result.itemsize
    statefile.current().fill(result, content)
    return result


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


def log_handler(kind: Any) -> Any:
    handler = kind.__new__(kind)
    importlib.import_module("logging").Handler.__init__(handler)  # It makes the lock, and registers the handler.
    return handler


def log_handler_setstate(handler: Any, state: dict[str, Any]) -> None:
    vars(handler).update(state)
    if "baseFilename" in state:
        handler.baseFilename = located(state["baseFilename"])


def closed_database(module: str) -> Any:
    connection = importlib.import_module(module).connect(":memory:")
    connection.close()
    return connection
