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
from collections.abc import Callable, Iterable

from kernelexec_kernel import syscalls
from kernelexec_kernel.workers.python.forking.libraries import loaded_libraries
from kernelexec_kernel.workers.python.forking.threads import libc_holding_gil, standstill

_PR_GET_TID_ADDRESS = 40
_CLONE_PARENT, _CLONE_CHILD_CLEARTID, _CLONE_CHILD_SETTID = 0x8000, 0x200000, 0x1000000
_MOST_ATTEMPTS = 3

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
    has_blas, attempts, pid = bool(loaded_libraries("openblas")), 0, None
    while pid is None:
        attempts += 1
        with standstill() as still:
            bare = has_blas and (attempts > _MOST_ATTEMPTS or not still.is_complete())
            condition = still.whether_it_lasts() if has_blas and not bare else [True]
            pid = _between_hooks(_native_call(bare=bare), condition)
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


def _between_hooks(native_call: Callable[[], int], condition: Iterable[bool]) -> int | None:
    """What `os.fork` does around its own call. None if the condition, asked at the last moment, does not hold.

    The steps are chained in C. Any bytecode among them could hand the GIL to another thread, which in the original
    might then enter BLAS, and in the copy does not exist.
    """
    python, run = ctypes.pythonapi, operator.methodcaller("__call__")
    calls = itertools.chain([python.PyOS_BeforeFork], itertools.compress([native_call], condition))
    pid, same_pid = itertools.tee(itertools.islice(map(run, calls), 1, None))
    afterwards = map({0: python.PyOS_AfterFork_Child}.get, same_pid, [python.PyOS_AfterFork_Parent])
    try:
        next(map(run, afterwards))
    except (StopIteration, OSError):
        python.PyOS_AfterFork_Parent()
        return None
    return _checked(next(pid))


def _free_numpy_lock() -> None:
    """As Python does for its own modules. Every save reads NumPy's random state, which takes this lock."""
    with contextlib.suppress(KeyError, AttributeError):
        sys.modules["numpy.random"].mtrand._rand._bit_generator.lock._at_fork_reinit()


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
