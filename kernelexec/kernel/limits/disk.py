"""The limit on disk use. It stops growth rather than size, so that a session which is over can still clean up."""

import contextlib
import errno
import os
import stat
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from kernelexec.errors import WorkspaceError
from kernelexec.kernel.activity import Violation
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.limits.budget import MEGABYTE, DiskLimit, megabytes
from kernelexec.kernel.limits.sampler import Listing, Sampler
from kernelexec.workspace import remove_tree
from kernelexec_kernel.platforms.process import ProcessRecord

# An empty file takes no block, but a million of them still fill a disk.
ENTRY_BYTES = 4096
MAX_DEPTH = 128
_MOVED_MEANWHILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
# What a session that is over its limit may still add, on its way to cleaning up.
_SLACK = MEGABYTE
_ROUTINE_SECONDS = 1.0
_SHORT_CELL_SECONDS = 0.01
_REST_FACTOR = 20
_ROUTINE_REST_FACTOR = 100


class DiskUsage:
    """Adds up allocated bytes, with no link followed and no file counted twice."""

    def __init__(self) -> None:
        self.size = 0
        self.hidden = 0
        """This is how many folders could not be looked into."""
        self._seen: set[tuple[int, int]] = set()

    def add_path(self, path: Path) -> int:
        """Returns how much that added."""
        before = self.size
        self._add_entry(None, str(path), 0)
        return self.size - before

    def add_deleted_files(self, open_files: Iterable[os.stat_result]) -> int:
        """Adds those of the open files that have been deleted and are still on the disk, and returns their bytes."""
        before = self.size
        for status in open_files:
            if not status.st_nlink and self._is_new(status):
                self.size += status.st_blocks * 512
        return self.size - before

    def _add_entry(self, parent: int | None, name: str, depth: int) -> None:
        try:
            status = os.lstat(name, dir_fd=parent)
            is_new = self._is_new(status)
            self.size += max(ENTRY_BYTES, status.st_blocks * 512 if is_new else 0)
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


class DiskGuard:
    def __init__(self, kernel: Kernel, sampler: Sampler, limit: DiskLimit) -> None:
        """Walks the folders, so it is not for the engine's loop."""
        self._activity = kernel.activity
        self._exchange = kernel.exchange.root
        self._sampler = sampler
        self._limit = limit
        self._lock = threading.Lock()
        self._filesystems = list(
            {os.stat(path).st_dev: path for path in (*limit.own, *limit.shared) if path.exists()}.values()
        )
        self._shared_at_start = DiskUsage()
        for path in limit.shared:
            self._shared_at_start.add_path(path)
        self._ceiling: float | None = None
        """This is None until the first walk, since the workspace may have been filled under an earlier kernel."""
        self._glanced_level = self._level = filesystem_use(self._filesystems)
        self._headroom = 0.0
        self._unseen_growth = 0
        self._routine_due = self._rested = 0.0
        self._walk_seconds = 0.0
        """A walk between cells took this long. The files that a running cell adds must not excuse it from one."""
        self._clocks: dict[int, int] = {}
        self._breached_at: int | None = None
        self._is_unsettled = False
        # What the sandbox mounts beneath /tmp, such as an interpreter, would come off with its mount point.
        self._mount_points = set((kernel.folder / "tmp").iterdir())
        self._walk(cell_ended=False)

    def is_suspect(self) -> bool:
        """Tells cheaply whether the file systems have filled by enough to put the session over its limit."""
        level = filesystem_use(self._filesystems)
        self._headroom -= max(0, level - self._glanced_level)  # What is freed may be someone else's.
        self._glanced_level = level
        return self._is_unsettled or self._headroom < 0

    def is_worth_settling(self, cell_seconds: float) -> bool:
        """Tells whether to measure after a cell: if the session may be over, or a walk is short next to the cell."""
        is_over = (self._ceiling or 0) > self._limit.size
        return (
            is_over or self.is_suspect() or cell_seconds > max(_SHORT_CELL_SECONDS, _REST_FACTOR * self._walk_seconds)
        )

    def look(self) -> bool:
        """Walks the folders if that is called for. Returns whether it did."""
        now = time.monotonic()
        # Space that others free can hide the growth from a glance, so there are routine walks too.
        if now < self._routine_due and (now < self._rested or not self.is_suspect()):
            return False
        self._walk(cell_ended=False)
        return True

    def settle(self) -> None:
        """Walks the folders between a cell's end and its result, so that the right cell is blamed."""
        self._walk(cell_ended=True)

    def measure(self) -> int:
        """Returns the bytes that are charged now."""
        return self._measure(self._sampler.listing())[0]

    def _walk(self, *, cell_ended: bool) -> None:
        with self._lock:
            began, phase = time.thread_time(), self._activity.phase
            level, listing = filesystem_use(self._filesystems), self._sampler.listing()
            size, temporary, is_blind = self._measure(listing)
            # What goes on in a folder that cannot be measured is taken to be all that goes on in its filesystem.
            self._unseen_growth = max(0, self._unseen_growth + level - self._level) if is_blind else 0
            size += int(self._limit.size + self._unseen_growth) if is_blind else 0
            is_over = self._ceiling is not None and size > self._ceiling
            if is_over:
                self._report(listing, phase, is_blind)
            is_quiet = cell_ended or not self._activity.is_busy
            if size > self._limit.size >= size - temporary and is_quiet and self._ceiling is not None:
                self._empty_temporary_folders()
                size, level = size - temporary, filesystem_use(self._filesystems)
            self._is_unsettled = (self._is_unsettled or is_over) and not is_quiet
            allowed = size + _SLACK if size > self._limit.size else self._limit.size
            self._ceiling = allowed if is_over or self._ceiling is None else min(self._ceiling, allowed)
            self._level = self._glanced_level = level
            self._headroom = self._ceiling - size
            self._clocks = listing.clocks
            seconds = time.thread_time() - began
            if is_quiet:
                self._walk_seconds = seconds
            self._rested = time.monotonic() + seconds
            self._routine_due = time.monotonic() + max(_ROUTINE_SECONDS, _ROUTINE_REST_FACTOR * seconds)

    def _measure(self, listing: Listing) -> tuple[int, int, bool]:
        """Returns the size that is charged, the temporary folders' part of it, and whether anything was hidden."""
        tally, closed = DiskUsage(), self._activity.payloads_closed
        exchange = tally.add_path(self._exchange)
        if self._activity.payloads_opened != closed or self._limit.keeps_copies:
            exchange = int(max(0, exchange - self._limit.room_for_copies))
        temporary = sum(map(tally.add_path, self._limit.temporary))
        own = sum(map(tally.add_path, self._limit.own))
        grown = max(0, sum(map(tally.add_path, self._limit.shared)) - self._shared_at_start.size)
        deleted = sum(map(tally.add_deleted_files, map(self._sampler.open_files, listing.running + listing.frozen)))
        return exchange + temporary + own + grown + deleted, temporary, tally.hidden > self._shared_at_start.hidden

    def _report(self, listing: Listing, phase: int, is_blind: bool) -> None:
        limit = f"disk limit of {megabytes(self._limit.size)} (max_disk)"
        if is_blind:
            limit += f", which a folder that is unreadable or over {MAX_DEPTH} levels deep counts as filling"
        # With no cell to interrupt, growth that goes on can only be stopped by ending whatever has been running.
        writers: list[ProcessRecord] = []
        if self._breached_at == phase == self._activity.phase and not self._activity.is_busy:
            writers = [each for each in listing.running if listing.clocks[each.pid] != self._clocks.get(each.pid)]
        self._breached_at = phase
        self._activity.enforce(
            Violation("out_of_disk", limit), (lambda: self._sampler.kill(writers)) if writers else None
        )

    def _empty_temporary_folders(self) -> None:
        for folder in self._limit.temporary:
            with contextlib.suppress(OSError, WorkspaceError):
                for entry in list(folder.iterdir()):
                    if entry not in self._mount_points:
                        remove_tree(entry)
        self._activity.add_notice("The temporary folders were emptied to get back under the disk limit.")
