"""Copies this process so that the copy is a child of the front, where a cell's `os.wait()` cannot see it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

from kernelexec_kernel import processes, syscalls

_PR_GET_TID_ADDRESS = 40
_CLONE_PARENT, _CLONE_CHILD_CLEARTID, _CLONE_CHILD_SETTID = 0x8000, 0x200000, 0x1000000
_libc_holding_gil = ctypes.PyDLL(None, use_errno=True)


def thread_count() -> int:
    """Native threads included."""
    return len(os.listdir("/proc/self/task"))


def by_fork() -> int | None:
    """Forks twice, which gives libraries their say. Returns 0 in the copy, whose pid the original does not learn."""
    # Python's hooks are needed only to clear up after Python's threads.
    fork = processes.fork if len(sys._current_frames()) > 1 else _fork_natively
    with _child_signal_hidden():
        middle = fork()
        if middle == 0:
            with contextlib.suppress(OSError):
                if _fork_natively() == 0:
                    return 0
            os._exit(0)
        with contextlib.suppress(ChildProcessError):  # A cell may reap children by itself.
            os.waitpid(middle, 0)
    return None


def _fork_natively() -> int:
    return _checked(_libc_holding_gil.fork())


def _checked(pid: int) -> int:
    if pid == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


@contextlib.contextmanager
def _child_signal_hidden() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler):
        yield
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        with contextlib.suppress(ChildProcessError):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):  # One of the cell's may have ended.
                signal.raise_signal(signal.SIGCHLD)


def quietly() -> int | None:
    """One system call at a third of the cost, of which no library hears. Sound with one thread."""
    arguments = _clone_arguments()
    return _checked(_libc_holding_gil.syscall(*arguments)) if arguments else by_fork()


def quietly_despite_threads() -> int | None:
    """For when a fork could hang this process: OpenBLAS's handler does, if another thread is using its pool.

    The copy is fit only for saving its variables.
    """
    interval = sys.getswitchinterval()
    # The copy must not be asked for the GIL by a thread that it does not have.
    sys.setswitchinterval(0.05)
    try:
        time.sleep(2 * interval)
        ctypes.pythonapi.PyOS_BeforeFork()
        pid = None
        try:
            pid = quietly()
        finally:
            (ctypes.pythonapi.PyOS_AfterFork_Child if pid == 0 else ctypes.pythonapi.PyOS_AfterFork_Parent)()
        return pid
    finally:
        sys.setswitchinterval(interval)


_last_cpu_seconds: dict[int, float] = {}


def python_threads_are_computing() -> bool:
    """Whether another thread is outside the waits of the standard library, and has been using the processor."""
    previous, computing = dict(_last_cpu_seconds), False
    _last_cpu_seconds.clear()
    for ident, frame in sys._current_frames().items():
        waiting = frame.f_globals.get("__name__", "").startswith(("threading", "concurrent.", "selectors", "multiproc"))
        if ident != threading.get_ident() and not waiting:
            with contextlib.suppress(OSError):
                used = _last_cpu_seconds[ident] = time.clock_gettime(time.pthread_getcpuclockid(ident))
                computing |= used - previous.get(ident, 0.0) > 0.001
    return computing


@functools.cache
def _clone_arguments() -> tuple[ctypes.c_long, ...] | None:
    address = ctypes.c_void_p()
    if syscalls.MACHINE not in syscalls.MACHINES or processes.libc.prctl(_PR_GET_TID_ADDRESS, ctypes.byref(address)):
        return None
    if not address.value or ctypes.c_int.from_address(address.value).value != os.getpid():
        return None
    flags = _CLONE_PARENT | _CLONE_CHILD_CLEARTID | _CLONE_CHILD_SETTID | signal.SIGCHLD
    # The C library keeps the thread's id there. Architectures differ on which of the last two arguments names it.
    return tuple(map(ctypes.c_long, (syscalls.number("clone") or 0, flags, 0, 0, address.value, address.value)))
