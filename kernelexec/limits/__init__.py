"""The limits that the host enforces by watching a kernel from outside: memory, processes and disk. Linux only."""

from kernelexec.limits.budget import MEGABYTE, Limits, machine_memory
from kernelexec.limits.disk import DiskGuard, Folders
from kernelexec.limits.usage import Tally
from kernelexec.limits.watcher import watch

__all__ = ["MEGABYTE", "DiskGuard", "Folders", "Limits", "Tally", "machine_memory", "watch"]
