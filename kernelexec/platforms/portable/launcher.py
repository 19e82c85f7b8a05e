"""Starts kernels cold. Apple's libraries crash in a fork, and gVisor does not tell which memory forks share."""

import os
import secrets
import sys

from kernelexec.extras import requiring
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.limits.budget import KernelLimits
from kernelexec.kernel.limits.policy import LimitPolicy
from kernelexec.platforms.platform import Isolation, Platform
from kernelexec_kernel.wire import Message


class Portable(Platform):
    forks_workers = False

    def isolation_faults(self) -> dict[Isolation, str | None]:
        """Says whether the portable sandbox can work here at all. Each kernel then probes its own."""
        if os.uname().sysname == "Darwin":
            return {"portable": None}
        with requiring("portable", "nono-py"):
            import nono_py
        support = nono_py.support_info()
        return {"portable": None if support.is_supported else support.details}

    def add_settings(self, kernel: Kernel, settings: Message, limits: KernelLimits) -> None:
        mark = secrets.token_hex(16)  # Its processes are found by this in their environment.
        settings |= {"is_cold": True, "snapshot_bytes": limits.snapshot_memory, "mark": mark}
        settings["env"]["KERNELEXEC_KERNEL"] = mark
        if "sandbox" in settings:
            (kernel.folder / "probe").mkdir()
            settings["sandbox"] |= {"probe_folder": str(kernel.folder / "probe"), "host_python": sys.executable}

    def guard(self, kernel: Kernel, settings: Message, limits: KernelLimits) -> LimitPolicy:
        from kernelexec.platforms.portable.sampler import PsutilSampler  # Other platforms need not import psutil.

        return LimitPolicy(kernel, PsutilSampler(kernel.pid, settings["mark"]), limits)
