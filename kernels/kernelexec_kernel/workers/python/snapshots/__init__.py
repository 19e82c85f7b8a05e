"""Snapshots: frozen forks of the worker, each of which can give rise to a new worker with the state that it holds."""

from kernelexec_kernel.workers.python.snapshots.frozen import Thawed, freeze
from kernelexec_kernel.workers.python.snapshots.moving import move

__all__ = ["Thawed", "freeze", "move"]
