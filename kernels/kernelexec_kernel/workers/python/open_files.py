"""Flushes the files that cells have left open.

What a cell wrote then reaches its result, and is in no buffer that a snapshot could write twice or a save could drop.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import io
import os
import stat
import weakref
from typing import Any

_FILE_TYPES = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.BufferedReader, io.FileIO}
_writers: dict[tuple[int, int], list[weakref.ref[Any]]] = {}
"""This has the file objects on each writable descriptor, by its number and inode, since finding them is slow."""


def flush() -> None:
    """Writes out the buffer of every regular file that Python has open."""
    wanted = writable_descriptors()
    for key, known in list(_writers.items()):
        if key not in wanted or any(_number(each()) != key[0] for each in known):
            del _writers[key]
    if new := wanted - _writers.keys():
        found = by_descriptor()
        _writers.update({key: [weakref.ref(file) for file in found.get(key[0], ())] for key in new})
    for file in filter(None, (each() for known in _writers.values() for each in known)):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            file.tell()  # It fails for text that is being iterated over, whose position a flush would spoil.
            file.flush()


def are_being_written() -> bool:
    """Tells whether any file was open for writing at the last `flush`."""
    return bool(_writers)


def by_descriptor() -> dict[int, list[Any]]:
    """Returns the open file objects. It looks at every object in the process."""
    found: dict[int, list[Any]] = {}
    kinds = set(map(id, _FILE_TYPES))
    for file in [each for each in gc.get_objects() if id(type(each)) in kinds]:
        if (number := _number(file)) is not None:
            found.setdefault(number, []).append(file)
    return found


def _number(file: Any) -> int | None:
    """Returns None for a closed file, and for one that writes through something else, such as a compressor."""
    with contextlib.suppress(ValueError):
        while type(file) in _FILE_TYPES and type(file) is not io.FileIO:
            file = file.buffer if type(file) is io.TextIOWrapper else file.raw
        return file.fileno() if type(file) is io.FileIO else None
    return None


def writable_descriptors() -> set[tuple[int, int]]:
    """Returns the number and the inode of each regular file that is open for writing."""
    found = set()
    with contextlib.suppress(OSError):
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                status = os.fstat(number)
                if number > 2 and stat.S_ISREG(status.st_mode) and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE:
                    found.add((number, status.st_ino))
    return found
