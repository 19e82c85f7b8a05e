"""How much one kernel may use."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

MEGABYTE = 2**20


@dataclass(frozen=True)
class DiskLimit:
    size: float
    own: Sequence[Path]
    """These folders are made by the engine, and charged in full."""
    temporary: Sequence[Path]
    """These folders are inside `own`, and may be emptied."""
    shared: Sequence[Path]
    """These folders are the caller's, and are charged by how much they grow."""
    room_for_copies: float
    """This much of the exchange folder is not charged while the engine has copies there."""
    keeps_copies: bool
    """This says whether it always has, because snapshots are files."""


@dataclass(frozen=True)
class KernelLimits:
    """Sizes are in bytes, and infinity means no limit."""

    memory: float = math.inf
    snapshot_memory: float = math.inf
    snapshots: int = sys.maxsize
    processes: float = math.inf
    tasks: float = math.inf
    """This is for threads and processes together."""
    disk: DiskLimit | None = None


def megabytes(size: float) -> str:
    return f"{size / MEGABYTE:.10g} MB"
