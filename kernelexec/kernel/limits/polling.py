"""Holds a kernel that has started cold to its limits. It asks psutil, so it works where there is no /proc.

Such a kernel shares no memory with others, so the resident sizes of its processes are simply added up.
"""

import asyncio
import contextlib
import logging
import os
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelexec import background
from kernelexec.background import offload
from kernelexec.kernel.activity import Violation
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.guard import Guard
from kernelexec.kernel.limits.budget import MEGABYTE, Limits, megabytes
from kernelexec.kernel.limits.disk import DiskGuard
from kernelexec.models import Usage

if TYPE_CHECKING:
    import psutil

_BUSY_SECONDS, _IDLE_SECONDS = 0.02, 1.0
# While the engine saves or loads values, a kernel may take this many times its memory limit on top of it.
_ROOM_FOR_COPIES = 3
_log = logging.getLogger("kernelexec")


@dataclass(frozen=True)
class _Sample:
    sizes: "dict[psutil.Process, int]"
    """This has the bytes of each worker, and of all that they have started."""
    cpu_seconds: float


class _Poller(Guard):
    def __init__(self, kernel: Kernel, limits: Limits, disk: DiskGuard | None, mark: str) -> None:
        from kernelexec_kernel.platforms.portable.tracking import Tracker

        self._kernel = kernel
        self._limits = limits
        self._disk = disk
        self._tracker = Tracker(kernel.pid, mark)
        self._lock = threading.Lock()
        self._roused = asyncio.Event()
        self._seconds: dict[psutil.Process, float] = {}
        self._ended_seconds = self._reported_seconds = self._peak = self._excused = 0.0
        self._front = next(each for each, parent in self._tracker.scan().items() if parent == kernel.pid)
        self.count_as_fresh()

    async def run(self) -> None:
        """Looks at the kernel for as long as it lives."""
        try:
            while self._kernel.is_alive:
                self._roused.clear()
                await offload(self._look)
                is_active = self._kernel.activity.is_busy or self._kernel.commands
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._roused.wait(), _BUSY_SECONDS if is_active else _IDLE_SECONDS)
        except Exception as error:
            _log.exception("A kernel's limits could not be checked")
            self._kernel.abandon(f"was ended because its limits could not be checked ({error})")

    async def close(self) -> None:
        await offload(lambda: _kill(list(self._sample().sizes)))

    def rouse(self) -> None:
        self._roused.set()

    def restart_peak(self) -> None:
        self._peak = 0

    async def measure(self) -> tuple[float, float]:
        sample = await offload(self._sample)
        return sample.cpu_seconds, self._size(sample)

    async def take_usage(self) -> Usage:
        seconds, size = await self.measure()
        used, self._reported_seconds = seconds - self._reported_seconds, seconds
        peak, self._peak = max(self._peak, size), 0
        return Usage(cpu_seconds=round(used, 4), peak_memory=round(peak / MEGABYTE, 1))

    def before_request(self) -> None:
        self.rouse()

    async def after_cell(self) -> None:
        await offload(self._look)
        if self._disk and self._disk.is_worth_settling(0):
            await offload(self._disk.settle)

    async def is_over_memory(self) -> bool:
        return (await self.measure())[1] > self._limits.memory + self._excused

    async def state_size(self) -> int:
        return int(max(0, (await self.measure())[1] - self._excused))

    async def excuse_growth(self, size_when_saved: int) -> None:
        self._excused = min(max(0, (await self.measure())[1] - size_when_saved), self._limits.memory)

    def wants_processor(self) -> bool:
        return False

    def count_as_fresh(self) -> None:
        sample = self._sample()
        self._fresh, self._reported_seconds = sum(sample.sizes.values()), sample.cpu_seconds

    def open_files(self) -> list[tuple[int, int]]:
        return [(each.st_ino, each.st_ctime_ns) for each in self._open_files(for_writing=False)]

    def written_files(self) -> set[int]:
        inodes = {each.st_ino for each in self._open_files(for_writing=True)}
        if inodes:
            time.sleep(_BUSY_SECONDS)  # A worker that has just been killed may still have had its files.
            inodes &= {each.st_ino for each in self._open_files(for_writing=True)}
        return inodes

    def mapped_files(self) -> set[int]:
        """Takes each open file for mapped, since macOS shows no mappings, and Python keeps a mapped file open."""
        return {each.st_ino for each in self._open_files(for_writing=True)}

    def _open_files(self, *, for_writing: bool) -> list[os.stat_result]:
        import psutil

        found = []
        for process, size in self._sample().sizes.items():
            with contextlib.suppress(OSError, psutil.Error):
                # macOS does not say how a file was opened.
                opened = (it for it in process.open_files() if not for_writing or getattr(it, "mode", "w") != "r")
                found += [os.stat(each.path) for each in opened] if size else []
        return found

    def disk_use(self) -> int | None:
        return self._disk.measure() if self._disk else None

    def _size(self, sample: _Sample) -> int:
        return max(0, sum(sample.sizes.values()) - self._fresh)

    def _sample(self) -> _Sample:
        import psutil

        sizes, seconds = {}, {}
        with self._lock:
            for process in self._tracker.scan():
                with contextlib.suppress(psutil.Error):
                    seconds[process] = sum(process.cpu_times()[:2])
                    if process != self._front and (size := process.memory_info().rss):
                        sizes[process] = size
            self._ended_seconds += sum(used for each, used in self._seconds.items() if each not in seconds)
            self._seconds = seconds
            return _Sample(sizes, self._ended_seconds + sum(seconds.values()))

    def _look(self) -> None:
        kernel, limits, phase = self._kernel, self._limits, self._kernel.activity.phase
        is_copying = kernel.activity.is_copying or (kernel.activity.is_busy and not kernel.activity.is_running_cell)
        sample = self._sample()
        allowed = self._excused + limits.memory * (1 + _ROOM_FOR_COPIES * is_copying)
        self._peak = self._peak if is_copying else max(self._peak, self._size(sample))
        if len(sample.sizes) > limits.processes:
            newest = sorted(sample.sizes, key=lambda each: each.create_time())[1:]
            limit = f"limit of {limits.processes} processes (max_processes)"
            kernel.activity.enforce(Violation("too_many_processes", limit), lambda: _kill(newest))
        elif self._size(sample) > allowed and phase == kernel.activity.phase:
            largest = max(sample.sizes, key=sample.sizes.__getitem__)
            limit = f"memory limit of {megabytes(limits.memory)} (max_memory)"
            kernel.activity.enforce(Violation("out_of_memory", limit), lambda: _kill([largest]))
        if self._disk:
            self._disk.look()


def poll(kernel: Kernel, limits: Limits, disk: DiskGuard | None, mark: str) -> Guard:
    """Holds a fresh kernel to `limits` for the rest of its life."""
    poller = _Poller(kernel, limits, disk, mark)
    background.start(poller.run())
    return poller


def _kill(victims: "list[psutil.Process]") -> None:
    import psutil

    for process in victims:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil checks that its id has not gone to another.
