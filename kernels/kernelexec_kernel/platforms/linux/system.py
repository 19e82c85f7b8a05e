"""What each platform offers in its own way. `portable/system.py` has the same names."""

from __future__ import annotations

import contextlib
import os
import select
import signal
from typing import IO, Any

from kernelexec_kernel.platforms.linux import proc, syscalls

CAN_FORK_A_WORKER = True
CAN_GROW_STACK = True
SPARE_SIGNAL = int(signal.SIGRTMIN) + 2

_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36

children = proc.children


def set_name(name: str) -> None:
    """Names this process for the host, and for `ps` and `top`."""
    syscalls.libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def adopt_orphans(mark: str | None = None) -> None:
    """Keeps daemons among this process's descendants, where they can be found and ended."""
    with contextlib.suppress(OSError):  # gVisor may lack it.
        syscalls.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def allow_measuring() -> None:
    """Lets the host look closely at the memory of this process, which a sandbox's front has forbidden for its own."""
    syscalls.set_dumpable(True)


def note_child(pid: int) -> None:
    """Does nothing, since Linux keeps track of a new child."""


def kill_target(worker: int) -> int:
    """Returns the id to signal in order to end a worker. Its helpers can be found afterwards."""
    return worker


def watch_for_hang_up(events: select.poll, connection: int) -> None:
    """Has `events` report the end of a connection, and not its data."""
    events.register(connection, select.POLLRDHUP)


def return_free_memory() -> None:
    """Returns free memory to the system. glibc keeps what a drawing has freed, and an idle session would hold it."""
    if hasattr(syscalls.libc, "malloc_trim"):
        syscalls.libc.malloc_trim(0)


def path_of(file: IO[Any]) -> str:
    """Returns where an open file is now."""
    return os.readlink(f"/proc/self/fd/{file.fileno()}")


def path_to_descriptor(descriptor: int) -> str | None:
    """Returns a path at which another process can open one of this one's descriptors."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"
