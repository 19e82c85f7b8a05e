"""The threads that look at this process's kernels: often at those that are doing something, seldom at the rest."""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import cast

from kernelexec.background import offload
from kernelexec.kernel.activity import Violation
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.guard import Guard
from kernelexec.kernel.limits import tree
from kernelexec.kernel.limits.budget import MEGABYTE, Limits, megabytes
from kernelexec.kernel.limits.disk import DiskGuard
from kernelexec.kernel.limits.fairness import Share
from kernelexec.kernel.limits.memory import MemoryMeter
from kernelexec.kernel.limits.tree import Listing, Process, Tree
from kernelexec.models import Usage

_LOOK_SECONDS = 0.01
# Each cell ends with a glance at its memory, so cells that come and go between looks need fewer of them.
_SHORT_CELLS_SECONDS = 0.1
_DOZE_AFTER_SECONDS = 0.5
_SWEEP_SECONDS = 0.1
# A look at a kernel, or a sweep of the dozing ones, is followed by a rest this many times as long.
_LOOK_REST, _SWEEP_REST = 4, 200
# A cell has to end within the memory limit, but a kill waits for this much more. So a snapshot has room to wake in.
_KILL_MARGIN = 4 * MEGABYTE
# While the engine copies values in or out, a kernel may take this many times its memory limit on top of it.
_ROOM_FOR_COPIES = 3
_FEW_PROCESSES = 12  # Going to a thread would cost more than listing these.
_NEGLIGIBLE = 16 * MEGABYTE

_log = logging.getLogger("kernelexec")
# Taking a snapshot makes processes that do not have their name yet. So a small excess has to last.
_SMALL_EXCESS = 2
_GRACE_SECONDS = 0.25
_STOPPING_ROUNDS = 20


class _Watch(Guard):
    def __init__(
        self,
        kernel: Kernel,
        keeper: int,
        limits: Limits,
        disk: DiskGuard | None = None,
        parent: "_Watch | None" = None,
        *,
        hides_proc: bool = False,
    ) -> None:
        self.kernel = kernel
        self.share: Share | None = None
        self.disk = disk
        self._hides_proc = hides_proc
        self.has_moved = False
        """This is set once the session has made way for a branch."""
        self.is_awake = False
        self.rested_at = self.looked_at = 0.0
        self.active_at = time.monotonic()
        self._limits = limits
        self._tree = tree.Tree(keeper)
        self._fresh_tree = tree.Tree(keeper)
        self.listing = self._tree.listing()
        self._memory = MemoryMeter(limits, self._tree.keeper, self.listing)
        self._out_of_memory = Violation("out_of_memory", f"memory limit of {megabytes(limits.memory)} (max_memory)")
        self._request_began = tree.now()
        self._is_settled = True
        self._excused = 0.0
        """These bytes are not charged, because loading has made the variables larger than they were."""
        self._excused_size = 0
        self._phase, self._counted_at = kernel.activity.phase, 0.0
        self._peak = 0.0
        self._last_alive = self.listing
        self._reported_seconds = self.listing.cpu_seconds
        if parent:
            self._memory.count_from(parent._memory)
            self._excused, self._excused_size = parent._excused, parent._excused_size

    def is_due(self, now: float) -> bool:
        """Tells whether to check the kernel now.

        Between requests, the pauses grow with the time for which it has been idle.
        """
        quiet = 0 if self.kernel.activity.is_busy else self.looked_at - self.active_at
        return now >= max(self.rested_at, self.looked_at + min(quiet, _SWEEP_SECONDS))

    def before_request(self) -> None:
        self._request_began = tree.now()
        self.rouse()

    def rouse(self) -> None:
        self.active_at = time.monotonic()
        if not self.is_awake:
            _watcher.rouse(self)

    def restart_peak(self) -> None:
        self._peak = 0.0

    async def measure(self) -> tuple[float, float]:
        def measure() -> tuple[float, float]:
            listing = self._fresh_listing()
            if listing.cpu_seconds < self._reported_seconds:  # A process that ends during a count is missed.
                listing = self._fresh_listing()
            # Of a kernel that has died, there is only the watcher's last look.
            return (listing if listing.front else self._last_alive).cpu_seconds, self._memory.estimate(listing)

        return measure() if len(self.listing.clocks) <= _FEW_PROCESSES else await offload(measure)

    async def take_usage(self) -> Usage:
        seconds, size = await self.measure()
        used, self._reported_seconds = max(0, seconds - self._reported_seconds), seconds
        peak, self._peak = max(self._peak, size), 0.0
        return Usage(cpu_seconds=round(used, 4), peak_memory=round(peak / MEGABYTE, 1))

    async def after_cell(self) -> None:
        if self.disk and self.disk.is_worth_settling(tree.now() - self._request_began):
            await offload(self.disk.settle)
        if self._excused > _NEGLIGIBLE:  # What was excused may have been deleted since.
            size = await self._worker_size()
            self._excused = max(0, self._excused - max(0, self._excused_size - size))
            self._excused_size = min(self._excused_size, size)
        # Blames the cell that went over, before a snapshot preserves a state that could never run.
        if not self.kernel.activity.is_copying and await self.is_over_memory():
            self.kernel.activity.enforce(self._out_of_memory)

    async def is_over_memory(self) -> bool:
        if not self._memory.may_be_over(self.listing):
            return False
        return bool(await offload(lambda: self._memory.offenders(self._fresh_listing(), self._excused)))

    async def state_size(self) -> int:
        size = await offload(lambda: self._memory.state_size(self._fresh_listing()))
        return int(max(0, min(size - self._excused, self._limits.memory)))

    async def excuse_growth(self, size_when_saved: int) -> None:
        self._excused_size = await self._worker_size()
        self._excused = min(max(0, self._excused_size - size_when_saved), _ROOM_FOR_COPIES * self._limits.memory)

    async def _worker_size(self) -> int:
        return await offload(lambda: self._memory.state_size(self._fresh_listing(), with_snapshots=False))

    def wants_processor(self) -> bool:
        listing = self._fresh_listing()
        dying = [each for each in listing.running if each.is_dying]
        return any(map(tree.runnable_threads, filter(None, [listing.front, *dying])))

    def count_as_fresh(self) -> None:
        listing = self._fresh_listing()
        self._memory = MemoryMeter(self._limits, self._tree.keeper, listing)
        self._reported_seconds = listing.cpu_seconds

    def open_files(self) -> list[tuple[int, int]]:
        return [(file.st_ino, file.st_ctime_ns) for each in self.listing.running for file in tree.open_files(each)]

    def written_files(self) -> set[int]:
        running = (each for each in self._fresh_listing().running if not each.is_dying)
        return {file.st_ino for each in running for file in tree.open_files(each, for_writing=True)}

    def mapped_files(self) -> set[int]:
        lines = (line.split() for each in self._fresh_listing().running for line in tree.file_mappings(each))
        return {int(words[4]) for words in lines if b"w" in words[1] and words[1].endswith(b"s")}

    async def before_start(self) -> str | None:
        return await offload(self._newest_mappings) if self._hides_proc else None

    async def after_thaw(self) -> None:
        if self.has_moved:  # The limit was lifted for the snapshots that it left behind.
            await offload(lambda: tree.limit_tasks(self._fresh_listing().running, int(self._limits.tasks)))

    def _newest_mappings(self) -> str:
        workers = [each for each in self._fresh_listing().running if each.name == tree.WORKER]
        newest = max(workers, key=lambda each: (each.started, each.pid), default=None)
        return os.fsdecode(b"\n".join(tree.file_mappings(newest))) if newest else ""

    def disk_use(self) -> int | None:
        return self.disk.measure() if self.disk else None

    def _fresh_listing(self) -> tree.Listing:
        """Lists the processes with another tree, since the watcher's own belongs to its thread."""
        return self._fresh_tree.listing()

    def _margin(self) -> float:
        return _KILL_MARGIN + (
            _ROOM_FOR_COPIES * self._limits.memory if self.kernel.activity.is_copying else self._excused
        )

    def _note_peak(self, listing: Listing, phase: int) -> None:
        """Samples the memory, except while the engine has a second copy of the state, as when it replaces a worker."""
        if self.kernel.activity.is_copying or (
            self.kernel.activity.is_busy and not self.kernel.activity.is_running_cell
        ):
            return
        size = self._memory.estimate(listing)
        if phase == self.kernel.activity.phase:  # Otherwise the listing may be from before this call.
            self._peak = max(self._peak, size)

    def look(self) -> None:
        if self._is_settled and not self.listing.has_changed():
            return
        self.active_at = time.monotonic()
        phase, self._phase = self._phase, self.kernel.activity.phase
        if phase != self._phase and self.active_at < self._counted_at + _SHORT_CELLS_SECONDS:
            return
        self._counted_at, margin, phase = self.active_at, self._margin(), self._phase
        listing = self.listing = self._tree.listing()
        self._last_alive = listing if listing.front else self._last_alive
        self._note_peak(listing, phase)
        if self.share:
            self.share.look(listing)
        # A small excess of processes is judged by its age, which changes even while they all sleep.
        self._is_settled = len(listing.running) <= self._limits.processes
        if limit := _process_excess(listing, self._limits):
            since = self._request_began
            self.kernel.activity.enforce(
                Violation("too_many_processes", limit),
                lambda: _end_runaways(self._tree, listing, self._limits, since),
            )
        elif victims := self._memory.offenders(listing, margin):
            if margin >= self._margin():  # Otherwise a copy has begun during this look.
                self.kernel.activity.enforce(self._out_of_memory, lambda: self._tree.kill(victims))
        else:
            self._tree.kill(self._memory.surplus_snapshots(listing, self.kernel.activity.checkpoints))


class _Watcher:
    """Runs one thread for memory and processes, and another for disks, whose walks can be slow."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watches: set[_Watch] = set()
        self._awake: set[_Watch] = set()
        self._unwalked: set[_Watch] = set()
        self._roused, self._disk_roused = threading.Event(), threading.Event()
        self._threads: dict[str, threading.Thread] = {}

    def add(self, watch: _Watch) -> None:
        with self._lock:
            self._watches.add(watch)
            self._start("kernelexec-limits", self._watch_processes)
            if watch.disk:
                self._start("kernelexec-disk", self._watch_disks)
        self.rouse(watch)

    def rouse(self, watch: _Watch) -> None:
        with self._lock:
            watch.is_awake = True
            if not self._awake:
                self._roused.set()
            self._awake.add(watch)

    def _start(self, name: str, main: Callable[[], None]) -> None:
        if name not in self._threads:
            thread = threading.Thread(target=main, name=name, daemon=True)
            thread.start()
            self._threads[name] = thread

    def _watch_processes(self) -> None:
        sweep_due = 0.0
        while True:
            began = time.thread_time()
            if time.monotonic() >= sweep_due:
                self._sweep()
                sweep_due = time.monotonic() + max(_SWEEP_SECONDS, _SWEEP_REST * (time.thread_time() - began))
            with self._lock:
                self._roused.clear()
                awake = list(self._awake)
            for watch in awake:
                if watch.is_due(time.monotonic()):
                    self._look(watch)
            if not awake:
                self._roused.wait(sweep_due - time.monotonic() if self._watches else None)
            time.sleep(max(_LOOK_SECONDS, min(time.thread_time() - began, _SWEEP_SECONDS)) if self._awake else 0)

    def _sweep(self) -> None:
        with self._lock:
            ended = {watch for watch in self._watches if not watch.kernel.is_alive}
            dozing = self._watches - self._awake - ended
        released = {watch for watch in ended if not watch.share or watch.share.release()}
        with self._lock:
            self._watches -= released
        for watch in dozing:
            if watch.listing.has_changed():
                self.rouse(watch)

    def _look(self, watch: _Watch) -> None:
        began = time.thread_time()
        _guarded(watch, watch.look)
        now = watch.looked_at = time.monotonic()
        watch.rested_at = now + _LOOK_REST * (time.thread_time() - began)
        with self._lock:
            if watch.disk and watch not in self._unwalked:
                self._unwalked.add(watch)
                self._disk_roused.set()
            if not watch.kernel.is_alive or (
                now - watch.active_at > _DOZE_AFTER_SECONDS and not watch.kernel.activity.is_busy
            ):
                watch.is_awake = False
                self._awake.discard(watch)

    def _watch_disks(self) -> None:
        while self._disk_roused.wait():
            with self._lock:
                unwalked = list(self._unwalked)
                if not unwalked:
                    self._disk_roused.clear()
            for watch in unwalked:
                was_awake = watch.is_awake
                walked = watch.disk and _guarded(watch, watch.disk.look)
                if not watch.kernel.is_alive or (walked and not was_awake):
                    with self._lock:
                        self._unwalked.discard(watch)
            time.sleep(2 * _LOOK_SECONDS)


def _guarded(watch: _Watch, look: Callable[[], object]) -> object:
    """Runs a check, and ends the kernel if it fails: one that cannot be watched must not run on, nor stop the
    thread.
    """
    try:
        return watch.kernel.is_alive and look()
    except Exception as error:
        _log.exception("A kernel's limits could not be checked")
        watch.kernel.abandon(f"was ended because its limits could not be checked ({error})")
        return None


def watch(
    kernel: Kernel, limits: Limits, disk: DiskGuard | None, parent: Kernel | None = None, *, hides_proc: bool = False
) -> Guard:
    """Holds a kernel to `limits` for the rest of its life. It counts as fresh, unless it is a branch of `parent`."""
    new = _Watch(
        kernel, kernel.pid, limits, disk, cast("_Watch | None", parent and parent.guard), hides_proc=hides_proc
    )
    new.share = Share(kernel.pid)
    _watcher.add(new)
    return new


def measure(kernel: Kernel, keeper: int) -> Guard:
    """Measures what a kernel uses, where something else holds it to its limits. `keeper` is a pid of the host's."""
    new = _Watch(kernel, keeper, Limits(math.inf, math.inf, sys.maxsize))
    _watcher.add(new)
    return new


def _reset() -> None:
    global _watcher
    _watcher = _Watcher()


_watcher = _Watcher()
os.register_at_fork(after_in_child=_reset)


def _process_excess(listing: Listing, limits: Limits) -> str | None:
    """Returns the limit on processes or threads that was passed, if any."""
    settled = tree.now() - _GRACE_SECONDS
    young = sum(each.started > settled for each in listing.running)
    if len(listing.running) - min(young, _SMALL_EXCESS) > limits.processes:
        return f"limit of {limits.processes} processes (max_processes)"
    if sum(_tasks(listing).values()) > limits.tasks:
        return f"limit of {limits.tasks} threads and processes together (which grows with max_processes)"
    return None


def _end_runaways(processes: Tree, listing: Listing, limits: Limits, since: float) -> None:
    """Kills what was started after `since`, and as much more as it takes to fit the limits."""
    victims: dict[int, Process] = {}
    try:
        # Stopped first, or each that dies would only make room for the others' children.
        for _ in range(_STOPPING_ROUNDS):
            new = [each for each in _runaways(listing, limits, since) if each.pid not in victims]
            if not new:
                break
            for each in new:
                victims[each.pid] = each
                tree.send(each, signal.SIGSTOP)
            listing = processes.listing()
    finally:
        processes.kill(victims.values())


def _runaways(listing: Listing, limits: Limits, since: float) -> list[Process]:
    by_age = sorted(listing.running, key=lambda each: (each.started, each.pid))
    kept = [each for rank, each in enumerate(by_age) if each.started <= since and rank < limits.processes]
    tasks = _tasks(listing)
    kept.sort(key=lambda each: tasks[each.pid])
    while sum(tasks[each.pid] for each in kept) > limits.tasks:
        kept.pop()
    return list(set(by_age) - set(kept))


def _tasks(listing: Listing) -> Counter[int]:
    """Returns the ids that each process takes up: its threads, and children that it has not waited for."""
    tasks = Counter(each.parent for each in listing.zombies)
    tasks.update({each.pid: each.threads for each in listing.running})
    tasks.update({each.pid: each.threads - 1 for each in [*listing.frozen, listing.front] if each})
    return tasks
