"""Copies a database out of a folder and back, together with the logs that are found by its name.

A hard link would give one database two names, each with a log of its own, and they would undo each other's commits.
The functions take an open folder and a name in it, and follow no link.
"""

import contextlib
import fcntl
import os
import shutil
import sqlite3
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from kernelexec.errors import WorkspaceError
from kernelexec.workspace.descriptors import look
from kernelexec.workspace.folder import copy_regular, open_regular

_SUFFIXES = (".db", ".db3", ".sqlite", ".sqlite3", ".gpkg", ".duckdb", ".ddb")
_LOGS = ("-wal", "-journal", ".wal", ".wal.checkpoint", ".wal.recovery")
COMPANIONS = (*_LOGS, "-shm")
"""These are added to a database's name. The last is only an index, which is made again."""
_SMALLEST_PAGE = 512
# The length and the start of what SQLite's readers lock. DuckDB locks the whole file.
_READ_LOCK = (510, 2**30 + 2)
_WRITE_LOCK = (1, 2**30 + 1)
_WAIT_SECONDS = 1

State = dict[str, tuple[int, int, int]]
"""This has the size, time and inode of each file that holds data, by what its name adds to the database's."""


def is_database(fd: int, name: str) -> bool:
    with contextlib.suppress(OSError, WorkspaceError):
        status = os.lstat(name, dir_fd=fd)
        if stat.S_ISREG(status.st_mode) and name.lower().endswith(_SUFFIXES):
            return True
        if stat.S_ISREG(status.st_mode) and status.st_size % _SMALLEST_PAGE == 0:  # Few files have to be opened.
            with open(open_regular(fd, name, name), "rb") as file:
                header = file.read(16)
            return header == b"SQLite format 3\0" or header[8:12] == b"DUCK"
    return False


def is_companion(fd: int, name: str) -> bool:
    return any(name.endswith(ending) and is_database(fd, name.removesuffix(ending)) for ending in COMPANIONS)


def state_of(fd: int, name: str) -> State:
    return {
        ending: (status.st_size, status.st_mtime_ns, status.st_ino)
        for ending in ("", *_LOGS)
        if (status := _look_for_file(fd, name + ending)) and status.st_size
    }


def copy_out(fd: int, name: str, source: Path, target: Path) -> State | None:
    """Copies what has been committed. Returns the original's state, or None if it is locked or cannot be read."""
    with contextlib.suppress(BlockingIOError, sqlite3.Error):
        with open(open_regular(fd, name, name), "rb") as original:
            _lock(original.fileno(), fcntl.LOCK_SH, *_READ_LOCK)
            state = state_of(fd, name)
            if not _look_for_file(fd, f"{name}-wal") and not _is_being_written(original.fileno()):
                with open(target, "xb") as copy:
                    shutil.copyfileobj(original, copy)
                with contextlib.suppress(FileNotFoundError):
                    for ending in filter(None, state):
                        shutil.copy2(f"{source}{ending}", f"{target}{ending}", follow_symlinks=False)
                if state_of(fd, name) == state:
                    return state
                _discard(target)
        # Only SQLite can read beside a writer. Our lock has gone by now, or each would wait for the other.
        with (
            contextlib.closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True)) as live,
            contextlib.closing(sqlite3.connect(target)) as backup,
        ):
            live.executescript("BEGIN; PRAGMA schema_version")  # Unlike a backup, this gives up on a lock.
            live.backup(backup)
        return state
    _discard(target)
    return None


def copy_back(old: int, new: int, name: str, expected: State | None) -> bool:
    """Overwrites the original, unless it is in use or not as expected. Returns whether it did."""
    if (existing := look(new, name)) and not stat.S_ISREG(existing.st_mode):
        return False
    with (
        contextlib.suppress(BlockingIOError),
        open(open_regular(old, name, name), "rb") as copy,
        _alone_with(new, name, os.O_CREAT) as original,
    ):
        if state_of(new, name) in (expected, {}):
            _make_room(original, os.fstat(copy.fileno()).st_size)
            _remove_companions(new, name)
            if existing is None:
                os.fchmod(original, os.fstat(copy.fileno()).st_mode & 0o777)
            # It is written in place, since an idle connection holds no lock, and would go on with a replaced file.
            with open(original, "wb", closefd=False) as file:
                shutil.copyfileobj(copy, file)
                file.truncate()
            for log in (name + ending for ending in state_of(old, name) if ending):
                copy_regular(old, log, new, log, os.fstat(original).st_mode)
            os.fsync(original)
            return True
    return False


def remove(fd: int, name: str, expected: State | None) -> None:
    """Removes a database, unless it is in use or not as expected."""
    with contextlib.suppress(BlockingIOError, PermissionError), _alone_with(fd, name):
        if state_of(fd, name) == expected:
            os.unlink(name, dir_fd=fd)
            _remove_companions(fd, name)


def _make_room(file: int, size: int) -> None:
    """Lengthens a file with blocks of its own, so that a full disk shows while it is still whole."""
    before = os.fstat(file).st_size
    try:
        while (end := os.fstat(file).st_size) < size:
            os.pwrite(file, bytes(min(size - end, 2**20)), end)
    except OSError:
        os.ftruncate(file, before)
        raise


def _look_for_file(fd: int, name: str) -> os.stat_result | None:
    with contextlib.suppress(OSError):  # With its ending, the name may also be too long.
        if stat.S_ISREG((status := os.lstat(name, dir_fd=fd)).st_mode):
            return status
    return None


def _remove_companions(fd: int, name: str) -> None:
    for ending in COMPANIONS:
        if _look_for_file(fd, name + ending):
            os.unlink(name + ending, dir_fd=fd)


def _discard(copy: Path) -> None:
    for ending in ("", *COMPANIONS):
        with contextlib.suppress(OSError):
            os.unlink(f"{copy}{ending}")


@contextlib.contextmanager
def _alone_with(fd: int, name: str, flags: int = 0) -> Iterator[int]:
    file = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o600, dir_fd=fd)
    try:
        _lock(file, fcntl.LOCK_EX)
        yield file
    finally:
        os.close(file)


def _is_being_written(file: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, *_WRITE_LOCK)
        fcntl.lockf(file, fcntl.LOCK_UN, *_WRITE_LOCK)
        return False
    return True


def _lock(file: int, kind: int, length: int = 0, start: int = 0) -> None:
    """Waits for a transaction to end, and raises `BlockingIOError` if a program keeps its lock."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            fcntl.lockf(file, kind | fcntl.LOCK_NB, length, start)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.002)
