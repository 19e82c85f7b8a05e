"""Loads a state file into a namespace."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import mmap
import os
import pickle
import signal
import warnings
from collections.abc import Callable
from typing import Any

from kernelexec_kernel import processes
from kernelexec_kernel.platforms import system
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers import folders
from kernelexec_kernel.workers.python import open_files, past
from kernelexec_kernel.workers.python.saving import process, settings, statefile
from kernelexec_kernel.workers.python.saving.losses import ChangedError, Losses, explain
from kernelexec_kernel.workers.python.saving.other_python import Translator
from kernelexec_kernel.workers.python.saving.salvage import Globals, Salvager

_MOST_ATTEMPTS = 10

Load = Callable[[set[int], Callable[[int], None]], object]
"""A load is given the steps to leave out, and a function to call before it takes each other step."""


class _Unpickler(Globals, pickle.Unpickler):
    """This is the quick one, which stops at the first failure."""


def load(shell: Any, request: Message) -> Message:
    """Loads `request["path"]`. The reply lists what did not come back, or says why nothing did."""
    try:
        with statefile.opened(request["path"], request.get("pieces")) as file:
            losses = Losses(dict(file.index["unsaved"]), list(file.index.get("differences", ())))
            expected = len(losses.unsaved), len(losses.differences)
            with process.restored(file.index["process"], losses.unsaved):
                read = functools.partial(_read_values, file, shell.user_ns, losses)
                if request.get("warily"):  # An earlier worker died of this file.
                    fatal = _fatal_steps(lambda *steps: read(lambda stream: Salvager(stream, *steps)))
                    values = read(lambda stream: Salvager(stream, fatal))
                else:
                    values = read(_Unpickler, Salvager)
    except (OSError, ValueError) as error:
        return {"refusal": f"the saved state cannot be loaded: {error}"}
    for name in ("_", "__", "___"):  # They would give an empty text for the latest results.
        if name not in values and shell.user_ns.get(name) == "":
            del shell.user_ns[name]
    shell.user_ns.update({name: value for name, value in values.items() if not settings.is_setting(name)})
    past.restore(file.index.get("past", {}), file.index["process"]["cells"])
    has_changed = len(losses.differences) != expected[1]
    present = set(folders.writable())
    outdated = [name for name, named in file.index.get("folders", {}).items() if not present.issuperset(named)]
    if listed := ", ".join(f"`{name}`" for name in outdated if name in shell.user_ns):
        losses.differences.append(f"This session's folders have new paths, and the old ones are still inside {listed}.")
    for name in filter(settings.is_setting, values):
        try:
            settings.apply(name, values[name], file.version)
        except ChangedError as change:
            losses.differences.append(str(change))
        except Exception as error:
            losses.unsaved[name] = f"it failed to load: {explain(error)}"
    open_files.flush()  # This finds the files that are open again.
    system.return_free_memory()
    return {**losses.report(), "incomplete": has_changed or len(losses.unsaved) != expected[0]}


def _read_values(
    file: statefile.StateReader, namespace: dict[str, Any], losses: Losses, *unpicklers: Callable[[Any], Any]
) -> dict[str, Any]:
    """Reads with the first of `unpicklers` that gets through the file."""
    values: dict[str, Any] = {}
    before = dict(namespace)
    for make in unpicklers:
        try:
            unpickler = make(file.open_stream())
            unpickler.namespace = namespace
            if not file.is_of_this_python:
                unpickler.translator = Translator(file.index["python"], file.index["process"]["cells"])
            unpickler.load()
            for name in file.index["names"]:
                value = unpickler.load()
                changed = unpickler.translator.take_difference(name) if unpickler.translator else []
                changed += [f"`{name}` {each}." for each in file.differences]
                file.differences.clear()
                if isinstance(unpickler, Salvager) and (reason := unpickler.fault(value)):
                    losses.unsaved[name] = f"it failed to load: {reason}"
                    continue
                values[name] = value
                losses.differences += changed
                if not settings.is_setting(name):
                    namespace[name] = value  # A later variable's `__setstate__` or `__hash__` may use it.
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            for name in values.keys() & namespace.keys():
                del namespace[name]
            namespace.update(before)
            values.clear()
            file.differences.clear()
            failure = explain(error)
        else:
            return values
        unpickler = value = None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)
            gc.collect()  # Or the next attempt would need room for a second copy.
    raise ValueError(failure)


def _fatal_steps(load: Load) -> set[int]:
    fatal: set[int] = set()
    for _ in range(_MOST_ATTEMPTS):
        step = _step_that_ends_a_child(load, fatal)
        if not step or step in fatal:
            return fatal
        fatal.add(step)
    raise ValueError(f"{_MOST_ATTEMPTS} or more of its objects crash the kernel as they load")


def _step_that_ends_a_child(load: Load, fatal: set[int]) -> int:
    shared = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))

    def rehearse() -> None:
        with contextlib.suppress(ValueError):  # The real load will report it.
            load(fatal, lambda step: setattr(shared, "value", step))
        shared.value = 0

    child = processes.spawn(rehearse)
    try:
        os.waitpid(child, 0)
    except KeyboardInterrupt:
        processes.send_signal([child], signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    return shared.value
