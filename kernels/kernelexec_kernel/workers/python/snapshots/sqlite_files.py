"""Finds the SQLite files among a snapshot's descriptors that cannot simply be opened again."""

from __future__ import annotations

import contextlib
import os

from kernelexec_kernel.workers.python.compat import sqlite_connections
from kernelexec_kernel.workers.python.snapshots.descriptors import Descriptor

_HEADER = b"SQLite format 3\0"
_LOCK_OFFSET = 2**30


def in_transactions(descriptors: list[Descriptor]) -> set[str]:
    """Returns the files with an open transaction. To finish one after its file has changed would corrupt it."""
    databases = {
        each.path.removesuffix("-shm")
        for each in descriptors
        for lock in each.locks
        if lock.is_exclusive and (each.path.endswith("-shm") or lock.start >= _LOCK_OFFSET)
    }
    return {path + suffix for path in databases for suffix in ("", "-wal", "-journal")}


def replaced(descriptors: list[Descriptor]) -> set[str]:
    """Returns the writable databases that were opened again as copies, as in a branch.

    SQLite knows a file by its first inode. It refuses to write to another, and its locks no longer keep apart the
    connections of one process.
    """
    found = set()
    for each in descriptors:
        if not each.is_held and each.flags & os.O_ACCMODE == os.O_RDWR:
            with contextlib.suppress(OSError):  # It is not a file, or could not be opened again.
                start = os.pread(each.number, len(_HEADER), 0) if each.is_file else None
                is_database = start == _HEADER or (start == b"" and sqlite_connections.any_opened())
                if is_database and not os.path.samestat(each.status, os.fstat(each.number)):
                    found.add(each.path)
    return found
