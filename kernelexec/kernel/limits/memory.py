"""What a kernel's processes add to a fresh worker, and what only its snapshots hold.

Forks of the template share pages with it, with other sessions and with snapshots, so their proportional sizes say
little. The largest of them, the anchor, is charged all that it has resident, and the others what they hold beyond that.
"""

import math
import mmap
from dataclasses import dataclass, replace

from kernelexec.kernel.limits import tree
from kernelexec.kernel.limits.budget import MEGABYTE, Limits
from kernelexec.kernel.limits.tree import Listing, Process
from kernelexec_kernel.platforms.linux.proc import read

# What each preloaded library adds to a worker, by a file that it maps.
_PRELOADED = {
    b"/_multiarray_umath.": 10 * MEGABYTE,
    b"/libarrow.": 6 * MEGABYTE,
    b"/pandas/_libs/": 28 * MEGABYTE,
    b"/matplotlib/ft2font.": 28 * MEGABYTE,
    b"/scipy/stats/": 40 * MEGABYTE,
    b"/sklearn/utils/": 20 * MEGABYTE,
}
_LONGEST_VFORK_SECONDS = 1

Charges = dict[Process, float]


@dataclass(frozen=True)
class _Share:
    """A process's memory that no file backs."""

    resident: int
    proportional: int
    private: int


class MemoryMeter:
    def __init__(self, limits: Limits, keeper: Process | None, fresh: Listing) -> None:
        self._limits = limits
        self._keeper = keeper
        self._lineage = fresh.running[0].lineage if fresh.running else 0
        forks, programs = self._split(_resident(fresh.running))
        self._fresh_worker = max(forks.values(), default=0)
        self._fresh_programs = sum(programs.values())  # A stock kernel.
        self._fresh_front = sum(_resident([fresh.front] if fresh.front else []).values())

    def count_from(self, parent: "MemoryMeter") -> None:
        """Charges a branch's worker for all that its parent's was charged for."""
        self._keeper, self._fresh_worker = parent._keeper, parent._fresh_worker

    def state_size(self, listing: Listing, *, with_snapshots: bool = True) -> int:
        """Returns what the largest worker or snapshot holds beyond a fresh worker."""
        forks = self._split(_resident(listing.running + listing.frozen * with_snapshots))[0]
        return int(max(0, max(forks.values(), default=0) - self._fresh_worker))

    def estimate(self, listing: Listing) -> float:
        """Returns roughly what the kernel is charged, without a look at any page.

        A fork counts for what it has beyond its origin, which leaves out the shared pages that it has copied.
        """
        # A worker that has been replaced takes a while to let go of the memory that its successor shares.
        forks, programs = self._split(_resident([each for each in listing.running if not each.is_dying]))
        by_pid = {each.pid: size for each, size in forks.items()}

        def origin(fork: Process) -> float:
            # A snapshot is the front's child, and until it has its name, only its session shows whose copy it is.
            relatives = (pid for pid in (fork.parent, fork.session) if pid != fork.pid and pid in by_pid)
            return next((by_pid[pid] for pid in relatives), self._fresh_worker)

        grown = sum(max(0, size - origin(each)) for each, size in forks.items())
        return grown + max(0, sum(programs.values()) - self._fresh_programs)

    def may_be_over(self, listing: Listing) -> bool:
        """Tells cheaply whether the kernel may be over its limit.

        It also says yes if the process list is out of date.
        """
        if self._limits.memory == math.inf:
            return False
        pages = [read(f"{each.path}/statm").split()[1:2] for each in listing.running]
        sizes = [int(each[0]) * mmap.PAGESIZE if each else 0 for each in pages]
        return not (sizes and all(sizes)) or sum(sizes) - self._fresh_worker > self._limits.memory

    def offenders(self, listing: Listing, margin: float) -> list[Process]:
        """Returns the largest processes, as many as have to go for the rest to fit the limit."""
        if self._limits.memory == math.inf:
            return []
        # Processes that fork or end during a count distort it, so a close count has to fail twice.
        for closely in (False, True, True):
            charges = self._charges(listing, self._limits.memory + margin, closely=closely)
            excess = sum(charges.values()) - self._limits.memory - margin
            if excess <= 0:
                return []
            if closely and len(listing.running) == 1:
                break
            # A snapshot that was listed before it had its name has a budget of its own.
            listing = replace(listing, running=[each for each in listing.running if not _has_frozen(each)])
        victims = []
        for process in sorted(charges, key=charges.__getitem__, reverse=True):
            if excess > 0:
                victims.append(process)
                excess -= charges[process]
        return victims

    def surplus_snapshots(self, listing: Listing, checkpoints: int) -> list[Process]:
        """Returns the snapshots that have to end next: autosaves first, then the oldest."""
        frozen = sorted(listing.frozen, key=lambda each: (each.name != tree.AUTOSAVER, each.started, each.pid))
        if len(frozen) > (most := self._limits.snapshots + checkpoints):
            return frozen[:-most]
        resident = _resident(frozen)
        budget = self._limits.snapshot_memory
        if sum(resident.values()) <= budget:
            return []
        if forks := self._split(_resident(listing.running))[0]:
            anchor = _share(max(forks, key=forks.__getitem__))
        else:  # The worker has died, and a snapshot is about to take its place.
            anchor, budget = _Share(0, 0, 0), budget + self._limits.memory + self._fresh_worker
        return frozen[:1] if sum(_beyond(anchor, list(resident)).values()) > budget else []

    def _charges(self, listing: Listing, limit: float, *, closely: bool) -> Charges:
        """Returns what each process is charged. Without `closely`, that is a cheap upper bound."""
        forks, programs = self._split(_resident(listing.running))
        if forks:
            anchor = max(forks, key=forks.__getitem__)
            own = forks.pop(anchor) - self._fresh_worker - (self._library_credit(anchor) if closely else 0)
            if closely and forks and own <= limit:
                forks = _beyond(_share(anchor), list(forks))
            elif closely:
                forks = {}
            forks[anchor] = max(0, own)
        if closely:
            programs = {each: _share(each).proportional for each in programs}
        if total := sum(programs.values()):
            charged = max(0, 1 - self._fresh_programs / total)
            programs = {each: size * charged for each, size in programs.items()}
        front = _resident([listing.front] if listing.front else [])
        return forks | programs | {each: max(0, size - self._fresh_front) for each, size in front.items()}

    def _split(self, sizes: Charges) -> tuple[Charges, Charges]:
        """Forks of the template, and other programs."""
        forks = {each: size for each, size in sizes.items() if each.lineage in (self._lineage, 0)}
        return forks, {each: size for each, size in sizes.items() if each not in forks}

    def _library_credit(self, worker: Process) -> int:
        """Returns the allowance for libraries that the worker had to import itself.

        The keeper shows what the template had.
        """
        inherited = read(f"{self._keeper.path}/maps") if self._keeper else b""
        missing = [marker for marker in _PRELOADED if inherited and marker not in inherited]
        mapped = read(f"{worker.path}/maps") if missing else b""
        return sum(_PRELOADED[marker] for marker in missing if marker in mapped)


def _has_frozen(process: Process) -> bool:
    current = tree.describe(process.pid)
    return bool(current and current.is_frozen)


def _resident(processes: list[Process]) -> Charges:
    statuses = {each.pid: tree.sizes(f"{each.path}/status") for each in processes}
    young = tree.now() - _LONGEST_VFORK_SECONDS
    return {
        each: _unbacked(status)
        for each in processes
        # Between vfork and exec, a child shows its parent's memory as its own.
        if (status := statuses[each.pid]) and not (each.started > young and status == statuses.get(each.parent))
    }


def _unbacked(status: dict[bytes, int]) -> int:
    return sum(status.get(name, 0) for name in (b"RssAnon", b"RssShmem", b"VmSwap"))


def _share(process: Process) -> _Share:
    rollup = tree.sizes(f"{process.path}/smaps_rollup")
    resident = _unbacked(tree.sizes(f"{process.path}/status"))
    if b"Pss_Anon" not in rollup:  # It hides its pages, so all of them count.
        return _Share(resident, resident, resident)
    proportional = min(resident, rollup[b"Pss_Anon"] + rollup[b"Pss_Shmem"] + rollup[b"SwapPss"])
    return _Share(resident, proportional, min(proportional, rollup[b"Private_Dirty"]))


def _beyond(anchor: _Share, others: list[Process]) -> Charges:
    """Returns what `others` hold that the anchor does not, whether each for itself or among themselves."""
    shares = {each: _share(each) for each in others}
    # Nobody's part of the anchor's shared pages is larger than the anchor's own part of them,
    part = anchor.proportional - anchor.private
    charges: Charges = {each: max(share.private, share.proportional - part) for each, share in shares.items()}
    # and all their parts together are no more than the rest of those pages.
    together = sum(share.proportional for share in shares.values()) - (anchor.resident - anchor.proportional)
    unassigned = max(0, together - sum(charges.values()))
    return {each: charge + unassigned / len(charges) for each, charge in charges.items()}
