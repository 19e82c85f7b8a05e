"""The threads that look at this process's kernels: often at those that are doing something, seldom at the rest."""

import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.limits.disk import DiskGuard

_LOOK_SECONDS = 0.01
_DOZE_AFTER_SECONDS = 0.5
_SWEEP_SECONDS = 0.1
# A look at a kernel, or a sweep of the dozing ones, is followed by a rest this many times as long.
_LOOK_REST, _SWEEP_REST = 4, 200

_log = logging.getLogger("kernelexec")


class Watched(Protocol):
    """What the threads use of a kernel's `Policy`."""

    kernel: Kernel
    disk: DiskGuard | None
    active_at: float

    def look(self) -> None: ...
    def has_changed(self) -> bool: ...
    def release(self) -> bool: ...


W = TypeVar("W", bound=Watched)


@dataclass
class _Pace:
    looked_at: float = 0
    rested_at: float = 0

    def is_due(self, watch: Watched) -> bool:
        """Between requests, the pauses grow with the time for which the kernel has been idle."""
        quiet = 0 if watch.kernel.activity.is_busy else self.looked_at - watch.active_at
        return time.monotonic() >= max(self.rested_at, self.looked_at + min(quiet, _SWEEP_SECONDS))


class _Watcher:
    """Runs one thread for memory and processes, and another for disks, whose walks can be slow."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watches: dict[Watched, _Pace] = {}
        self._awake: set[Watched] = set()
        self._unwalked: set[Watched] = set()
        self._roused, self._disk_roused = threading.Event(), threading.Event()
        self._threads: set[str] = set()

    def add(self, watch: Watched) -> None:
        with self._lock:
            self._watches[watch] = _Pace()
            self._start("kernelexec-limits", self._watch_processes)
            if watch.disk:
                self._start("kernelexec-disk", self._watch_disks)
        self.rouse(watch)

    def rouse(self, watch: Watched) -> None:
        if watch in self._awake:
            return
        with self._lock:
            if watch in self._watches:
                self._awake.add(watch)
                self._roused.set()

    def _start(self, name: str, main: Callable[[], None]) -> None:
        if name not in self._threads:
            threading.Thread(target=main, name=name, daemon=True).start()
            self._threads.add(name)

    def _watch_processes(self) -> None:
        sweep_due = 0.0
        while True:
            began = time.thread_time()
            if time.monotonic() >= sweep_due:
                self._sweep()
                sweep_due = time.monotonic() + max(_SWEEP_SECONDS, _SWEEP_REST * (time.thread_time() - began))
            with self._lock:
                self._roused.clear()
                awake = {watch: self._watches[watch] for watch in self._awake}
            for watch, pace in awake.items():
                if pace.is_due(watch):
                    self._look(watch, pace)
            if not awake:
                self._roused.wait(sweep_due - time.monotonic() if self._watches else None)
            time.sleep(max(_LOOK_SECONDS, min(time.thread_time() - began, _SWEEP_SECONDS)) if self._awake else 0)

    def _sweep(self) -> None:
        with self._lock:
            dozing = self._watches.keys() - self._awake
        for watch in dozing:
            if _guarded(watch, watch.has_changed):
                self.rouse(watch)
            elif not watch.kernel.is_alive and watch.release():
                with self._lock:
                    del self._watches[watch]
                    self._awake.discard(watch)

    def _look(self, watch: Watched, pace: _Pace) -> None:
        began = time.thread_time()
        _guarded(watch, watch.look)
        now = pace.looked_at = time.monotonic()
        pace.rested_at = now + _LOOK_REST * (time.thread_time() - began)
        with self._lock:
            if watch.disk and watch not in self._unwalked:
                self._unwalked.add(watch)
                self._disk_roused.set()
            is_idle = now - watch.active_at > _DOZE_AFTER_SECONDS and not watch.kernel.activity.is_busy
            if is_idle or not watch.kernel.is_alive:
                self._awake.discard(watch)

    def _watch_disks(self) -> None:
        while self._disk_roused.wait():
            with self._lock:
                unwalked = list(self._unwalked)
                if not unwalked:
                    self._disk_roused.clear()
            for watch in unwalked:
                was_awake = watch in self._awake
                walked = watch.disk and _guarded(watch, watch.disk.look)
                if not watch.kernel.is_alive or (walked and not was_awake):
                    with self._lock:
                        self._unwalked.discard(watch)
            time.sleep(2 * _LOOK_SECONDS)


def _guarded(watch: Watched, check: Callable[[], object]) -> object:
    """Runs a check. If it fails, the kernel is ended: it must not run on unwatched, nor stop the thread."""
    try:
        return watch.kernel.is_alive and check()
    except Exception as error:
        _log.exception("A kernel's limits could not be checked")
        watch.kernel.abandon(f"was ended because its limits could not be checked ({error})")
        return None


def watch(new: W) -> W:
    """Looks at a kernel for the rest of its life, and returns what it was given."""
    _watcher.add(new)
    return new


def rouse(watch: Watched) -> None:
    _watcher.rouse(watch)


def _reset() -> None:
    global _watcher
    _watcher = _Watcher()


_watcher = _Watcher()
os.register_at_fork(after_in_child=_reset)
