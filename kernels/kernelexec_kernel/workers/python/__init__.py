"""The Python worker: ipykernel's shell on one thread, with no sockets or threads of its own."""

from kernelexec_kernel.workers.python.preload import prepare
from kernelexec_kernel.workers.python.server import main

__all__ = ["main", "prepare"]
