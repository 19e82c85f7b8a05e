"""How much memory and processor time the machine has, or the control groups that hold this process."""

import contextlib
import functools
import os
from pathlib import Path
from typing import NamedTuple

_MOST_RESERVED = 2 * 2**30


class _Group(NamedTuple):
    limit: int
    use: Path
    cache: tuple[str, str]
    """These fields of its `memory.stat` are the part of its use that Linux can take back."""


@functools.cache
def machine_memory() -> int:
    """Returns the bytes that this process and its children can have in all."""
    return min((group.limit for group in _groups(Path("/"))), default=_physical_memory())


def free_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that they can still take."""
    import psutil  # Many hosts never ask.

    sizes = [psutil.virtual_memory().available]
    for limit, use, cache in _groups(root):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(limit - int(use.read_text()) + _field(use.with_name("memory.stat"), *cache))
    return min(sizes)


def is_short_of_memory() -> bool:
    """Tells whether so little is free that the system may soon kill something."""
    with contextlib.suppress(OSError, ValueError):
        return free_memory() < min(machine_memory() / 10, _MOST_RESERVED)
    return False


@functools.cache
def processor_quota(root: Path = Path("/")) -> float | None:
    """Returns how many cores' time the control groups allow, if they limit that."""
    quotas = []
    for path in _group_paths(root):
        for top, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with contextlib.suppress(OSError, ValueError):
                folder = root / "sys/fs/cgroup" / top / path
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                quotas.append(quota / period)
    return min((each for each in quotas if each > 0), default=None)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _group_paths(root: Path) -> set[Path]:
    """Returns this process's groups and those above them. A container sees its own at the top."""
    paths = {Path()}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2]).relative_to("/")
            paths |= {own, *own.parents}
    return paths


@functools.cache
def _groups(root: Path) -> list[_Group]:
    """Returns the groups, of version 2 or 1, that have a limit."""
    found = []
    for path in _group_paths(root):
        for top, limit, use, cache in (
            ("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
            (
                "sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                ("total_active_file", "total_inactive_file"),
            ),
        ):
            with contextlib.suppress(OSError, ValueError):
                folder = root / top / path
                found.append(_Group(int((folder / limit).read_text()), folder / use, cache))
    return [group for group in found if group.limit < _physical_memory()]


def _field(path: Path, *names: str) -> int:
    """Returns the sum of some fields of a file."""
    words = path.read_text().split()
    return sum(int(words[words.index(name) + 1]) for name in names)
