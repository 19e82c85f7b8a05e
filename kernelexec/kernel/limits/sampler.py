"""What the limit policy asks of a platform. A sampler sees and signals processes, and decides nothing."""

import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from kernelexec.kernel.limits.budget import KernelLimits
from kernelexec_kernel.platforms.process import ProcessRecord

Charges = dict[ProcessRecord, float]


@dataclass(frozen=True)
class Listing:
    """A kernel's processes at one moment."""

    front: ProcessRecord | None
    running: list[ProcessRecord]
    """These are the workers and all that they started."""
    frozen: list[ProcessRecord] = field(default_factory=list)
    zombies: list[ProcessRecord] = field(default_factory=list)
    other_fronts: list[ProcessRecord] = field(default_factory=list)
    """These are the fronts that the session has moved on from, oldest first, and any that it is moving to."""
    killed: list[ProcessRecord] = field(default_factory=list)
    clocks: dict[int, int] = field(default_factory=dict)
    """This has each process's own CPU time, in nanoseconds."""
    cpu_seconds: float = 0
    """This is the CPU time of all of them, and of those that have ended."""


class Meter(ABC):
    """Counts the bytes that a kernel holds beyond what it held when it was fresh."""

    @abstractmethod
    def estimate(self, listing: Listing) -> float:
        """Returns roughly what the kernel is charged."""

    @abstractmethod
    def charges(self, listing: Listing, limit: float) -> Charges:
        """Returns what each process is charged. While the sum is within `limit`, an upper bound will do."""

    @abstractmethod
    def state_size(self, processes: list[ProcessRecord]) -> float:
        """Returns the size of the variables that these workers or snapshots hold."""

    def may_exceed(self, listing: Listing, limit: float) -> bool:
        """Tells at once, from a listing that may be out of date, whether it is worth asking for the charges."""
        return True

    def snapshots_exceed(self, listing: Listing, limits: KernelLimits) -> bool:
        """Tells whether frozen processes hold more for themselves than their budget."""
        return False


class Sampler(ABC):
    """Sees one kernel's processes. Any thread may call it."""

    def __init__(self) -> None:
        self._killed: set[tuple[int, float]] = set()

    def listing(self) -> Listing:
        earlier, listing = self._killed.copy(), self._list()
        if not self._killed:
            return listing
        # One that was killed can take a while to let go of its memory, and must not be blamed twice.
        killed = {each for each in listing.running + listing.frozen if each.identity in self._killed}
        self._killed -= earlier - {each.identity for each in killed}
        running = [each for each in listing.running if each not in killed]
        frozen = [each for each in listing.frozen if each not in killed]
        return replace(listing, running=running, frozen=frozen, killed=list(killed))

    def kill(self, victims: Iterable[ProcessRecord]) -> None:
        self._killed |= {each.identity for each in victims if self.send(each, signal.SIGKILL)}

    def has_changed(self, listing: Listing) -> bool:
        """Tells whether any process has run since a listing. If none has, nothing has grown or forked."""
        return self._list().clocks != listing.clocks

    def is_quick(self, listing: Listing) -> bool:
        """Tells whether another listing like this one costs less than going to a thread."""
        return False

    @abstractmethod
    def _list(self) -> Listing: ...

    @abstractmethod
    def now(self) -> float:
        """Returns the time on the clock of `ProcessRecord.started`."""

    @abstractmethod
    def meter(self, fresh: Listing) -> Meter: ...

    @abstractmethod
    def send(self, process: ProcessRecord, number: signal.Signals) -> bool:
        """Signals a process, unless its id has gone to another. Returns whether it did."""

    @abstractmethod
    def is_runnable(self, process: ProcessRecord) -> bool:
        """Tells whether a process is running, or waiting for a core."""

    @abstractmethod
    def open_files(self, process: ProcessRecord) -> list[os.stat_result]:
        """Returns the status of each regular file that a process holds open."""

    @abstractmethod
    def written_files(self) -> set[int]:
        """Returns the inodes that are open for writing in processes that go on running."""

    @abstractmethod
    def mapped_files(self) -> set[int]:
        """Returns the inodes that running processes can write to through a mapping."""
