"""A kernel's processes as /proc shows them. Any of them may end at any moment, and may lie about its name."""

import contextlib
import os
import re
import resource
import signal
import stat
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kernelexec_kernel.platforms.linux.proc import children, numbers_in, read

SNAPSHOT, AUTOSAVER = b"kx-snapshot", b"kx-autosave"
WORKER, FORMER_FRONT = b"kx-worker", b"kx-former"
_EXITING = 4
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True, slots=True)
class Process:
    pid: int
    parent: int
    name: bytes
    started: float
    """This is on the clock of `now`, rounded down to a tick."""
    threads: int
    is_zombie: bool
    lineage: int
    """This is where the stack began. A fork keeps this, `exec` changes it, and it is 0 for a process that hides it."""
    path: str
    """This is the process's folder in /proc."""
    reaped_seconds: float = 0
    """This is the CPU time of the children that it has waited for."""
    session: int = 0
    """This is the pid of the process that leads its session."""
    is_dying: bool = False
    """This says whether it is exiting, or has been sent SIGKILL and has yet to run."""

    @property
    def identity(self) -> tuple[int, float]:
        return self.pid, self.started

    @property
    def is_frozen(self) -> bool:
        return self.name in (SNAPSHOT, AUTOSAVER)


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def processor_time(pid: int) -> int:
    """Returns a process's CPU time, which is far cheaper than /proc.

    While it stands still, nothing has grown or forked.
    """
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # What clock_getcpuclockid() computes.
    except OSError:
        return -1


def describe(pid: int) -> Process | None:
    name, fields = _stat(path := str(pid))
    if not fields:
        return None
    started, threads, ended = int(fields[19]) / _TICKS_A_SECOND, int(fields[17]), fields[0] in b"ZX"
    # If only the first thread has ended, the memory shows under the others.
    if ended and threads > 1 and (tasks := numbers_in(f"{pid}/task")):
        path = f"{pid}/task/{tasks[-1]}"
        fields = _stat(path)[1] or fields
    reaped = (int(fields[13]) + int(fields[14])) / _TICKS_A_SECOND
    parent, session, lineage, is_zombie = int(fields[1]), int(fields[3]), int(fields[25]), ended and threads <= 1
    is_dying = bool(int(fields[6]) & _EXITING or int(fields[28]) & 1 << signal.SIGKILL - 1)
    return Process(pid, parent, name, started, threads, is_zombie, lineage, path, reaped, session, is_dying)


def runnable_threads(process: Process) -> list[int]:
    """Returns the ids of a process's threads that are running, or waiting for a core."""
    threads = numbers_in(f"{process.pid}/task")
    return [int(each) for each in threads if _stat(f"{process.pid}/task/{each}")[1][:1] == [b"R"]]


def sizes(path: str) -> dict[bytes, int]:
    """Returns the lines of a file in /proc that give a size, in bytes."""
    lines = (line.split() for line in read(path).split(b"\n") if line.endswith(b" kB"))
    return {words[0][:-1]: 1024 * int(words[1]) for words in lines if len(words) == 3 and words[1].isdigit()}


def open_files(process: Process, *, for_writing: bool = False) -> Iterator[os.stat_result]:
    """Yields the status of each regular file that a process holds open."""
    with contextlib.suppress(OSError), os.scandir(f"/proc/{process.path}/fd") as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                # The link's own mode says how the file was opened.
                is_wanted = not for_writing or descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
                if is_wanted and stat.S_ISREG((status := descriptor.stat()).st_mode):
                    yield status


def file_mappings(process: Process) -> list[bytes]:
    """Returns the lines of a process's memory map for what it shares, and for files that it may copy on write."""
    return re.findall(rb"^\S+ (?:...s|.w.p \S+ \S+ [1-9]\d*) .*", read(f"{process.path}/maps"), re.MULTILINE)


def send(process: Process, number: signal.Signals) -> bool:
    """Signals `process`, unless its id has gone to another, or it was a snapshot and has been woken."""
    with contextlib.ExitStack() as stack, contextlib.suppress(ProcessLookupError, PermissionError):
        handle = None
        with contextlib.suppress(OSError, AttributeError):  # Before Linux 5.3, the check below has to do alone.
            handle = os.pidfd_open(process.pid)
            stack.callback(os.close, handle)
        current = describe(process.pid)
        if current and current.identity == process.identity and current.is_frozen >= process.is_frozen:
            if handle is None:
                os.kill(process.pid, number)
            else:
                signal.pidfd_send_signal(handle, number)
            return True
    return False


@dataclass(frozen=True)
class Listing:
    front: Process | None
    running: list[Process]
    """These are the workers and all that they started."""
    frozen: list[Process]
    zombies: list[Process]
    clocks: dict[int, int]
    other_fronts: list[Process] = field(default_factory=list)
    """These are the fronts that the session has moved on from, oldest first, and any that it is moving to."""

    @property
    def cpu_seconds(self) -> float:
        """Returns the CPU time of these processes, and of all that they have waited for."""
        everyone = filter(None, [self.front, *self.other_fronts, *self.running, *self.frozen, *self.zombies])
        return sum(each.reaped_seconds + max(0, self.clocks[each.pid]) / 1e9 for each in everyone)

    def has_changed(self) -> bool:
        # A host that is out of descriptors sees no processes at all, and has to look again.
        return not self.front or any(processor_time(pid) != clock for pid, clock in self.clocks.items())


class Tree:
    """The processes below a kernel's keeper. The keeper adopts orphans, so none can leave."""

    def __init__(self, keeper: int) -> None:
        self.keeper = describe(keeper)
        self._killed: set[tuple[int, float]] = set()

    def listing(self) -> Listing:
        found: dict[int, Process] = {}
        clocks: dict[int, int] = {}
        keeper = self.keeper and describe(self.keeper.pid)
        parents = [keeper] if keeper and self.keeper and keeper.identity == self.keeper.identity else []
        for parent in parents:
            for pid in _children(parent):
                clock = processor_time(pid)  # First, so that whatever it does from here on shows as a change.
                process = describe(pid)
                if process and pid not in found and (process.parent in found or process.parent == parents[0].pid):
                    found[pid], clocks[pid] = process, clock
                    parents.append(process)
                elif pid not in found:
                    clocks[pid] = 0  # It ended, moved or could not be read, so the next look must not be skipped.
        fronts = [found.pop(each.pid) for each in parents[1:] if each.parent == parents[0].pid]
        front = next((each for each in fronts if each.name != FORMER_FRONT), None)
        self._killed &= {each.identity for each in parents}
        # One that was killed can take a while to let go of its memory, and must not be blamed twice.
        live = [each for each in found.values() if not each.is_zombie and each.identity not in self._killed]
        return Listing(
            front,
            running=[each for each in live if not each.is_frozen],
            frozen=[each for each in live if each.is_frozen],
            zombies=[each for each in found.values() if each.is_zombie],
            clocks=clocks,
            other_fronts=[each for each in fronts if each is not front],
        )

    def kill(self, victims: Iterable[Process]) -> None:
        self._killed |= {each.identity for each in victims if send(each, signal.SIGKILL)}


def _stat(path: str) -> tuple[bytes, list[bytes]]:
    head, _, tail = read(f"{path}/stat").rpartition(b")")
    return head.partition(b"(")[2], tail.split()


_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def _children(process: Process) -> list[int]:
    if process.threads == 1 and _LISTS_CHILDREN:
        return [int(pid) for pid in read(f"{process.pid}/task/{process.pid}/children").split()]
    return children(process.pid)


def limit_tasks(processes: list[Process], most: int | None) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            ceiling = resource.prlimit(process.pid, resource.RLIMIT_NPROC)[1]
            is_below_ceiling = most is not None and (ceiling == resource.RLIM_INFINITY or most < ceiling)
            limit = most if most and is_below_ceiling else ceiling
            resource.prlimit(process.pid, resource.RLIMIT_NPROC, (limit, ceiling))
