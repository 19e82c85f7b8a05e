"""A kernel's processes as psutil shows them, which works where there is no /proc."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

import psutil

from kernelexec.kernel.limits.sampler import Charges, Listing, Meter, Sampler
from kernelexec_kernel.platforms.portable.tracking import Descendants
from kernelexec_kernel.platforms.process import ProcessRecord

_DYING_SECONDS = 0.02


class PsutilSampler(Sampler):
    def __init__(self, keeper: int, mark: str) -> None:
        super().__init__()
        self._tracker = Descendants(keeper, mark)
        self._lock = threading.Lock()
        self._handles: dict[tuple[int, float], psutil.Process] = {}
        self._clocks: dict[int, int] = {}
        self._ended_time = 0
        # Later on, orphans also seem to be the keeper's children.
        self._front = next((each for each, parent in self._tracker.scan().items() if parent == keeper), None)

    def now(self) -> float:
        return time.time()

    def meter(self, fresh: Listing) -> Meter:
        return _ResidentMeter(self._resident, fresh)

    def _list(self) -> Listing:
        front, running, clocks, handles = None, [], {}, {}
        with self._lock:
            for handle, parent in self._tracker.scan().items():
                with contextlib.suppress(psutil.Error), handle.oneshot():
                    process = ProcessRecord(handle.pid, parent, handle.create_time(), handle.num_threads())
                    clocks[handle.pid], handles[process.identity] = int(1e9 * sum(handle.cpu_times()[:2])), handle
                    if handle == self._front:
                        front = process
                    elif handle.status() != psutil.STATUS_ZOMBIE:
                        running.append(process)
            self._ended_time += sum(used for pid, used in self._clocks.items() if pid not in clocks)
            self._clocks, self._handles = clocks, handles
            return Listing(front, running, clocks=clocks, cpu_seconds=(self._ended_time + sum(clocks.values())) / 1e9)

    def send(self, process: ProcessRecord, number: signal.Signals) -> bool:
        with contextlib.suppress(KeyError, psutil.Error):
            self._handles[process.identity].send_signal(number)  # psutil checks that the id has not gone to another.
            return True
        return False

    def is_runnable(self, process: ProcessRecord) -> bool:
        """Says no, since macOS shows a process as running even while all its threads wait."""
        return False

    def open_files(self, process: ProcessRecord, *, for_writing: bool = False) -> list[os.stat_result]:
        with contextlib.suppress(KeyError, OSError, psutil.Error):
            files = self._handles[process.identity].open_files()
            # macOS does not say how a file was opened.
            return [os.stat(each.path) for each in files if not for_writing or getattr(each, "mode", "w") != "r"]
        return []

    def written_files(self) -> set[int]:
        inodes = self.mapped_files()
        if inodes:
            time.sleep(_DYING_SECONDS)  # A worker that has just been killed may still have had its files.
            inodes &= self.mapped_files()
        return inodes

    def mapped_files(self) -> set[int]:
        """Takes each open file for mapped, since macOS shows no mappings, and Python keeps a mapped file open."""
        return {file.st_ino for each in self.listing().running for file in self.open_files(each, for_writing=True)}

    def _resident(self, process: ProcessRecord) -> int:
        with contextlib.suppress(KeyError, psutil.Error):
            return self._handles[process.identity].memory_info().rss
        return 0


class _ResidentMeter(Meter):
    """Adds up resident sizes, since a kernel that has started cold shares no memory with others."""

    def __init__(self, resident: Callable[[ProcessRecord], int], fresh: Listing) -> None:
        self._resident = resident
        self._fresh = sum(map(resident, fresh.running))

    def estimate(self, listing: Listing) -> float:
        return self.state_size(listing.running)

    def charges(self, listing: Listing, limit: float) -> Charges:
        sizes = {each: self._resident(each) for each in listing.running}
        total = sum(sizes.values())
        return {each: size * (1 - self._fresh / total) for each, size in sizes.items()} if total > self._fresh else {}

    def state_size(self, processes: list[ProcessRecord]) -> float:
        return max(0, sum(map(self._resident, processes)) - self._fresh)
