"""Loads a state file into a namespace."""

from __future__ import annotations

import functools
import gc
import pickle
import warnings
from collections.abc import Callable
from typing import Any

from kernelexec_kernel import processes
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python.saving import process, rehearsal, settings, statefile
from kernelexec_kernel.workers.python.saving.losses import Losses, explain
from kernelexec_kernel.workers.python.saving.salvage import Salvager


class _Unpickler(pickle.Unpickler):
    namespace: dict[str, Any]

    def persistent_load(self, pid: Any) -> Any:
        return self.namespace


def load(shell: Any, request: Message) -> Message:
    """Loads `request["path"]`. The reply lists what did not come back, or says why nothing did."""
    try:
        with statefile.opened(request["path"]) as file:
            losses = Losses(dict(file.index["unsaved"]), file.index.get("differences", []))
            with process.restored(file.index["process"], losses.unsaved):
                read = functools.partial(_read_values, file, shell.user_ns, losses.unsaved)
                if request.get("warily"):  # An earlier worker died of this file.
                    fatal = rehearsal.fatal_steps(lambda *steps: read(lambda stream: Salvager(stream, *steps)))
                    values = read(lambda stream: Salvager(stream, fatal))
                else:
                    values = read(_Unpickler, Salvager)
    except (OSError, ValueError) as error:
        return {"refusal": f"the saved state cannot be loaded: {error}"}
    for name in [name for name in values if settings.is_setting(name)]:
        try:
            settings.apply(name, values.pop(name), file.version)
        except Exception as error:
            losses.unsaved[name] = f"it failed to load: {explain(error)}"
    shell.user_ns.update(values)
    processes.return_free_memory()
    return {**losses.report(), "incomplete": len(losses.unsaved) > len(file.index["unsaved"])}


def _read_values(
    file: statefile.Reader, namespace: dict[str, Any], unsaved: dict[str, str], *unpicklers: Callable[[Any], Any]
) -> dict[str, Any]:
    """Reads with the first of `unpicklers` that gets through the file."""
    values: dict[str, Any] = {}
    before = dict(namespace)
    for make in unpicklers:
        try:
            unpickler = make(file.open_stream())
            unpickler.namespace = namespace
            unpickler.load()
            for name in file.index["names"]:
                value = unpickler.load()
                if isinstance(unpickler, Salvager) and (reason := unpickler.fault(value)):
                    unsaved[name] = f"it failed to load: {reason}"
                    continue
                values[name] = value
                if not settings.is_setting(name):
                    namespace[name] = value  # A later variable's `__setstate__` or `__hash__` may use it.
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            for name in values.keys() & namespace.keys():
                del namespace[name]
            namespace.update(before)
            values.clear()
            failure = explain(error)
        else:
            return values
        unpickler = value = None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)
            gc.collect()  # Or the next attempt would need room for a second copy.
    raise ValueError(failure)
