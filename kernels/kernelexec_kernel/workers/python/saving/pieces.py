"""A state file's bytes as the pieces in which they cross to and from the host's store."""

from __future__ import annotations

import bisect
import importlib.util
import itertools
import os
import resource
import sys
from collections.abc import Collection, Sequence
from typing import Any, BinaryIO

from kernelexec_kernel.chunking import CHUNK_BYTES, SMALL_BYTES, digest


class PieceWriter:
    """Cuts a stream into chunks, and writes out those whose digests are not `known` to the host.

    What would pass the file size limit goes on in `path.1`, `path.2` and so on.
    """

    def __init__(self, path: str, known: Collection[str]) -> None:
        self.segments = 1
        self.pieces: list[tuple[str, int]] = []
        """Each piece has its size, and its digest if it was not written."""
        self._path = path
        self._known = set(known) if known and importlib.util.find_spec("blake3") else set()
        self._file: BinaryIO = open(path, "wb")  # noqa: SIM115
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        self._room = self._segment_bytes = limit if limit > 0 else sys.maxsize
        self._pending: list[memoryview] = []
        self._pending_bytes = 0
        self._before_mark = self._since_mark = 0

    def mark(self) -> None:
        """Notes that a value ends or begins. A long one gets cuts on both sides, so that no other can move its own."""
        if self._since_mark >= SMALL_BYTES:
            self.cut()
        self._before_mark, self._since_mark = len(self._pending), 0

    def write(self, view: memoryview) -> None:
        """Adds bytes. Many are not copied, and have to stay as they are until the next `mark`."""
        if self._since_mark < SMALL_BYTES <= self._since_mark + len(view):
            self._emit(self._before_mark)
        self._since_mark += len(view)
        while view:
            part, view = view[: CHUNK_BYTES - self._pending_bytes], view[CHUNK_BYTES - self._pending_bytes :]
            self._pending.append(memoryview(bytes(part)) if len(part) < SMALL_BYTES else part)
            self._pending_bytes += len(part)
            if self._pending_bytes == CHUNK_BYTES:
                self.cut()

    def cut(self) -> None:
        self._emit(len(self._pending))

    def close(self) -> None:
        self._pending.clear()
        self._file.close()

    def _emit(self, count: int) -> None:
        views, self._pending, self._before_mark = self._pending[:count], self._pending[count:], 0
        if not (size := sum(map(len, views))):
            return
        self._pending_bytes -= size
        name = digest(views) if self._known else ""
        self.pieces.append((name if name in self._known else "", size))
        if name not in self._known:
            for view in views:
                self._write_out(view)

    def _write_out(self, view: memoryview) -> None:
        while view:
            if not self._room:
                self._file.close()
                self._file = open(f"{self._path}.{self.segments}", "wb")  # noqa: SIM115
                self.segments, self._room = self.segments + 1, self._segment_bytes
            written = self._file.write(view[: self._room])
            self._room -= written
            view = view[written:]


class PieceReader:
    """Reads the file that some pieces make up. Each is a path, an offset and a size, and zeros have no path."""

    def __init__(self, pieces: Sequence[Sequence[Any]]) -> None:
        self.pieces = pieces
        self._starts = [0, *itertools.accumulate(size for _, _, size in pieces)]
        self.size = self._starts[-1]
        self._path, self._descriptor = "", -1

    def read(self, offset: int, size: int) -> bytearray:
        self.read_into(buffer := bytearray(size), offset)
        return buffer

    def read_into(self, buffer: Any, offset: int) -> None:
        """Fills a buffer, or raises `ValueError`."""
        rest = memoryview(buffer)
        while rest:
            if not 0 <= offset < self.size:
                raise ValueError("the file is damaged")
            number = bisect.bisect_right(self._starts, offset) - 1
            path, start, size = self.pieces[number]
            skipped = offset - self._starts[number]
            count = min(len(rest), size - skipped)
            if not path:
                rest[:count] = bytes(count)
            elif not (count := os.preadv(self._open(path), [rest[:count]], start + skipped)):
                raise ValueError("the file is damaged")
            rest, offset = rest[count:], offset + count

    def close(self) -> None:
        if self._path:
            self._path = ""
            os.close(self._descriptor)

    def _open(self, path: str) -> int:
        if path != self._path:
            self.close()
            self._descriptor, self._path = os.open(path, os.O_RDONLY), path
        return self._descriptor
