"""Adds to the limit policy what only Linux has: a fair share of the processors, frozen snapshots, and branches."""

import asyncio
import contextlib
import math
import os
import resource

from kernelexec.background import offload
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.limits.budget import KernelLimits
from kernelexec.kernel.limits.policy import LimitPolicy
from kernelexec.platforms.linux.fairness import ProcessorShare
from kernelexec.platforms.linux.memory import MemoryMeter
from kernelexec.platforms.linux.sampler import ProcSampler, file_mappings
from kernelexec_kernel.platforms.process import WORKER, ProcessRecord


class LinuxGuard(LimitPolicy):
    _meter: MemoryMeter

    def __init__(self, kernel: Kernel, limits: KernelLimits, *, hides_proc: bool) -> None:
        """With `hides_proc`, the kernel's processes cannot read their own files in /proc."""
        super().__init__(kernel, ProcSampler(kernel.pid), limits)
        self.making_way = asyncio.Lock()
        """Branches start side by side, and hold this while they ask the kernel for a place."""
        self._hides_proc = hides_proc
        self._has_lifted_limits = False
        self._share = ProcessorShare(kernel.pid)

    def look(self) -> None:
        earlier = self.listing
        super().look()
        if self.listing is not earlier:
            self._share.look(self.listing)

    def release(self) -> bool:
        return self._share.release()

    async def before_start(self) -> str | None:
        return await offload(self._newest_mappings) if self._hides_proc else None

    async def after_thaw(self) -> None:
        if self._has_lifted_limits:
            await offload(lambda: self.limit_tasks(self.sampler.listing().running))

    def count_from(self, parent: "LinuxGuard") -> None:
        """Charges a branch for all that its parent was charged for."""
        self._meter.count_from(parent._meter)
        self._excused, self._excused_size = parent._excused, parent._excused_size

    def lift_task_limit(self, snapshots: list[ProcessRecord]) -> None:
        """Makes room below snapshots that were left behind, since Linux counts all that is nested there."""
        self._has_lifted_limits = True
        _set_task_limit(snapshots, math.inf)

    def limit_tasks(self, processes: list[ProcessRecord]) -> None:
        """Puts the limit back on copies of such snapshots."""
        _set_task_limit(processes, self._limits.tasks)

    def _newest_mappings(self) -> str:
        workers = [each for each in self.sampler.listing().running if each.name == WORKER]
        newest = max(workers, key=lambda each: (each.started, each.pid), default=None)
        return os.fsdecode(b"\n".join(file_mappings(newest))) if newest else ""


def _set_task_limit(processes: list[ProcessRecord], most: float) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            ceiling = resource.prlimit(process.pid, resource.RLIMIT_NPROC)[1]
            is_below_ceiling = most < (math.inf if ceiling == resource.RLIM_INFINITY else ceiling)
            resource.prlimit(process.pid, resource.RLIMIT_NPROC, (int(most) if is_below_ceiling else ceiling, ceiling))
