"""A kernel's processes as /proc shows them. Any of them may end at any moment, and may lie about its name."""

import contextlib
import os
import re
import signal
import stat
import time

from kernelexec.kernel.limits.sampler import Listing, Sampler
from kernelexec.platforms.linux.memory import MemoryMeter, now
from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.platforms.process import FORMER_FRONT, ProcessRecord

_FEW_PROCESSES = 12


class ProcSampler(Sampler):
    """Sees the processes below a kernel's keeper. The keeper adopts orphans, so none can leave."""

    def __init__(self, keeper: int) -> None:
        super().__init__()
        self._keeper = proc.describe(keeper)

    def now(self) -> float:
        return now()

    def meter(self, fresh: Listing) -> MemoryMeter:
        return MemoryMeter(self._keeper, fresh)

    def _list(self) -> Listing:
        found: dict[int, ProcessRecord] = {}
        clocks: dict[int, int] = {}
        keeper = self._keeper and _present(self._keeper)
        if not keeper:
            return Listing(None, [])
        parents = [keeper]
        for parent in parents:
            for pid in proc.children(parent.pid, has_one_thread=parent.threads == 1):
                clock = _processor_time(pid)  # First, so that whatever it does from here on shows as a change.
                process = proc.describe(pid)
                if process and pid not in found and (process.parent in found or process.parent == keeper.pid):
                    found[pid], clocks[pid] = process, clock
                    parents.append(process)
                elif pid not in found:
                    clocks[pid] = 0  # It ended, moved or could not be read, so the next look must not be skipped.
        fronts = [each for each in found.values() if each.parent == keeper.pid]
        front = next((each for each in fronts if each.name != FORMER_FRONT), None)
        inside = [each for each in found.values() if each.parent != keeper.pid]
        return Listing(
            front,
            running=[each for each in inside if not (each.is_zombie or each.is_frozen)],
            frozen=[each for each in inside if each.is_frozen and not each.is_zombie],
            zombies=[each for each in inside if each.is_zombie],
            other_fronts=[each for each in fronts if each is not front],
            clocks=clocks,
            cpu_seconds=sum(each.reaped_seconds + max(0, clocks[pid]) / 1e9 for pid, each in found.items()),
        )

    def has_changed(self, listing: Listing) -> bool:
        # A host that is out of descriptors sees no processes at all, and has to look again.
        return not listing.front or any(_processor_time(pid) != clock for pid, clock in listing.clocks.items())

    def is_quick(self, listing: Listing) -> bool:
        return len(listing.clocks) <= _FEW_PROCESSES

    def send(self, process: ProcessRecord, number: signal.Signals) -> bool:
        return send(process, number)

    def is_runnable(self, process: ProcessRecord) -> bool:
        return bool(runnable_threads(process))

    def open_files(self, process: ProcessRecord, *, for_writing: bool = False) -> list[os.stat_result]:
        found = []
        with contextlib.suppress(OSError), os.scandir(f"/proc/{process.path}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    # The link's own mode says how the file was opened.
                    is_wanted = not for_writing or descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                    if is_wanted and stat.S_ISREG((status := descriptor.stat()).st_mode):
                        found.append(status)
        return found

    def written_files(self) -> set[int]:
        running = (each for each in self.listing().running if not each.is_dying)
        return {file.st_ino for each in running for file in self.open_files(each, for_writing=True)}

    def mapped_files(self) -> set[int]:
        lines = (line.split() for each in self.listing().running for line in file_mappings(each))
        return {int(words[4]) for words in lines if b"w" in words[1] and words[1].endswith(b"s")}


def runnable_threads(process: ProcessRecord) -> list[int]:
    """Returns the ids of a process's threads that are running, or waiting for a core."""
    return [thread.pid for thread in proc.threads(process.pid) if thread.state == b"R"]


def file_mappings(process: ProcessRecord) -> list[bytes]:
    """Returns the lines of a process's memory map for what it shares, and for files that it may copy on write."""
    return re.findall(rb"^\S+ (?:...s|.w.p \S+ \S+ [1-9]\d*) .*", proc.read(f"{process.path}/maps"), re.MULTILINE)


def send(process: ProcessRecord, number: signal.Signals) -> bool:
    """Signals `process`, unless its id has gone to another, or it was a snapshot and has been woken."""
    with contextlib.ExitStack() as stack, contextlib.suppress(ProcessLookupError, PermissionError):
        handle = None
        with contextlib.suppress(OSError, AttributeError):  # Before Linux 5.3, the check below has to do alone.
            handle = os.pidfd_open(process.pid)
            stack.callback(os.close, handle)
        if (current := _present(process)) and current.is_frozen >= process.is_frozen:
            if handle is None:
                os.kill(process.pid, number)
            else:
                signal.pidfd_send_signal(handle, number)
            return True
    return False


def _present(process: ProcessRecord) -> ProcessRecord | None:
    """Returns a process as it is now, if its id is still its own."""
    current = proc.describe(process.pid)
    return current if current and current.identity == process.identity else None


def _processor_time(pid: int) -> int:
    """Returns a process's CPU time, which is far cheaper than /proc."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # What clock_getcpuclockid() computes.
    except OSError:
        return -1
