"""Earlier states of single paths, and the store that holds their content."""

import bisect
import itertools
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelexec.workspace.copying import CHUNK_BYTES, closing, copy_bytes, create
from kernelexec.workspace.removal import remove_tree
from kernelexec.workspace.scan import Signature

PAST_BUDGET = "past the size budget for copies"
DISK_FULL = "no copy could be made: the disk was full"


class Copy(NamedTuple):
    size: int
    number: int


@dataclass(slots=True)
class Version:
    signature: Signature
    copy: Copy | None = None
    link: str | None = None
    problem: str = PAST_BUDGET
    """This is why the content is missing, if it is."""
    doubtful: bool = False
    """If this is true, the content can have changed although the signature has not."""


def is_bytecode(path: str) -> bool:
    return path.endswith(".pyc") and path.split("/")[-2:-1] == ["__pycache__"]


def is_doubtful(path: str, signature: Signature, now_ns: int) -> bool:
    # SQLite writes its `-shm` files through mmap, which moves no timestamp.
    return signature.size > 0 and (signature.is_recent(now_ns) or path.endswith("-shm"))


class Store:
    """Copies of at most `budget` bytes in all. A copy can be evicted for a smaller one at any time."""

    def __init__(self, root: Path, budget: int) -> None:
        self._root = root
        self._room = budget
        self._is_made = False
        self._numbers = itertools.count()
        self._users: dict[Copy, int] = {}
        self._by_size: list[Copy] = []

    def __contains__(self, copy: Copy | None) -> bool:
        return copy in self._users

    def accepts(self, size: int) -> bool:
        return size <= self._room or (bool(self._by_size) and size < self._by_size[-1].size)

    def has_disk_for(self, size: int) -> bool:
        with suppress(OSError):
            return size < shutil.disk_usage(self._root if self._is_made else self._root.parent).free
        return False

    def add(self, file: int, size: int) -> Copy | None:
        """Copies up to `size` bytes, if there is room."""
        if not self.accepts(size):
            return None
        if size > self._room:
            self._delete(self._by_size[-1])
        if not self._is_made:
            remove_tree(self._root)
            self._root.mkdir(0o700, parents=True)
            self._is_made = True
        number = next(self._numbers)
        try:
            with closing(create(None, self._path(number))) as target:
                copy = Copy(copy_bytes(file, target, size), number)
        except BaseException:
            with suppress(OSError):
                os.unlink(self._path(number))
            raise
        self._room -= copy.size
        self._users[copy] = 1
        bisect.insort(self._by_size, copy)
        return copy

    def share(self, copy: Copy) -> Copy:
        self._users[copy] += 1
        return copy

    def release(self, version: Version | None) -> None:
        if version and version.copy and version.copy in self:
            self._users[version.copy] -= 1
            if not self._users[version.copy]:
                self._delete(version.copy)

    def matches(self, copy: Copy, file: int) -> bool:
        if os.fstat(file).st_size != copy.size:
            return False
        with closing(os.open(self._path(copy.number), os.O_RDONLY)) as kept:
            offsets = range(0, copy.size, CHUNK_BYTES)
            length = min(copy.size, CHUNK_BYTES)
            return all(os.pread(kept, length, at) == os.pread(file, length, at) for at in offsets)

    def write(self, copy: Copy | None, file: int) -> None:
        """Writes a copy back.

        It overwrites and then truncates, so that a mapping of the file never loses pages that it had.
        """
        if copy and not self.matches(copy, file):
            with closing(os.open(self._path(copy.number), os.O_RDONLY)) as kept:
                copy_bytes(kept, file, copy.size)
        os.ftruncate(file, copy.size if copy else 0)

    def _delete(self, copy: Copy) -> None:
        del self._users[copy], self._by_size[bisect.bisect_left(self._by_size, copy)]
        self._room += copy.size
        with suppress(OSError):
            os.unlink(self._path(copy.number))

    def _path(self, number: int) -> str:
        return f"{self._root}/{number}"
