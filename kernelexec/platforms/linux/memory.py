"""What a kernel's processes add to a fresh worker, and what only its snapshots hold.

Forks of the template share pages with it, with other sessions and with snapshots, so their proportional sizes say
little. The largest of them, the anchor, is charged all that it has resident, and the others what they hold beyond that.
"""

import mmap
import time
from dataclasses import dataclass, replace

from kernelexec.kernel.limits.budget import MEGABYTE, KernelLimits
from kernelexec.kernel.limits.sampler import Charges, Listing, Meter
from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.platforms.process import ProcessRecord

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


@dataclass(frozen=True)
class _Pages:
    """A process's memory that no file backs."""

    resident: int
    proportional: int
    private: int


class MemoryMeter(Meter):
    def __init__(self, keeper: ProcessRecord | None, fresh: Listing) -> None:
        self._keeper = keeper
        self._lineage = fresh.running[0].lineage if fresh.running else 0
        forks, programs = self._split(_resident(fresh.running))
        self._fresh_worker = max(forks.values(), default=0)
        self._fresh_programs = sum(programs.values())  # A stock kernel.
        self._fresh_front = sum(_resident([fresh.front] if fresh.front else []).values())

    def count_from(self, parent: "MemoryMeter") -> None:
        """Charges a branch's worker for all that its parent's was charged for."""
        self._keeper, self._fresh_worker = parent._keeper, parent._fresh_worker

    def state_size(self, processes: list[ProcessRecord]) -> float:
        forks = self._split(_resident(processes))[0]
        return max(0, max(forks.values(), default=0) - self._fresh_worker)

    def estimate(self, listing: Listing) -> float:
        """Returns roughly what the kernel is charged, without a look at any page.

        A fork counts for what it has beyond its origin, which leaves out the shared pages that it has copied.
        """
        # A worker that has been replaced takes a while to let go of the memory that its successor shares.
        forks, programs = self._split(_resident([each for each in listing.running if not each.is_dying]))
        by_pid = {each.pid: size for each, size in forks.items()}

        def origin(fork: ProcessRecord) -> float:
            # A snapshot is the front's child, and until it has its name, only its session shows whose copy it is.
            relatives = (pid for pid in (fork.parent, fork.session) if pid != fork.pid and pid in by_pid)
            return next((by_pid[pid] for pid in relatives), self._fresh_worker)

        grown = sum(max(0, size - origin(each)) for each, size in forks.items())
        return grown + max(0, sum(programs.values()) - self._fresh_programs)

    def may_exceed(self, listing: Listing, limit: float) -> bool:
        pages = [proc.read(f"{each.path}/statm").split()[1:2] for each in listing.running]
        sizes = [int(each[0]) * mmap.PAGESIZE if each else 0 for each in pages]
        return not (sizes and all(sizes)) or sum(sizes) - self._fresh_worker > limit

    def charges(self, listing: Listing, limit: float) -> Charges:
        # Processes that fork or end during a count distort it, so a close count has to fail twice.
        for closely in (False, True, True):
            charges = self._charges(listing, limit, closely=closely)
            if sum(charges.values()) <= limit or (closely and len(listing.running) == 1):
                break
            # A snapshot that was listed before it had its name has a budget of its own.
            listing = replace(listing, running=[each for each in listing.running if not _has_frozen(each)])
        return charges

    def snapshots_exceed(self, listing: Listing, limits: KernelLimits) -> bool:
        resident, budget = _resident(listing.frozen), limits.snapshot_memory
        if sum(resident.values()) <= budget:
            return False
        if forks := self._split(_resident(listing.running))[0]:
            anchor = _pages(max(forks, key=forks.__getitem__))
        else:  # The worker has died, and a snapshot is about to take its place.
            anchor, budget = _Pages(0, 0, 0), budget + limits.memory + self._fresh_worker
        return sum(_beyond(anchor, list(resident)).values()) > budget

    def _charges(self, listing: Listing, limit: float, *, closely: bool) -> Charges:
        """Returns what each process is charged. Without `closely`, that is a cheap upper bound."""
        forks, programs = self._split(_resident(listing.running))
        if forks:
            anchor = max(forks, key=forks.__getitem__)
            own = forks.pop(anchor) - self._fresh_worker - (self._library_credit(anchor) if closely else 0)
            if closely and forks and own <= limit:
                forks = _beyond(_pages(anchor), list(forks))
            elif closely:
                forks = {}
            forks[anchor] = max(0, own)
        if closely:
            programs = {each: _pages(each).proportional for each in programs}
        if total := sum(programs.values()):
            charged = max(0, 1 - self._fresh_programs / total)
            programs = {each: size * charged for each, size in programs.items()}
        front = _resident([listing.front] if listing.front else [])
        return forks | programs | {each: max(0, size - self._fresh_front) for each, size in front.items()}

    def _split(self, sizes: Charges) -> tuple[Charges, Charges]:
        """Forks of the template, and other programs."""
        forks = {each: size for each, size in sizes.items() if each.lineage in (self._lineage, 0)}
        return forks, {each: size for each, size in sizes.items() if each not in forks}

    def _library_credit(self, worker: ProcessRecord) -> int:
        """Returns the allowance for libraries that the worker had to import itself.

        The keeper shows what the template had.
        """
        inherited = proc.read(f"{self._keeper.path}/maps") if self._keeper else b""
        missing = [marker for marker in _PRELOADED if inherited and marker not in inherited]
        mapped = proc.read(f"{worker.path}/maps") if missing else b""
        return sum(_PRELOADED[marker] for marker in missing if marker in mapped)


def now() -> float:
    """Returns the time on the clock by which Linux dates a process's start."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _has_frozen(process: ProcessRecord) -> bool:
    current = proc.describe(process.pid)
    return bool(current and current.is_frozen)


def _resident(processes: list[ProcessRecord]) -> Charges:
    statuses = {each.pid: proc.sizes(f"{each.path}/status") for each in processes}
    young = now() - _LONGEST_VFORK_SECONDS
    return {
        each: _unbacked(status)
        for each in processes
        # Between vfork and exec, a child shows its parent's memory as its own.
        if (status := statuses[each.pid]) and not (each.started > young and status == statuses.get(each.parent))
    }


def _unbacked(status: dict[bytes, int]) -> int:
    return sum(status.get(name, 0) for name in (b"RssAnon", b"RssShmem", b"VmSwap"))


def _pages(process: ProcessRecord) -> _Pages:
    rollup = proc.sizes(f"{process.path}/smaps_rollup")
    resident = _unbacked(proc.sizes(f"{process.path}/status"))
    if b"Pss_Anon" not in rollup:  # It hides its pages, so all of them count.
        return _Pages(resident, resident, resident)
    proportional = min(resident, rollup[b"Pss_Anon"] + rollup[b"Pss_Shmem"] + rollup[b"SwapPss"])
    return _Pages(resident, proportional, min(proportional, rollup[b"Private_Dirty"]))


def _beyond(anchor: _Pages, others: list[ProcessRecord]) -> Charges:
    """Returns what `others` hold that the anchor does not, whether each for itself or among themselves."""
    shares = {each: _pages(each) for each in others}
    # Nobody's part of the anchor's shared pages is larger than the anchor's own part of them,
    part = anchor.proportional - anchor.private
    charges: Charges = {each: max(share.private, share.proportional - part) for each, share in shares.items()}
    # and all their parts together are no more than the rest of those pages.
    together = sum(share.proportional for share in shares.values()) - (anchor.resident - anchor.proportional)
    unassigned = max(0, together - sum(charges.values()))
    return {each: charge + unassigned / len(charges) for each, charge in charges.items()}
