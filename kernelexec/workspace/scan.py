"""A bounded record of which files are in a folder, from their status alone."""

import os
import stat
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from kernelexec.workspace.descriptors import open_directory

MAX_DEPTH = 64
# File times can come from a clock that ticks only 100 times a second.
TICK_NS = 12_000_000
SECOND_NS = 1_000_000_000

_CLUTTER = frozenset({"__pycache__", ".ipynb_checkpoints", ".git", "node_modules"})
_ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta"})

FileId = tuple[int, int, int]
# The directories at one depth, each behind its sort key.
_Level = list[tuple[int, int, str]]


class Signature(NamedTuple):
    """What the status says of a file. Code can set `mtime_ns` as it likes, but not `ctime_ns`."""

    inode: int = 0
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    mode: int = 0
    links: int = 0

    @property
    def file(self) -> FileId:
        """Returns what the several names of one file have in common, until it is written."""
        return self.inode, self.size, self.mtime_ns

    @property
    def is_regular(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def looks_like(self, other: "Signature") -> bool:
        return (self.size, self.mtime_ns) == (other.size, other.mtime_ns)

    def is_recent(self, now_ns: int) -> bool:
        """Tells whether one more write could leave the file's times as they are."""
        # A time with no fraction is from a file system that keeps whole seconds, or even ones.
        tick_ns = TICK_NS if self.ctime_ns % SECOND_NS else 2 * SECOND_NS + TICK_NS
        return abs(now_ns - self.ctime_ns) < tick_ns and self.is_regular


def signature_of(status: os.stat_result) -> Signature:
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    return Signature(status.st_ino, size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode, status.st_nlink)


@dataclass(slots=True)
class Scan:
    """Paths are relative and spelled as on disk; the root's is the empty string."""

    started_ns: int = 0
    files: dict[str, Signature] = field(default_factory=dict)
    """This has everything but directories. The size of a link or a special file is 0."""
    directories: dict[str, bool] = field(default_factory=dict)
    """This has each directory that was met, with whether all of its entries were seen."""
    over_limit: bool = False
    too_deep: bool = False
    modes: dict[str, int] = field(default_factory=dict)
    """These are the modes of the directories below the root."""

    def covers(self, path: str) -> bool:
        """Tells whether the scan would have seen a file at this path, had there been one."""
        while path:
            path = path.rpartition("/")[0]
            if path in self.directories:
                return self.directories[path]
        return False


def scan(
    root: str,
    limit: int,
    *,
    nested_limit: int | None = None,
    skip_clutter: bool = True,
    ignored: Collection[str] = (),
    on_directory: Callable[[int], None] | None = None,
) -> Scan:
    """Looks at up to `limit` entries, of which up to `nested_limit` are below the top level.

    Shallow directories come first; among those the small, then the newly changed. Clutter is caches,
    `.git`, `node_modules` and virtual environments. The `ignored` names are left out at the top level.
    `on_directory` gets each open directory before it is read.
    """
    found = Scan(time.time_ns(), {}, {"": False})
    level: _Level = [(0, 0, "")]
    for _ in range(MAX_DEPTH + 1):
        below: _Level = []
        for _, _, directory in sorted(level):
            count = _visit(
                root, directory, limit, skip_clutter, () if directory else ignored, on_directory, found, below
            )
            if count > limit:
                # The rest of this level is larger still, but there may be small directories below.
                found.over_limit = True
                limit -= _share(limit)
                break
            limit -= count
        if not below:
            return found
        if nested_limit is not None:
            limit = min(limit, nested_limit)
        level = below
    found.too_deep = True
    return found


def _share(limit: int) -> int:
    """Returns how much of the remaining limit goes to a directory that does not fit."""
    return (limit + 1) // 2


def _visit(
    root: str,
    directory: str,
    limit: int,
    skip_clutter: bool,
    ignored: Collection[str],
    on_directory: Callable[[int], None] | None,
    found: Scan,
    below: _Level,
) -> int:
    """Records a directory in `found`, adds its subdirectories to `below`, and returns how many names were read."""
    try:
        fd = open_directory(root, directory.split("/") if directory else ())
    except OSError as error:
        # A directory that is gone is known to hold nothing. One that cannot be read is unknown.
        found.directories[directory] = isinstance(error, FileNotFoundError)
        return 0
    names: list[str] = []
    try:
        if on_directory:
            on_directory(fd)
        with os.scandir(fd) as entries:
            names = list(islice((entry.name for entry in entries if entry.name not in ignored), limit + 1))
        if skip_clutter and directory and not _ENVIRONMENT_MARKERS.isdisjoint(names):
            return 0
        fits = len(names) <= limit
        prefix = directory and directory + "/"
        for name in names if fits else names[: _share(limit)]:
            try:
                status = os.lstat(name, dir_fd=fd)
            except FileNotFoundError:
                continue
            path, mode = prefix + name, status.st_mode
            if not stat.S_ISDIR(mode):
                found.files[path] = signature_of(status)
                continue
            found.directories[path] = False
            found.modes[path] = mode
            if not (skip_clutter and name in _CLUTTER):
                below.append((status.st_size, -status.st_mtime_ns, path))
        found.directories[directory] = fits
    except OSError:
        pass  # The directory stays marked as not fully seen.
    finally:
        os.close(fd)
    return len(names)
