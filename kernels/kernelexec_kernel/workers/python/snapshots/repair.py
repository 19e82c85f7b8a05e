"""Mends what a woken snapshot has of threads and processes that are gone, so that using it works or fails at once."""

from __future__ import annotations

import _thread
import contextlib
import gc
import os
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_GONE = "it did not survive the rollback"


def mend_pools() -> None:
    """Looks at every object, so it is worth calling only if there were threads."""
    menders = {
        ThreadPoolExecutor: _mend_thread_pool,
        Future: _fail_future,
        _class("concurrent.futures.process", "ProcessPoolExecutor"): _mend_process_pool,
        _class("multiprocessing.pool", "Pool"): _close_pool,
    }
    menders.pop(None, None)
    kinds: Any = tuple(menders)
    for found in [each for each in gc.get_objects() if issubclass(type(each), kinds)]:
        with contextlib.suppress(Exception):
            next(mend for kind, mend in menders.items() if kind and isinstance(found, kind))(found)


def forget_helpers(shell: Any) -> None:
    """Libraries' own helper threads and processes, which they start again when they need them."""
    for module, name, value in (
        ("joblib.externals.loky.reusable_executor", "_executor", None),
        ("multiprocessing.process", "_children", set()),
    ):
        if module in sys.modules:
            _abandoned.append(getattr(sys.modules[module], name, None))
            setattr(sys.modules[module], name, value)
    for module in ("multiprocessing.resource_tracker", "joblib.externals.loky.backend.resource_tracker"):
        if tracker := getattr(sys.modules.get(module), "_resource_tracker", None):
            tracker._fd = tracker._pid = None
    with contextlib.suppress(KeyError, AttributeError):
        shell.magics_manager.registry["ScriptMagics"].event_loop = None


# Finalising these would wait for threads that will never answer.
_abandoned: list[object] = []


def broken_variables(variables: dict[str, Any], dead_descriptors: set[int], had_threads: bool) -> list[str]:
    described = ((name, _breakage(value, dead_descriptors, had_threads)) for name, value in variables.items())
    return [f"the {kind} `{name}`" for name, kind in described if kind]


def _breakage(value: Any, dead_descriptors: set[int], had_threads: bool) -> str | None:
    kind = type(value)
    if issubclass(kind, socket.socket):
        return "socket" if value.fileno() in dead_descriptors else None
    if issubclass(kind, subprocess.Popen):
        if value.returncode is None:
            value.returncode = -9  # Or it would be taken to have succeeded.
            return "child process"
    elif issubclass(kind, _class("multiprocessing.process", "BaseProcess") or ()):
        if value._popen and value._popen.returncode is None:
            value._popen.returncode, value._parent_pid = -9, os.getpid()
            return "child process"
    elif issubclass(kind, _class("multiprocessing.pool", "Pool") or ()):
        return "pool" if value._state == _GONE else None
    elif kind is _thread.LockType and had_threads and value.locked():
        return "holder of the lock"
    return None


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _mend_thread_pool(pool: Any) -> None:
    pool._threads, pool._work_queue = set(), queue.SimpleQueue()
    pool._idle_semaphore, pool._shutdown_lock = threading.Semaphore(0), threading.Lock()


def _mend_process_pool(pool: Any) -> None:
    if not pool._shutdown_thread:
        _abandoned.append(dict(vars(pool)))
        pool.__init__(pool._max_workers, pool._mp_context, pool._initializer, pool._initargs)


def _close_pool(pool: Any) -> None:
    if pool._state == "RUN":
        pool._state = _GONE
    pool._terminate.cancel()
    for job in list(pool._cache.values()):
        job._success, job._value = False, RuntimeError(f"the pool's task was running, and {_GONE}")
        job._event.set()


def _fail_future(future: Any) -> None:
    future._condition = threading.Condition()
    if not future.done():
        future.set_exception(RuntimeError(f"the task was running, and {_GONE}"))
