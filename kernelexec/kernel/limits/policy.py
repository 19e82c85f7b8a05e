"""Decides, on every platform, when a kernel is past its limits, whom to blame, and which processes have to go."""

import math
import signal
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from kernelexec.background import offload
from kernelexec.kernel.activity import Violation
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.guard import Guard
from kernelexec.kernel.limits import watcher
from kernelexec.kernel.limits.budget import MEGABYTE, KernelLimits, megabytes
from kernelexec.kernel.limits.disk import DiskGuard
from kernelexec.kernel.limits.sampler import Listing, Sampler
from kernelexec.models import Usage
from kernelexec_kernel.platforms.process import LAST_WORDS, WORKER, ProcessRecord, in_order_of_loss

T = TypeVar("T")

# Each cell ends with a glance at its memory, so cells that come and go between looks need fewer of them.
_SHORT_CELLS_SECONDS = 0.1
# A cell has to end within the memory limit, but a kill waits for this much more. So a snapshot has room to wake in.
_KILL_MARGIN = 4 * MEGABYTE
# While the engine copies values in or out, a kernel may take this many times its memory limit on top of it.
_ROOM_FOR_COPIES = 3
_NEGLIGIBLE = 16 * MEGABYTE
# Taking a snapshot makes processes that do not have their name yet. So a small excess has to last.
_SMALL_EXCESS = 2
_GRACE_SECONDS = 0.25
_STOPPING_ROUNDS = 20
# A worker is given this long to say where it is, or if it runs on, this much processor time.
_LAST_WORDS_SECONDS, _LAST_WORDS_NANOSECONDS = 0.25, 20_000_000


class LimitPolicy(Guard):
    """Holds a kernel to its limits, and counts it as fresh now. `watcher.watch` has it look at the kernel."""

    def __init__(self, kernel: Kernel, sampler: Sampler, limits: KernelLimits) -> None:
        """Blocks if there is a limit on disk."""
        self.kernel = kernel
        self.sampler = sampler
        self.disk = DiskGuard(kernel, sampler, limits.disk) if limits.disk else None
        self.active_at = time.monotonic()
        self.listing = self._last_alive = sampler.listing()
        """This is what the last look saw."""
        self._activity = kernel.activity
        self._limits = limits
        self._meter = sampler.meter(self.listing)
        self._out_of_memory = Violation("out_of_memory", f"memory limit of {megabytes(limits.memory)} (max_memory)")
        self._request_began = sampler.now()
        self._is_settled = True
        self._is_judging_cell = False
        self._excused = 0.0
        """These bytes are not charged, because loading has made the variables larger than they were."""
        self._excused_size = 0.0
        self._phase, self._counted_at = self._activity.phase, 0.0
        self._peak = 0.0
        self._reported_seconds = self.listing.cpu_seconds

    def look(self) -> None:
        """Checks the memory and the processes. Only the watcher's thread calls this."""
        if self._is_settled and not self.has_changed():
            return
        self.active_at = time.monotonic()
        phase, self._phase = self._phase, self._activity.phase
        if phase != self._phase and self.active_at < self._counted_at + _SHORT_CELLS_SECONDS:
            return
        self._counted_at, margin = self.active_at, self._margin()
        listing = self.listing = self.sampler.listing()
        self._last_alive = listing if listing.front else self._last_alive
        self._note_peak(listing)
        # A small excess of processes is judged by its age, which changes even while they all sleep.
        self._is_settled = len(listing.running) <= self._limits.processes
        if limit := self._process_excess(listing):
            since = self._request_began
            self._activity.enforce(Violation("too_many_processes", limit), lambda: self._end_runaways(listing, since))
        elif victims := self._offenders(listing, margin):
            if margin >= self._margin():  # Otherwise a copy has begun during this look.
                self._activity.enforce(self._out_of_memory, lambda: self._kill_for_memory(victims, listing))
        else:
            self.sampler.kill(self._surplus_snapshots(listing))

    def has_changed(self) -> bool:
        return self.sampler.has_changed(self.listing)

    def release(self) -> bool:
        """Gives up what was held for a kernel that has ended. Returns False if that has to be tried again."""
        return True

    def before_request(self) -> None:
        self._request_began = self.sampler.now()
        self.rouse()

    def rouse(self) -> None:
        self.active_at = time.monotonic()
        watcher.rouse(self)

    async def after_cell(self) -> None:
        self._is_judging_cell = True
        try:
            await self._judge_cell()
        finally:
            self._is_judging_cell = False

    async def _judge_cell(self) -> None:
        if self.disk and self.disk.is_worth_settling(self.sampler.now() - self._request_began):
            await offload(self.disk.settle)
        if self._excused > _NEGLIGIBLE:  # What was excused may have been deleted since.
            size = await self._worker_size()
            self._excused = max(0, self._excused - max(0, self._excused_size - size))
            self._excused_size = min(self._excused_size, size)
        # Blames the cell that went over, before a snapshot preserves a state that could never run.
        if not self._activity.is_copying and await self.is_over_memory():
            self._activity.enforce(self._out_of_memory)

    async def close(self) -> None:
        await self._run(lambda: self.sampler.kill(self.sampler.listing().running))

    async def is_over_memory(self) -> bool:
        if self._limits.memory == math.inf or not self._meter.may_exceed(self.listing, self._limits.memory):
            return False
        return bool(await offload(lambda: self._offenders(self.sampler.listing(), self._excused)))

    async def state_size(self) -> int:
        def measure() -> float:
            listing = self.sampler.listing()
            return self._meter.state_size(listing.running + listing.frozen)

        return int(max(0, min(await offload(measure) - self._excused, self._limits.memory)))

    async def excuse_growth(self, size_when_saved: int) -> None:
        self._excused_size = await self._worker_size()
        self._excused = min(max(0, self._excused_size - size_when_saved), _ROOM_FOR_COPIES * self._limits.memory)

    def count_as_fresh(self) -> None:
        listing = self.sampler.listing()
        self._meter, self._reported_seconds = self.sampler.meter(listing), listing.cpu_seconds

    def restart_peak(self) -> None:
        self._peak = 0.0

    async def measure(self) -> tuple[float, float]:
        def measure() -> tuple[float, float]:
            listing = self.sampler.listing()
            if listing.cpu_seconds < self._reported_seconds:  # A process that ends during a count is missed.
                listing = self.sampler.listing()
            # Of a kernel that has died, there is only the last look.
            return (listing if listing.front else self._last_alive).cpu_seconds, self._meter.estimate(listing)

        return await self._run(measure)

    async def take_usage(self) -> Usage:
        seconds, size = await self.measure()
        used, self._reported_seconds = max(0, seconds - self._reported_seconds), seconds
        peak, self._peak = max(self._peak, size), 0.0
        return Usage(cpu_seconds=round(used, 4), peak_memory=round(peak / MEGABYTE, 1))

    def wants_processor(self) -> bool:
        listing = self.sampler.listing()
        dying = [each for each in listing.running if each.is_dying]
        return any(map(self.sampler.is_runnable, filter(None, [listing.front, *listing.killed, *dying])))

    def disk_use(self) -> int | None:
        return self.disk.measure() if self.disk else None

    def open_files(self) -> list[tuple[int, int]]:
        files = (file for each in self.listing.running for file in self.sampler.open_files(each))
        return [(file.st_ino, file.st_ctime_ns) for file in files]

    def written_files(self) -> set[int]:
        return self.sampler.written_files()

    def mapped_files(self) -> set[int]:
        return self.sampler.mapped_files()

    async def _run(self, sampling: Callable[[], T]) -> T:
        return sampling() if self.sampler.is_quick(self.listing) else await offload(sampling)

    async def _worker_size(self) -> float:
        return await offload(lambda: self._meter.state_size(self.sampler.listing().running))

    def _engine_has_copies(self) -> bool:
        """Tells whether the engine may have a second copy of the state, as when it saves one or replaces a worker."""
        activity = self._activity
        return activity.is_copying or (activity.is_busy and not activity.is_running_cell)

    def _margin(self) -> float:
        # A worker that has ended its cell over the limit is replaced anyway, and can first say what it holds.
        is_spared = self._engine_has_copies() or self._is_judging_cell
        return _KILL_MARGIN + (_ROOM_FOR_COPIES * self._limits.memory if is_spared else self._excused)

    def _kill_for_memory(self, victims: list[ProcessRecord], listing: Listing) -> None:
        front = listing.front.pid if listing.front and self._activity.is_running_cell else None
        worker = next((each for each in victims if (each.name, each.parent) == (WORKER, front)), None)
        try:
            if worker and self.sampler.send(worker, LAST_WORDS):
                self._await_end(worker)
        finally:
            self.sampler.kill(victims)

    def _await_end(self, process: ProcessRecord) -> None:
        deadline, allowed = time.monotonic() + _LAST_WORDS_SECONDS, math.inf
        while time.monotonic() < deadline:
            listing = self.sampler.listing()
            if not any(each.identity == process.identity and not each.is_dying for each in listing.running):
                return
            allowed = min(allowed, listing.clocks[process.pid] + _LAST_WORDS_NANOSECONDS)
            if listing.clocks[process.pid] > allowed:
                return
            time.sleep(0.001)

    def _note_peak(self, listing: Listing) -> None:
        if not self._engine_has_copies():
            size = self._meter.estimate(listing)
            if self._phase == self._activity.phase:  # Otherwise the listing may be from before this call.
                self._peak = max(self._peak, size)

    def _offenders(self, listing: Listing, margin: float) -> list[ProcessRecord]:
        """Returns the largest processes, as many as have to go for the rest to fit the limit."""
        allowed = self._limits.memory + margin
        charges = self._meter.charges(listing, allowed) if allowed < math.inf else {}
        victims, held = [], sum(charges.values())
        for process in sorted(charges, key=charges.__getitem__, reverse=True):
            if held > allowed:
                victims.append(process)
                held -= charges[process]
        return victims

    def _surplus_snapshots(self, listing: Listing) -> list[ProcessRecord]:
        """Returns the snapshots that have to end next."""
        frozen, most = in_order_of_loss(listing.frozen), self._limits.snapshots + self._activity.checkpoints
        if len(frozen) > most:
            return frozen[:-most]
        return frozen[:1] if frozen and self._meter.snapshots_exceed(listing, self._limits) else []

    def _process_excess(self, listing: Listing) -> str | None:
        """Returns the limit on processes or threads that was passed, if any."""
        settled, limits = self.sampler.now() - _GRACE_SECONDS, self._limits
        young = sum(each.started > settled for each in listing.running)
        if len(listing.running) - min(young, _SMALL_EXCESS) > limits.processes:
            return f"limit of {limits.processes} processes (max_processes)"
        if sum(_tasks(listing).values()) > limits.tasks:
            return f"limit of {limits.tasks} threads and processes together (which grows with max_processes)"
        return None

    def _end_runaways(self, listing: Listing, since: float) -> None:
        """Kills what was started after `since`, and as much more as it takes to fit the limits."""
        victims: dict[int, ProcessRecord] = {}
        try:
            # Stopped first, or each that dies would only make room for the others' children.
            for _ in range(_STOPPING_ROUNDS):
                new = [each for each in _runaways(listing, self._limits, since) if each.pid not in victims]
                if not new:
                    break
                for each in new:
                    victims[each.pid] = each
                    self.sampler.send(each, signal.SIGSTOP)
                listing = self.sampler.listing()
        finally:
            self.sampler.kill(victims.values())


def _runaways(listing: Listing, limits: KernelLimits, since: float) -> list[ProcessRecord]:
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
