"""Opening one name at a time, relative to an open directory, so that no link is followed by accident."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from kernelexec.system import native

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

CAN_PIN = bool(native.PATH_ONLY)


def open_directory(root: str | Path, names: Iterable[str] = (), *, make: bool = False) -> int:
    """Opens a directory beneath `root`, and with `make` creates what is missing. A link on the way is an OSError."""
    fd = os.open(root, _DIRECTORY)
    try:
        for name in names:
            if make and not look(fd, name):
                os.mkdir(name, dir_fd=fd)
            fd = step(fd, name)
    except BaseException:
        os.close(fd)
        raise
    return fd


def open_subdirectory(fd: int, name: str) -> int:
    """Opens a directory's entry, which has to be a directory itself and not a link to one."""
    return os.open(name, _DIRECTORY, dir_fd=fd)


def step(fd: int, name: str) -> int:
    """Trades a directory's descriptor for that of its entry. On failure `fd` stays open."""
    entry = open_subdirectory(fd, name)
    os.close(fd)
    return entry


@contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def opened(root: str | Path, names: Iterable[str] = (), *, make: bool = False) -> AbstractContextManager[int]:
    """Has a directory open during a block, as `open_directory` opens it."""
    return closing(open_directory(root, names, make=make))


@contextmanager
def parent_of(root: str, path: str) -> Iterator[tuple[int, str]]:
    """Yields the open directory that holds a scanned path, and its last name."""
    *above, name = path.split("/")
    with opened(root, above) as fd:
        yield fd, name


def look(fd: int, name: str) -> os.stat_result | None:
    """Returns the status of the entry itself, or None when it is missing."""
    try:
        return os.lstat(name, dir_fd=fd)
    except FileNotFoundError:
        return None


@contextmanager
def pinned(fd: int | None, name: str) -> Iterator[str]:
    """Yields a path that keeps meaning the entry's present inode, which is not opened. Needs `CAN_PIN`."""
    pin = os.open(name, native.PATH_ONLY | os.O_NOFOLLOW, dir_fd=fd)
    try:
        yield f"/proc/self/fd/{pin}"
    finally:
        os.close(pin)


def draft_name() -> str:
    """Returns a new name for an entry that is not yet whole."""
    return f".kernelexec-{os.urandom(8).hex()}"


@contextmanager
def replacing(fd: int, name: str) -> Iterator[str]:
    """Yields the name under which to make an entry. It then takes the place of `name`, or is removed on failure."""
    draft = draft_name()
    try:
        yield draft
        os.replace(draft, name, src_dir_fd=fd, dst_dir_fd=fd)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=fd)
        raise
