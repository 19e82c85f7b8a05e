"""How much one kernel may use."""

import contextlib
import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path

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


@functools.cache
def machine_memory() -> int:
    """Returns the machine's memory in bytes, or the limit of a control group that holds this process."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for path in (Path(group), *Path(group).parents):
                name = f"memory/{path}/memory.limit_in_bytes" if "memory" in controllers else f"{path}/memory.max"
                with contextlib.suppress(OSError, ValueError):
                    sizes.append(int(Path(f"/sys/fs/cgroup/{name}").read_text()))
    return min(sizes)
