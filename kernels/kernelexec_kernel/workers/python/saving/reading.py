"""Checks a saved file and loads it into a namespace."""

from __future__ import annotations

import functools
import importlib
import json
import os
import pickle
import zlib
from collections.abc import Callable
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python.saving import layout, process, rehearsal
from kernelexec_kernel.workers.python.saving.salvage import Salvager


class _Unpickler(pickle.Unpickler):
    namespace: dict[str, Any]

    def persistent_load(self, pid: Any) -> Any:
        return self.namespace


def load(shell: Any, request: Message) -> Message:
    try:
        with open(request["path"], "rb") as file:
            index = _read_index(file)
        unsaved = index["unsaved"]
        with process.restored(index["process"], unsaved):
            read = functools.partial(_read_values, request["path"], index["names"], shell.user_ns, unsaved)
            if request.get("warily"):  # An earlier worker died of this file.
                fatal = rehearsal.fatal_steps(lambda *steps: read(lambda file: Salvager(file, *steps)))
                values = read(lambda file: Salvager(file, fatal))
            else:
                values = read(_Unpickler, Salvager)
    except (OSError, ValueError) as error:
        return {"refusal": f"the saved state cannot be loaded: {error}"}
    for name, (module, _, write) in process.SETTINGS.items():
        try:
            if name in values:
                write(importlib.import_module(module), values.pop(name))
        except Exception as error:
            unsaved[name] = layout.explain(error)
    shell.user_ns.update({name: value for name, value in values.items() if name not in process.SETTINGS})
    return layout.report(unsaved)


def _read_index(file: Any) -> Any:
    header = file.readline(64)
    version = header[len(layout.MAGIC) :].strip()
    if header != layout.HEADER and header.startswith(layout.MAGIC) and version.isdigit() and header.endswith(b"\n"):
        raise ValueError(f"it has format version {int(version)}, and this release reads version 1")
    end, checksum = file.seek(0, os.SEEK_END) - 4, 0
    file.seek(0)
    for at in range(0, end, 1 << 20):
        checksum = zlib.crc32(file.read(min(1 << 20, end - at)), checksum)
    if header != layout.HEADER or file.read() != checksum.to_bytes(4, "big"):
        raise ValueError("the file is damaged")
    file.seek(end - 8)
    length = int.from_bytes(file.read(8), "big")
    file.seek(end - 8 - length)
    index = json.loads(file.read(length))
    if index["python"] != layout.PYTHON:
        raise ValueError(f"it was saved by Python {index['python']}, and this is Python {layout.PYTHON}")
    return index


def _read_values(
    path: str, names: list[str], namespace: dict[str, Any], unsaved: dict[str, str], *unpicklers: Callable[[Any], Any]
) -> dict[str, Any]:
    """With the first of `unpicklers` that gets through the file."""
    values: dict[str, Any] = {}
    before = dict(namespace)
    for make in unpicklers:
        try:
            with open(path, "rb") as file:
                file.seek(len(layout.HEADER))
                unpickler = make(file)
                unpickler.namespace = namespace
                unpickler.load()
                for name in names:
                    value = unpickler.load()
                    if isinstance(unpickler, Salvager) and (reason := unpickler.fault(value)):
                        unsaved[name] = f"it failed to load: {reason}"
                        continue
                    values[name] = value
                    if name not in process.SETTINGS:
                        namespace[name] = value  # A later variable's `__setstate__` or `__hash__` may use it.
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            for name in values.keys() & namespace.keys():
                del namespace[name]
            namespace.update(before)
            values.clear()
            failure = layout.explain(error)
        else:
            return values
    raise ValueError(failure)
