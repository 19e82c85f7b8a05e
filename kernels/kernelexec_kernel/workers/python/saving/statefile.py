"""The file that holds a saved namespace. Every later release must read versions 1 and 2.

Version 2 has these parts:

1. The line `kernelexec namespace 2`.
2. Pieces of the pickle stream, mixed with blobs. A blob holds the raw bytes of an array or a buffer, so that they pass
   between memory and the file with no copy. Long runs of zeros are left out.
3. The index, in JSON: `python` (major and minor version), `stream` (the offset and length of each piece), `names`,
   `unsaved`, `differences`, `folders` (the session's own that each variable names),
   `process` (see `process.describe`) and perhaps `past` (see `past.to_saved`).
4. The index's length, in 8 big-endian bytes.

The stream holds pickles of protocol 5 that share one memo. The first is `PREAMBLE`, which makes memo entry 0 the live
namespace. One for each of `names` follows. A name in angle brackets is a setting, and the others are variables.

Version 1 has no blobs, so its stream is in one piece, and it ends with a CRC-32. The host checks both versions against
a checksum of its own.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, BinaryIO, Union

from kernelexec_kernel import chunking, own_json
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers import folders
from kernelexec_kernel.workers.python.saving.pieces import PieceReader, PieceWriter

PREAMBLE = b"\x80\x05Pnamespace\n\x94."  # PROTO 5, PERSID, MEMOIZE, STOP
CHUNK_BYTES = 2**20

Blob = Union[bytes, tuple[int, ...]]
"""A small blob is its own bytes. Any other is its size, then the position, file offset and length of each run."""

_MAGIC = b"kernelexec namespace "
_VERSION = 2
_PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"
_SMALLEST_BLOB = 128
_INDEX_PIECE_BYTES = 8192
_MAKES_A_SET = (pickle.EMPTY_SET + pickle.MEMOIZE, pickle.FROZENSET + pickle.MEMOIZE)
_ZEROS = bytes(CHUNK_BYTES)


class StateWriter:
    """Writes a state file, without the chunks that are `known` to the host."""

    def __init__(self, path: str, known: Collection[str], on_progress: Callable[[], None]) -> None:
        self.path = path
        self.output = PieceWriter(path, known)
        self.is_discarding = False
        """Once this is set, nothing more is written."""
        self.failure: OSError | None = None
        """This is the file's own error, as opposed to one from the value that was being pickled."""
        self.may_have_sets = False
        self.folders_named: set[str] = set()
        """These are the session's folders whose path has been written as it is."""
        self._folders = {os.fsencode(each): each for each in folders.writable()}
        self._on_progress = on_progress
        self._offset = 0
        self._stream: list[list[int]] = []
        self._append(memoryview(b"%s%d\n" % (_MAGIC, _VERSION)))
        self.write(PREAMBLE)

    def write(self, data: Any) -> None:
        """Adds to the pickle stream. The pickler passes a long string or buffer by itself."""
        if not self._stream or sum(self._stream[-1]) != self._offset:
            self._stream.append([self._offset, 0])
        view = pickle.PickleBuffer(data).raw()
        if not self.may_have_sets and len(view) < CHUNK_BYTES:
            self.may_have_sets = any(map(bytes(view).__contains__, _MAKES_A_SET))
        with self.apart(len(view) >= CHUNK_BYTES):
            for chunk in _chunks([view]):
                self._stream[-1][1] += len(chunk)
                self._append(chunk)

    def add_blob(self, buffers: Iterable[Any], size: int) -> Blob:
        """Writes the `size` bytes of `buffers`, and returns what a pickle needs to find them."""
        if size < _SMALLEST_BLOB:
            return b"".join(map(bytes, _chunks(buffers)))
        runs: list[int] = []
        position = 0
        with self.apart(size >= chunking.SMALL_BYTES):
            for chunk in _chunks(buffers):
                if position and position % chunking.CHUNK_BYTES == 0:  # Or zeros that are left out would move the cuts.
                    self._do(self.output.cut)
                if _ZEROS.startswith(chunk):  # Memory that was never touched must not become resident on loading.
                    self._on_progress()
                else:
                    if not runs or runs[-3] + runs[-1] != position:
                        runs += [position, self._offset, 0]
                    runs[-1] += len(chunk)
                    self._append(chunk)
                position += len(chunk)
        return size, *runs

    @contextlib.contextmanager
    def apart(self, is_worth_it: bool = True) -> Iterator[None]:
        """Gives what is written in the block chunks of its own, if there is enough of it."""
        if is_worth_it:
            self._do(self.output.mark)
        yield
        if is_worth_it:
            self._do(self.output.mark)

    def finish(self, index: Message) -> None:
        """Ends the file with its index."""
        text = own_json.dumps({**index, "python": _PYTHON, "stream": self._stream}).encode()
        ending = memoryview(text + len(text).to_bytes(8, "big"))
        self._do(self.output.cut)
        # It begins with the cells' sources, which only grow, so all but its last pieces are those of earlier saves.
        for start in range(0, len(ending), _INDEX_PIECE_BYTES):
            self._append(ending[start : start + _INDEX_PIECE_BYTES])
            self._do(self.output.cut)

    def close(self) -> None:
        self.output.close()

    def _append(self, view: memoryview) -> None:
        self._on_progress()
        if len(view) < CHUNK_BYTES:  # To search large arrays would be slow.
            self.folders_named.update(map(self._folders.__getitem__, filter(bytes(view).__contains__, self._folders)))
        self._do(self.output.write, view)
        self._offset += len(view)

    def _do(self, step: Callable[..., None], *arguments: Any) -> None:
        try:
            if not self.is_discarding:
                step(*arguments)
        except OSError as error:
            self.failure = error
            raise


def _chunks(buffers: Iterable[Any]) -> Iterator[memoryview]:
    for buffer in buffers:
        view = pickle.PickleBuffer(buffer).raw()
        yield from (view[start : start + CHUNK_BYTES] for start in range(0, len(view), CHUNK_BYTES))


class StateReader:
    """An open state file. Raises `ValueError` for one that this release cannot load."""

    def __init__(self, file: PieceReader, scratch: str) -> None:
        self.file = file
        self.scratch = scratch
        """Temporary files get this path and a suffix."""
        self.differences: list[str] = []
        """A function that a pickle calls adds how the variable that is loading has come back changed."""
        header, line_break, _ = bytes(file.read(0, min(64, file.size))).partition(b"\n")
        version = header.removeprefix(_MAGIC)
        if not (header.startswith(_MAGIC) and version.isdigit() and line_break):
            raise ValueError("the file is damaged")
        self.version = int(version)
        if self.version > _VERSION:
            raise ValueError(f"it has format version {self.version}, and this release reads up to {_VERSION}")
        start, end = len(header) + 1, file.size - (12 if self.version == 1 else 8)
        length = int.from_bytes(file.read(end, 8), "big")
        if length > end:
            raise ValueError("the file is damaged")
        self.index: Message = own_json.loads(bytes(file.read(end - length, length)))
        self.is_of_this_python = self.index["python"] == _PYTHON
        self.index.setdefault("stream", [[start, end - length - start]])

    def open_stream(self) -> BinaryIO:
        """Opens the pickle stream at its start."""
        return io.BufferedReader(_StateStream(self.file, self.index["stream"]), CHUNK_BYTES)

    def fill(self, zeroed: Any, blob: Blob) -> None:
        """Reads a blob into a buffer of its size that holds only zeros."""
        target = pickle.PickleBuffer(zeroed).raw()
        if isinstance(blob, bytes):
            target[:] = blob
            return
        for position, offset, length in zip(blob[1::3], blob[2::3], blob[3::3]):
            self.file.read_into(target[position : position + length], offset)

    def copy(self, blob: Blob, target: BinaryIO) -> None:
        """Writes a blob to an empty, seekable file."""
        if isinstance(blob, bytes):
            target.write(blob)
            return
        target.seek(blob[0] - 1)  # Sets the size in one step, so that a file in memory never grows by copying.
        target.write(b"\0")
        for position, offset, length in zip(blob[1::3], blob[2::3], blob[3::3]):
            target.seek(position)
            for start in range(0, length, CHUNK_BYTES):
                target.write(self.file.read(offset + start, min(CHUNK_BYTES, length - start)))


class _StateStream(io.RawIOBase):
    def __init__(self, file: PieceReader, runs: list[list[int]]) -> None:
        self._file = file
        self._runs = deque((offset, length) for offset, length in runs if length)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._runs:
            return 0
        offset, length = self._runs.popleft()
        count = min(length, len(buffer))
        self._file.read_into(memoryview(buffer)[:count], offset)
        if count < length:
            self._runs.appendleft((offset + count, length - count))
        return count


_readers: list[StateReader] = []


@contextlib.contextmanager
def opened(path: str, pieces: list[Any] | None = None) -> Iterator[StateReader]:
    """Opens the state file at `path`, or the one that `pieces` make up. It is `current()` inside the block."""
    with contextlib.closing(PieceReader(pieces or [(path, 0, os.path.getsize(path))])) as file:
        _readers.append(StateReader(file, path))
        try:
            yield current()
        finally:
            _readers.pop()


def current() -> StateReader:
    """Returns the file that is being loaded, for the functions that its pickles call."""
    return _readers[-1]


def size_of(blob: Blob) -> int:
    """Returns how many bytes a blob stands for."""
    return len(blob) if isinstance(blob, bytes) else blob[0]
