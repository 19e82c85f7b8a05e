"""The container's memory, seen from inside: the host may be unable to see its processes."""

from __future__ import annotations

import contextlib
import os
import signal

from kernelexec_kernel import processes
from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.platforms.process import WORKER, in_order_of_loss
from kernelexec_kernel.wire import Message

_MEGABYTE = 2**20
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
        live = [each for each in map(proc.describe, everyone) if each and not each.is_zombie]
        frozen = [each.pid for each in in_order_of_loss(live) if each.is_frozen and each.pid not in self._ended]
        running = [each.pid for each in live if each.pid not in frozen]
        workers = [each.pid for each in live if each.name == WORKER]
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
    return stat.get(b"anon", stat.get(b"rss", 0)) + (stat.get(b"shmem", 0) if with_shared else 0)


def _kills() -> int:
    events = _numbers("/sys/fs/cgroup/memory.events") or _numbers("/sys/fs/cgroup/memory/memory.oom_control")
    return events.get(b"oom_kill", 0)


def _resident(pid: int) -> int:
    return proc.sizes(f"{pid}/status").get(b"RssAnon", 0)


def _held_only_by(frozen: list[int], running: list[int]) -> int:
    """Returns the bytes that snapshots hold and other processes do not, each for itself or among themselves.

    The maps of running processes are left unread. A reader keeps a killed process's memory from being freed, and the
    system then kills a second process, most likely the snapshot.
    """
    private = sum(proc.sizes(f"{pid}/smaps_rollup").get(b"Private_Dirty", 0) for pid in frozen)
    before = _used(with_shared=False)
    resident = [_resident(pid) for pid in running]
    # One that is ending shows no memory, though the container is still charged for it.
    if len(frozen) == 1 or not all(resident):
        return private
    return max(private, min(before, _used(with_shared=False)) - sum(resident))


def _numbers(path: str) -> dict[bytes, int]:
    try:
        with open(path, "rb", buffering=0) as file:
            lines = [line.split() for line in file.readall().splitlines()]
    except OSError:
        return {}
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}
