"""Tries a load in child processes, to find the objects whose loading would crash the worker."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
from collections.abc import Callable

from kernelexec_kernel import processes

_MOST_ATTEMPTS = 10

Load = Callable[[set[int], Callable[[int], None]], object]
"""Is given the steps to leave out, and a function to call with each other step before it takes it."""


def fatal_steps(load: Load) -> set[int]:
    fatal: set[int] = set()
    for _ in range(_MOST_ATTEMPTS):
        step = _step_that_ends_a_child(load, fatal)
        if not step or step in fatal:
            return fatal
        fatal.add(step)
    raise ValueError(f"{_MOST_ATTEMPTS} or more of its objects crash the kernel as they load")


def _step_that_ends_a_child(load: Load, fatal: set[int]) -> int:
    shared = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))

    def rehearse() -> None:
        with contextlib.suppress(ValueError):  # The real load will report it.
            load(fatal, lambda step: setattr(shared, "value", step))
        shared.value = 0

    child = processes.spawn(rehearse)
    try:
        os.waitpid(child, 0)
    except KeyboardInterrupt:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    return shared.value
