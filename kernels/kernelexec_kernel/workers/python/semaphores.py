"""multiprocessing's locks without /dev/shm, which a Landlock sandbox would have to share with the host."""

from __future__ import annotations

import _multiprocessing
import ctypes
import mmap
from typing import Any

from kernelexec_kernel.processes import libc
from kernelexec_kernel.workers.python import imports

_Named: Any = _multiprocessing.SemLock


class _Anonymous:
    """A semaphore in memory that forked children share. Spawned ones would need a name, and cannot have one."""

    SEM_VALUE_MAX = _Named.SEM_VALUE_MAX
    _rebuild = _Named._rebuild

    def __init__(self, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> None:
        if not unlink:  # The name has to last, for a spawned process to open.
            raise PermissionError('in this sandbox only multiprocessing\'s "fork" start method has locks')
        self._memory = mmap.mmap(-1, mmap.PAGESIZE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        if libc.sem_init(ctypes.c_void_p(address), 1, value):
            raise ValueError(f"a semaphore cannot start at {value}")
        self._semaphore = _Named._rebuild(address, kind, maxvalue, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._semaphore, name)


def install() -> None:
    _multiprocessing.SemLock = _Anonymous
    imports.after_import("joblib.parallel", _use_threads)
    imports.after_import("threadpoolctl", _ask_the_linker)


def _use_threads(parallel: Any) -> None:
    """joblib's usual backend spawns its workers."""
    parallel.BACKENDS["loky"] = parallel.BACKENDS["threading"]


def _ask_the_linker(threadpoolctl: Any) -> None:
    """scikit-learn lists the loaded libraries with it, and a Landlock sandbox cannot read /proc/self/maps."""
    controller = getattr(threadpoolctl, "ThreadpoolController", None)
    if controller and hasattr(controller, "_find_libraries_with_dl_iterate_phdr"):
        controller._find_libraries_with_linux = controller._find_libraries_with_dl_iterate_phdr
