"""The front: one single-threaded process a session, between the host and the workers that run code.

It reads the workers' output from outside them, so that output can neither block on a worker's GIL nor die with it.
"""

from kernelexec_kernel.front.server import Front

__all__ = ["Front"]
