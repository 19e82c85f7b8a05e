"""Libraries with native thread pools, which a fork leaves without their threads."""

from __future__ import annotations

import contextlib

from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.workers.python import forking

_OMP_PAUSE_SOFT = 1
_REPLACEABLE_THREADS = {b"jemalloc_bg_thd\n", b"tqdm_monitor\n"}


def have_own_threads() -> bool:
    """Tells whether a library has threads that a fork would lose, as ZeroMQ, gRPC and Java do. Those name theirs."""
    names = {proc.read(f"self/task/{each}/comm") for each in proc.numbers_in("self/task")}
    return bool(names - _REPLACEABLE_THREADS - {proc.read("self/comm"), b""})


def pause_openmp() -> None:
    """Stops OpenMP's threads, which come back by themselves at the next parallel region."""
    for library in forking.loaded_libraries("libgomp"):
        with contextlib.suppress(AttributeError):
            library.omp_pause_resource_all(_OMP_PAUSE_SOFT)
