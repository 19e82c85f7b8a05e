"""What each platform offers in its own way. `linux/system.py` has the same names, and says what they are for."""

from __future__ import annotations

import functools
import os
import select
import signal
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelexec_kernel.platforms.portable.tracking import Descendants

CAN_FORK_A_WORKER = False  # Some of Apple's libraries crash in a fork.
CAN_GROW_STACK = False
SPARE_SIGNAL = int(signal.SIGUSR2)


@functools.lru_cache(maxsize=1)
def _tracker(own_pid: int) -> Descendants:
    from kernelexec_kernel.platforms.portable.tracking import Descendants  # Most importers have no need of psutil.

    return Descendants(own_pid)


def children(pid: int) -> list[int]:
    return [process.pid for process, parent in _tracker(os.getpid()).scan().items() if parent == pid]


def set_name(name: str) -> None:
    """Does nothing, since the host does not go by names here."""


def adopt_orphans(mark: str | None = None) -> None:
    """Orphans go to init here, so they are known by a `mark` in their environment."""
    _tracker(os.getpid()).mark = mark


def allow_measuring() -> None:
    """Does nothing, since no process is hidden from the host here."""


def note_child(pid: int) -> None:
    if _tracker.cache_info().currsize:  # A template follows none of its children.
        _tracker(os.getpid()).expect_session(pid)


def kill_target(worker: int) -> int:
    """Returns the worker's group, which is the only sure way to its children."""
    return -worker


def watch_for_hang_up(events: select.poll, connection: int) -> None:
    """Does nothing, so the process that reads the connection has to notice its end."""


def return_free_memory() -> None:
    """Does nothing, since only glibc has to be asked."""


def path_of(file: IO[Any]) -> str:
    """Returns where an open file was when it was opened, if the directory has not changed since."""
    return os.path.abspath(str(file.name))


def path_to_descriptor(descriptor: int) -> str | None:
    return None
