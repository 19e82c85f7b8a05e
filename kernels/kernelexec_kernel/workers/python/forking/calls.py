"""The ways to copy this process.

The C library's `fork` gives each library its say, and OpenBLAS uses that to stop its pool of threads. If another thread
is using the pool, that never ends. A bare `clone` is safe for the original, but leaves the copy with pools that have
lost their threads.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import itertools
import operator
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from kernelexec_kernel import syscalls
from kernelexec_kernel.workers.python.forking.libraries import loaded_libraries
from kernelexec_kernel.workers.python.forking.threads import libc_holding_gil, standstill

_PR_GET_TID_ADDRESS = 40
_CLONE_PARENT, _CLONE_CHILD_CLEARTID, _CLONE_CHILD_SETTID = 0x8000, 0x200000, 0x1000000

_has_lost_pools = False
_has_lost_locks = False


def is_unfit() -> bool:
    """Whether this is a copy whose libraries may wait for threads that it lacks. It can only save its variables."""
    return _has_lost_pools or _has_lost_locks


def fork() -> int:
    """Python's own hooks run only where there are Python threads to clear up after."""
    global _has_lost_pools, _has_lost_locks
    if len(sys._current_frames()) == 1:
        return _checked(_native_call(bare=_has_lost_pools)())
    blas = loaded_libraries("openblas")
    with standstill() as still:
        bare = any(map(_has_pool, blas)) and not still.is_complete()
        pid = _checked(_between_hooks(_native_call(bare=bare)))
    if pid == 0:
        _has_lost_pools, _has_lost_locks = bare, still.has_interrupted_work()
        _free_numpy_lock()
    return pid


def clone_as_sibling() -> int | None:
    """One system call at a third of a fork's cost. Sound with one thread. None if this machine does not allow it."""
    arguments = _clone_arguments(_CLONE_PARENT)
    return _checked(libc_holding_gil.syscall(*arguments)) if arguments else None


def _native_call(*, bare: bool) -> Callable[[], int]:
    if not bare:
        return libc_holding_gil.fork
    arguments = _clone_arguments(0)
    if not arguments:
        raise OSError(errno.EBUSY, "another thread may be using BLAS, which a fork would hang")
    return functools.partial(libc_holding_gil.syscall, *arguments)


def _between_hooks(native_call: Callable[[], int]) -> int:
    """What `os.fork` does around its own call.

    The steps are chained in C. Any bytecode among them could hand the GIL to a thread that the copy does not have.
    """
    python, run = ctypes.pythonapi, operator.methodcaller("__call__")
    steps = map(run, [python.PyOS_BeforeFork, native_call])
    pid, same_pid = itertools.tee(itertools.islice(steps, 1, None))
    afterwards = map({0: python.PyOS_AfterFork_Child}.get, same_pid, [python.PyOS_AfterFork_Parent])
    next(map(run, afterwards))
    return int(next(pid))


def _free_numpy_lock() -> None:
    """As Python does for its own modules. Every save reads NumPy's random state, which takes this lock."""
    with contextlib.suppress(KeyError, AttributeError):
        sys.modules["numpy.random"].mtrand._rand._bit_generator.lock._at_fork_reinit()


def _has_pool(openblas: Any) -> bool:
    """Each fork stops it, and the next large job starts it again."""
    try:
        return bool(ctypes.c_int.in_dll(openblas, "blas_server_avail").value)
    except ValueError:
        return True


def _checked(pid: int) -> int:
    if pid == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


@functools.cache
def _clone_arguments(flags: int) -> tuple[ctypes.c_long, ...] | None:
    address = ctypes.c_void_p()
    if syscalls.MACHINE not in syscalls.MACHINES or libc_holding_gil.prctl(_PR_GET_TID_ADDRESS, ctypes.byref(address)):
        return None
    if not address.value or ctypes.c_int.from_address(address.value).value != os.getpid():
        return None
    flags |= _CLONE_CHILD_CLEARTID | _CLONE_CHILD_SETTID | signal.SIGCHLD
    # The C library keeps the thread's id there. Architectures differ on which of the last two arguments names it.
    return tuple(map(ctypes.c_long, (syscalls.number("clone") or 0, flags, 0, 0, address.value, address.value)))
