"""How much one kernel may use."""

import math
from dataclasses import dataclass

MEGABYTE = 2**20


@dataclass(frozen=True)
class Limits:
    """Sizes are in bytes, and infinity means no limit."""

    memory: float
    snapshot_memory: float
    snapshots: int
    processes: float = math.inf
    tasks: float = math.inf


def megabytes(size: float) -> str:
    return f"{size / MEGABYTE:.10g} MB"
