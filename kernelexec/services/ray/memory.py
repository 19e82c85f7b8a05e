"""How much memory a node has for new sessions."""

import contextlib
from pathlib import Path

from kernelexec.limits.budget import MEGABYTE

SESSION_MEGABYTES = 32
"""What is set aside for a session that is too new to show in a measurement."""

# A container's own control group, v2 and v1: the folder, the limit, the use, and the part that is only cache.
_GROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_megabytes(root: Path = Path("/")) -> float:
    sizes = [_field(root / "proc/meminfo", "MemAvailable:") * 1024]
    for name, limit, used, cache in _GROUPS:
        folder = root / name
        with contextlib.suppress(OSError, ValueError):
            unused = int((folder / limit).read_text()) - int((folder / used).read_text())
            sizes.append(unused + _field(folder / "memory.stat", cache))
    return min(sizes) / MEGABYTE


def room_in(free: float, max_memory: float | None) -> int:
    """How many sessions can start, such that the last of them could still use all of its `max_memory`."""
    return max(0, int((free - (max_memory or 0)) // SESSION_MEGABYTES))


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])
