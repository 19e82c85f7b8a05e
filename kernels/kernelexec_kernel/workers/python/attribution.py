"""Which cell the running code belongs to, so that an earlier cell's threads cannot pollute this one's output.

This patches `Thread.start` and the standard thread pools for the whole process. They offer no hook, and a pool's
threads outlive the cell that made them, so their work has to be attributed by whoever submitted it.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

from kernelexec_kernel.workers.python import imports

_owner: contextvars.ContextVar[object] = contextvars.ContextVar("cell")
_running: object = None


def begin_cell() -> None:
    global _running
    _running = object()
    _owner.set(_running)


def end_cell() -> None:
    global _running
    _running = None


def in_running_cell() -> bool:
    return _running is not None and _current_owner() is _running


def _current_owner() -> object:
    # A native thread that calls back into Python has no owner, and most likely works for the running cell.
    return _owner.get(None) or getattr(threading.current_thread(), "_kernelexec_cell", None) or _running


def _run_for(owner: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _owner.set(owner)
    try:
        return function(*args, **kwargs)
    finally:
        _owner.reset(token)


def _attribute_tasks(pool: type, method: str) -> None:
    original = getattr(pool, method)

    @functools.wraps(original)
    def submit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (functools.partial(_run_for, _current_owner(), args[0]), *args[1:])
        elif "func" in kwargs:
            kwargs["func"] = functools.partial(_run_for, _current_owner(), kwargs["func"])
        return original(self, *args, **kwargs)

    setattr(pool, method, submit)


def _attribute_thread_pool(module: ModuleType) -> None:
    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        _attribute_tasks(module.ThreadPool, method)


def install() -> None:
    original_start = threading.Thread.start

    @functools.wraps(original_start)
    def start(self: Any) -> None:
        self._kernelexec_cell = _current_owner()
        original_start(self)

    threading.Thread.start = start  # type: ignore[method-assign]
    _attribute_tasks(ThreadPoolExecutor, "submit")
    imports.after_import("multiprocessing.pool", _attribute_thread_pool)
