"""The container's memory, seen from inside: the host may be unable to see its processes."""

from __future__ import annotations

import contextlib
import os
import signal

from kernelexec_kernel import processes
from kernelexec_kernel.wire import Message

_MEGABYTE = 2**20
_SNAPSHOT, _AUTOSAVER = b"kx-snapshot", b"kx-autosave"
# The rest is what a cell can fill between two looks.
_CROWDED = 0.75
_KILLED = 128 + signal.SIGKILL


class SnapshotTrimmer:
    """Ends snapshots before the cap bites, unless that would free too little to be worth a rollback."""

    def __init__(self, cap: float, budget: float) -> None:
        self._cap = cap
        self._budget = budget
        self._used = 0
        self._ended: set[int] = set()

    def look(self) -> bool:
        """Returns whether memory use is on the move."""
        used = _used()
        if abs(used - self._used) < _MEGABYTE:
            return False
        self._used = used
        allowed = self._budget
        if used > _CROWDED * self._cap:
            allowed = min(allowed, max(16 * _MEGABYTE, self._cap / 20))
        if used > allowed:
            self._trim(allowed)
        return True

    def _trim(self, allowed: float) -> None:
        everyone = processes.descendants(os.getpid())
        self._ended.intersection_update(everyone)
        stats = {pid: stat for pid in everyone if (stat := _stat(pid))}
        frozen = [pid for pid, (name, _) in stats.items() if name in (_SNAPSHOT, _AUTOSAVER) and pid not in self._ended]
        frozen.sort(key=lambda pid: (stats[pid][0] != _AUTOSAVER, stats[pid][1], pid))
        running = [pid for pid in stats if pid not in frozen]
        workers = [pid for pid in running if stats[pid][0] == b"kx-worker"]
        if not (frozen and workers):
            return
        # While the worker dies, a snapshot comes to hold all that is left, and is about to take its place.
        if _held_only_by(frozen, running) > allowed and all(map(_resident, workers)):
            processes.send_signal(frozen[:1], signal.SIGKILL)
            self._ended.add(frozen[0])
            self._used = 0


class KillCounter:
    """Tells the host of processes that the system killed at the cap."""

    def __init__(self) -> None:
        self._seen = _kills()

    def report(self, reply: Message) -> list[Message]:
        """Returns what to send ahead of a request's reply, or with an empty one as the request begins."""
        before, self._seen = self._seen, _kills()
        if self._seen == before:
            return []
        is_cause = reply.get("died") == _KILLED or reply.get("error") or reply.get("exit_code")
        return [{"type": "out_of_memory", "is_cause": bool(is_cause)}]


def be_killed_first() -> None:
    """Has the system kill the largest of the workers and their children at the cap, and never the front."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")


def _used(*, with_shared: bool = True) -> int:
    """Returns the memory in use, without cached files, which the system gives up by itself."""
    stat = _numbers("/sys/fs/cgroup/memory.stat") or _numbers("/sys/fs/cgroup/memory/memory.stat")
    return stat.get(b"anon", stat.get(b"rss", 0)) + with_shared * stat.get(b"shmem", 0)


def _kills() -> int:
    events = _numbers("/sys/fs/cgroup/memory.events") or _numbers("/sys/fs/cgroup/memory/memory.oom_control")
    return events.get(b"oom_kill", 0)


def _resident(pid: int) -> int:
    return _numbers(f"/proc/{pid}/status").get(b"RssAnon:", 0)


def _held_only_by(frozen: list[int], running: list[int]) -> int:
    """Returns the bytes that snapshots hold and other processes do not, each for itself or among themselves.

    The maps of running processes are left unread. A reader keeps a killed process's memory from being freed, and the
    system then kills a second process, most likely the snapshot.
    """
    shares = [_numbers(f"/proc/{pid}/smaps_rollup") for pid in frozen]
    private = 1024 * sum(each.get(b"Private_Dirty:", 0) for each in shares)
    before = _used(with_shared=False)
    resident = [1024 * _resident(pid) for pid in running]
    # One that is ending shows no memory, though the container is still charged for it.
    if len(frozen) == 1 or not all(resident):
        return private
    return max(private, min(before, _used(with_shared=False)) - sum(resident))


def _stat(pid: int) -> tuple[bytes, int] | None:
    """Returns a process's name and when it started, or None if it has ended."""
    head, _, tail = processes.read_proc(f"{pid}/stat").rpartition(b")")
    fields = tail.split()
    return (head.partition(b"(")[2], int(fields[19])) if fields and fields[0] != b"Z" else None


def _numbers(path: str) -> dict[bytes, int]:
    try:
        with open(path, "rb", buffering=0) as file:
            lines = [line.split() for line in file.readall().splitlines()]
    except OSError:
        return {}
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}
