"""Copies this process so that the copy is a child of the front, where a cell's `os.wait()` cannot see it."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator

from kernelexec_kernel.workers.python import forking


def thread_count() -> int:
    """Native threads included."""
    return len(os.listdir("/proc/self/task"))


def by_fork() -> int | None:
    """Forks twice, which gives libraries their say. Returns 0 in the copy, whose pid the original does not learn."""
    with _child_signal_hidden():
        middle = forking.fork()
        if middle == 0:
            with contextlib.suppress(OSError):
                if forking.fork() == 0:
                    return 0
            os._exit(0)
        with contextlib.suppress(ChildProcessError):  # A cell may reap children by itself.
            os.waitpid(middle, 0)
    return None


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
    """No library hears of it, so it is sound only with one thread."""
    pid = forking.clone_as_sibling()
    return by_fork() if pid is None else pid
