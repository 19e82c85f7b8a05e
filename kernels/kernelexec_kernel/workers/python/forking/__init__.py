"""Forks a worker without hanging it, whatever its cells' threads are doing. Linux only."""

from kernelexec_kernel.workers.python.forking.calls import clone_as_sibling, fork, has_lost_pools
from kernelexec_kernel.workers.python.forking.libraries import loaded_libraries

__all__ = ["clone_as_sibling", "fork", "has_lost_pools", "loaded_libraries"]
