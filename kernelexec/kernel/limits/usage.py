"""Measuring folders that untrusted code writes to, possibly at the same moment."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from kernelexec.kernel.limits.tree import Process

# An empty file takes no block, but a million of them still fill a disk.
ENTRY_BYTES = 4096
MAX_DEPTH = 128
_MOVED_MEANWHILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class Tally:
    """Allocated bytes, with no link followed and no file counted twice."""

    def __init__(self) -> None:
        self.size = 0
        self.hidden = 0
        """How many folders could not be looked into."""
        self._seen: set[tuple[int, int]] = set()

    def add_path(self, path: Path) -> int:
        """Returns how much that added."""
        before = self.size
        self._add_entry(None, str(path), 0)
        return self.size - before

    def add_deleted_files(self, process: Process) -> int:
        """The files that have no name any more, and that `process` keeps on the disk. Returns how much they added."""
        before = self.size
        with contextlib.suppress(OSError), os.scandir(f"/proc/{process.path}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    status = descriptor.stat()
                    if stat.S_ISREG(status.st_mode) and not status.st_nlink and self._is_new(status):
                        self.size += status.st_blocks * 512
        return self.size - before

    def _add_entry(self, parent: int | None, name: str, depth: int) -> None:
        try:
            status = os.lstat(name, dir_fd=parent)
            is_new = self._is_new(status)
            self.size += max(ENTRY_BYTES, status.st_blocks * 512 * is_new)
            if is_new and stat.S_ISDIR(status.st_mode):
                self._add_folder(parent, name, depth)
        except OSError as error:
            self.hidden += error.errno not in _MOVED_MEANWHILE

    def _add_folder(self, parent: int | None, name: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise OSError("too deep")
        folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            for entry in os.listdir(folder):
                self._add_entry(folder, entry, depth + 1)
        finally:
            os.close(folder)

    def _is_new(self, status: os.stat_result) -> bool:
        known = len(self._seen)
        self._seen.add((status.st_dev, status.st_ino))
        return len(self._seen) > known


def filesystem_use(paths: Iterable[Path]) -> int:
    """Grows at least as fast as a tally of anything on these filesystems, unless something else is freed."""
    used = 0
    for path in paths:
        with contextlib.suppress(OSError):
            figures = os.statvfs(path)
            used += (figures.f_blocks - figures.f_bfree) * figures.f_frsize
            used += (figures.f_files - figures.f_ffree) * ENTRY_BYTES
    return used
