"""Forks a worker without hanging it, whatever its cells' threads are doing. Linux only."""

from kernelexec_kernel.workers.python.forking.calls import clone_as_sibling, fork, is_unfit
from kernelexec_kernel.workers.python.forking.libraries import loaded_libraries
from kernelexec_kernel.workers.python.forking.threads import threads_are_at_work

__all__ = ["clone_as_sibling", "fork", "is_unfit", "loaded_libraries", "threads_are_at_work"]
