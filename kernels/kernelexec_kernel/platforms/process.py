"""What is known of a process at one moment."""

import signal
from typing import NamedTuple

# The engine's processes go by these names. A cell's process may lie about its own.
KEEPER, FORMER_FRONT, WORKER = b"kx-keeper", b"kx-former", b"kx-worker"
SNAPSHOT, AUTOSAVER = b"kx-snapshot", b"kx-autosave"
LAST_WORDS = signal.SIGVTALRM
"""This ends a worker. Python's first writes its stack, even from inside native code."""


class ProcessRecord(NamedTuple):
    pid: int
    parent: int
    started: float
    threads: int = 1
    state: bytes = b"S"
    """This is the letter that `ps` shows. Only Linux fills in the fields after it."""
    name: bytes = b""
    group: int = 0
    session: int = 0
    is_dying: bool = False
    """This says whether it is exiting, or has been sent SIGKILL and has yet to run."""
    reaped_seconds: float = 0
    """This is the CPU time of the children that it has waited for."""
    lineage: int = 0
    """This is where the stack began. A fork keeps this, `exec` changes it, and it is 0 for a process that hides it."""
    path: str = ""
    """This is the process's folder in /proc."""

    @property
    def identity(self) -> tuple[int, float]:
        return self.pid, self.started

    @property
    def is_frozen(self) -> bool:
        return self.name in (SNAPSHOT, AUTOSAVER)

    @property
    def is_zombie(self) -> bool:
        return self.state in b"ZX" and self.threads <= 1


def in_order_of_loss(snapshots: list[ProcessRecord]) -> list[ProcessRecord]:
    """Returns snapshots in the order in which they make room: autosaves first, then the oldest."""
    return sorted(snapshots, key=lambda each: (each.name != AUTOSAVER, each.started, each.pid))
