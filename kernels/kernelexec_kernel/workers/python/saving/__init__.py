"""Saves a session's namespace to a file, and loads it again. A stock ipykernel uses this too.

`statefile` describes the format. The pickles in a file name functions of `rebuild` and of `libraries`.
"""

from kernelexec_kernel.workers.python.compat.random_state import reseed
from kernelexec_kernel.workers.python.saving.process import remember_start
from kernelexec_kernel.workers.python.saving.reading import load
from kernelexec_kernel.workers.python.saving.writing import save

__all__ = ["HANDLERS", "load", "remember_start", "save"]

HANDLERS = {"save": save, "load": load, "reseed": reseed}
