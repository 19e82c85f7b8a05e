"""Lets multiprocessing run functions and classes from cells in any kind of child process.

multiprocessing sends them by name, and a spawned child finds the name by importing the main script. A session has no
script, and a forked child lacks what was defined after it started. So they are sent by value, with the variables that
they use, unless every child has inherited them.
"""

from __future__ import annotations

import functools
import hashlib
import io
import os
import pickle
import runpy
import sys
import types
from collections.abc import Iterator
from typing import Any

import kernelexec_kernel
from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.introspection import nested_code
from kernelexec_kernel.workers.python.link import link

_VALUE = ""
_received: dict[str, bytes] = {}
"""In a child, this has the digest of each variable as it last came from the worker."""
_from_worker: dict[str, Any] = {}
"""In a child, this has each variable as it was inherited or received."""


def install() -> None:
    patching.after_import("multiprocessing.context", _fork_by_default)
    patching.after_import("multiprocessing.process", _record_inheritance)
    patching.after_import("multiprocessing.reduction", _send_by_value)
    patching.after_import("multiprocessing.spawn", _prepare_children)


def _fork_by_default(context: Any) -> None:
    """Keeps `fork` as the default. The children of Python 3.14's fork server would each import the libraries again."""
    context._default_context._default_context = context._concrete_contexts["fork"]


def _record_inheritance(module: Any) -> None:
    original = module.BaseProcess.start

    @functools.wraps(original)
    def start(process: Any) -> None:
        _from_worker.update(_namespace())
        definitions = list(filter(_is_from_a_cell, list(_from_worker.values())))
        try:
            original(process)
        finally:
            _from_worker.clear()
        if type(process._popen).__module__ == "multiprocessing.popen_fork":
            process._popen.kernelexec_inherited = {id(each): each for each in definitions}

    module.BaseProcess.start = start


def _send_by_value(reduction: Any) -> None:
    def reducer_override(pickler: Any, value: Any) -> Any:
        if link.connected and _is_from_a_cell(value) and not _all_children_have(value):
            return _receive, (_pack(value),)
        return NotImplemented

    reduction.ForkingPickler.reducer_override = reducer_override


def _prepare_children(spawn: Any) -> None:
    original = spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**original(name), "kernelexec": _PackageImport()}

    spawn.get_preparation_data = get_preparation_data


class _PackageImport:
    """Unpickling this makes the kernel's package importable, which the child's interpreter may not have installed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return runpy.run_path, (os.path.join(kernelexec_kernel.__path__[0], "__main__.py"), None, "import_only")


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _is_from_a_cell(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return value.__globals__ is _namespace() or value.__module__ == "__main__"
    return issubclass(type(value), type) and type.__getattribute__(value, "__module__") == "__main__"


def _is_named(definition: Any) -> bool:
    return _namespace().get(definition.__name__) is definition


def _all_children_have(value: Any) -> bool:
    if sys.modules["multiprocessing.context"].get_spawning_popen() is not None:
        return False
    children = list(sys.modules["multiprocessing.process"]._children)
    return bool(children) and all(id(value) in getattr(each._popen, "kernelexec_inherited", ()) for each in children)


def _pack(value: Any) -> dict[str, bytes]:
    """Pickles `value`, and by name each variable that its code refers to, directly or through another."""
    from kernelexec_kernel.workers.python.saving import pickling, statefile

    namespace = _namespace()
    own_name = value.__name__ if _is_named(value) else _VALUE
    pending, packed = {own_name: value}, {}
    tried = set()

    class Pickler(pickling.Pickler):
        def reducer_override(self, each: Any) -> Any:
            if type(each) is types.FunctionType and each.__globals__ is namespace:
                pending.update({name: namespace[name] for name in _globals_in(each.__code__) if name in namespace})
            elif _is_from_a_cell(each) and _is_named(each):
                pending[each.__name__] = each  # The child sends instances back by their class's name.
            return super().reducer_override(each)

    while names := [name for name in pending if name not in tried]:
        for name in names:
            tried.add(name)
            file = io.BytesIO()
            file.write(statefile.PREAMBLE)
            try:
                Pickler(file, namespace).dump(pending[name])
            except Exception:
                if name == own_name:
                    raise
                continue  # A pool's initializer may set it, as it does a lock. Otherwise the child has a NameError.
            packed[name] = file.getvalue()
    return packed


def _globals_in(code: types.CodeType) -> Iterator[str]:
    import dis

    for part in nested_code(code):
        yield from (each.argval for each in dis.get_instructions(part) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        return _namespace()


def _receive(packed: dict[str, bytes]) -> Any:
    """Runs in the child. What its own code has done to a variable stands, as a pool's initializer expects."""
    namespace = _namespace()
    for name, content in packed.items():
        digest = hashlib.sha256(content).digest()
        if _received.get(name) != digest and namespace.get(name) is _from_worker.get(name):
            unpickler = _Unpickler(io.BytesIO(content))
            unpickler.load()
            namespace[name] = _from_worker[name] = unpickler.load()
            _received[name] = digest
    return namespace[next(iter(packed))]
