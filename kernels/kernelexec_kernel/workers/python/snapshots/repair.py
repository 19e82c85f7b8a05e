"""Mends what a woken snapshot has of threads and processes that are gone, so that using it works or fails at once."""

from __future__ import annotations

import _thread
import asyncio
import contextlib
import gc
import os
import queue
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kernelexec_kernel.workers.python import library

_GONE = "it did not survive the rollback"


class Repair:
    def __init__(self, helpers: set[int]) -> None:
        self.helpers = helpers
        """These lost processes will be started again by their library."""
        self.descriptors: set[int] = set()
        """Nothing will miss these lost descriptors."""

    def mend_loops(self, candidates: Iterable[Any]) -> None:
        for loop in {
            id(each): each for each in candidates if issubclass(type(each), asyncio.SelectorEventLoop)
        }.values():
            if not (loop.is_closed() or loop.is_running()):
                self._mend_loop(loop)

    def _mend_loop(self, loop: Any) -> None:
        own, waiting = loop._ssock.fileno(), list(loop._selector.get_map().values())
        self.descriptors |= {own, loop._csock.fileno()}
        _abandoned.append((loop._selector, loop._ssock, loop._csock))
        loop._selector = selectors.DefaultSelector()
        loop._make_self_pipe()
        # Whatever waits for a lost connection is told that it is ready, and fails on using it.
        loop._ready.extend(handle for key in waiting if key.fd != own for handle in key.data if handle)

    def mend_pools(self) -> None:
        """Looks at every object, so it is worth calling only if there were threads."""
        menders = {
            ThreadPoolExecutor: _mend_thread_pool,
            Future: _fail_future,
            _class("concurrent.futures.process", "ProcessPoolExecutor"): self._mend_process_pool,
            _class("multiprocessing.pool", "Pool"): _close_pool,
            _class("asyncio.base_subprocess", "BaseSubprocessTransport"): _end_subprocess,
        }
        menders.pop(None, None)
        kinds: Any = tuple(menders)
        for found in [each for each in gc.get_objects() if issubclass(type(each), kinds)]:
            with contextlib.suppress(Exception):
                next(mend for kind, mend in menders.items() if kind and isinstance(found, kind))(found)

    def _mend_process_pool(self, pool: Any) -> None:
        if not pool._shutdown_thread:
            self.helpers.update(pool._processes)
            _abandoned.append(dict(vars(pool)))
            pool.__init__(pool._max_workers, pool._mp_context, pool._initializer, pool._initargs)

    def forget_helpers(self, shell: Any) -> None:
        """Has libraries forget their helper threads and processes, which they start again when they need them."""
        for module, forks in library.in_use(library.known.forks):
            self.helpers.update(forks.forget_helpers(module))
        abandon("multiprocessing.process", "_children", set())
        for tracker in _resource_trackers():
            tracker._fd = tracker._pid = None
        if server := _fork_server():
            server.__init__()
        with contextlib.suppress(KeyError, AttributeError):
            scripts = shell.magics_manager.registry["ScriptMagics"]
            loop, scripts.event_loop = scripts.event_loop, None
            self.descriptors |= {loop._ssock.fileno(), loop._csock.fileno()}


def end_children() -> None:
    """Marks lost child processes as killed, or they would be taken to have succeeded."""
    for each in gc.get_objects():
        if issubclass(type(each), subprocess.Popen) and each.returncode is None:
            each.returncode = -9


def helper_pids() -> set[int]:
    """Returns the pids of libraries' helpers. Call it before the fork, which makes some trackers forget theirs."""
    pids = [*(tracker._pid for tracker in _resource_trackers()), getattr(_fork_server(), "_forkserver_pid", None)]
    return set(filter(None, pids))


def _fork_server() -> Any:
    return getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)


def _resource_trackers() -> list[Any]:
    modules = ("multiprocessing.resource_tracker", *library.known.resource_trackers)
    return [tracker for name in modules if (tracker := getattr(sys.modules.get(name), "_resource_tracker", None))]


def abandon(module: str, name: str, value: object) -> Any:
    """Replaces a module's global, if it is set. Returns the old value, which is never finalised."""
    old = getattr(sys.modules.get(module), name, None)
    if old is not None:
        _abandoned.append(old)
        setattr(sys.modules[module], name, value)
    return old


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
            return "child process"
    elif issubclass(kind, _class("multiprocessing.process", "BaseProcess") or ()):
        if value._popen and value._popen.returncode is None:
            value._popen.returncode, value._parent_pid = -9, os.getpid()
            return "child process"
    elif issubclass(kind, _class("multiprocessing.pool", "Pool") or ()):
        return "pool" if value._state == _GONE else None
    elif issubclass(kind, Future):
        return "task" if _GONE in str(value._exception) else None
    elif kind is _thread.LockType and had_threads and value.locked():
        return "holder of the lock"
    return None


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _mend_thread_pool(pool: Any) -> None:
    pool._threads, pool._work_queue = set(), queue.SimpleQueue()
    pool._idle_semaphore, pool._shutdown_lock = threading.Semaphore(0), threading.Lock()


def _end_subprocess(transport: Any) -> None:
    if transport.get_returncode() is None:
        transport._process_exited(-9)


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
