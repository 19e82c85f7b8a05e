"""The limits that the host enforces by watching a kernel from outside: memory, processes and disk."""

from kernelexec.kernel.limits.budget import MEGABYTE, Limits
from kernelexec.kernel.limits.disk import DiskGuard, DiskUsage, Folders
from kernelexec.kernel.limits.polling import poll
from kernelexec.kernel.limits.watcher import measure, watch

__all__ = ["MEGABYTE", "DiskGuard", "DiskUsage", "Folders", "Limits", "measure", "poll", "watch"]
