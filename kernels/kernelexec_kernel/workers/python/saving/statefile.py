"""The file that holds a saved namespace. Every later release must read versions 1 and 2.

Version 2 has these parts:

1. The line `kernelexec namespace 2`.
2. Pieces of the pickle stream, mixed with blobs. A blob holds the raw bytes of an array or a buffer, so that they pass
   between memory and the file with no copy. Long runs of zeros are left out.
3. The index, in JSON: `python` (major and minor version), `stream` (the offset and length of each piece), `names`,
   `unsaved`, `differences` and `process` (see `process.describe`).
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
import resource
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, Union

from kernelexec_kernel import own_json
from kernelexec_kernel.wire import Message

PREAMBLE = b"\x80\x05Pnamespace\n\x94."  # PROTO 5, PERSID, MEMOIZE, STOP
CHUNK_BYTES = 2**20

Blob = Union[bytes, tuple[int, ...]]
"""A small blob is its own bytes. Any other is its size, then the position, file offset and length of each run."""

_MAGIC = b"kernelexec namespace "
_VERSION = 2
_PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"
_SMALLEST_BLOB = 128
_ZEROS = bytes(CHUNK_BYTES)


class Writer:
    """Writes a state file. One that would pass the file size limit goes on in `path.1`, `path.2` and so on."""

    def __init__(self, path: str, on_progress: Callable[[], None]) -> None:
        self.path = path
        self.segments = 1
        self.is_discarding = False
        """Once this is set, nothing more is written."""
        self.failure: OSError | None = None
        """This is the file's own error, as opposed to one from the value that was being pickled."""
        self._on_progress = on_progress
        self._file: BinaryIO = open(path, "wb")  # noqa: SIM115
        self._offset = 0
        self._stream: list[list[int]] = []
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        self._segment_bytes = limit if limit > 0 else sys.maxsize
        self._append(memoryview(b"%s%d\n" % (_MAGIC, _VERSION)))
        self.write(PREAMBLE)

    def write(self, data: Any) -> None:
        """Adds to the pickle stream."""
        if not self._stream or sum(self._stream[-1]) != self._offset:
            self._stream.append([self._offset, 0])
        for chunk in _chunks([data]):
            self._stream[-1][1] += len(chunk)
            self._append(chunk)

    def add_blob(self, buffers: Iterable[Any], size: int) -> Blob:
        """Writes the `size` bytes of `buffers`, and returns what a pickle needs to find them."""
        if size < _SMALLEST_BLOB:
            return b"".join(map(bytes, _chunks(buffers)))
        runs: list[int] = []
        position = 0
        for chunk in _chunks(buffers):
            if _ZEROS.startswith(chunk):  # Memory that was never touched must not become resident on loading.
                self._on_progress()
            else:
                if not runs or runs[-3] + runs[-1] != position:
                    runs += [position, self._offset, 0]
                runs[-1] += len(chunk)
                self._append(chunk)
            position += len(chunk)
        return size, *runs

    def finish(self, index: Message) -> None:
        """Ends the file with its index."""
        text = own_json.dumps({**index, "python": _PYTHON, "stream": self._stream}).encode()
        self._append(memoryview(text + len(text).to_bytes(8, "big")))

    def close(self) -> None:
        self._file.close()

    def _append(self, view: memoryview) -> None:
        self._on_progress()
        try:
            while view and not self.is_discarding:
                room = self.segments * self._segment_bytes - self._offset
                if not room:
                    self._file.close()
                    self._file = open(f"{self.path}.{self.segments}", "wb")  # noqa: SIM115
                    self.segments += 1
                written = self._file.write(view[:room])
                self._offset += written
                view = view[written:]
        except OSError as error:
            self.failure = error
            raise


def _chunks(buffers: Iterable[Any]) -> Iterator[memoryview]:
    for buffer in buffers:
        view = pickle.PickleBuffer(buffer).raw()
        yield from (view[start : start + CHUNK_BYTES] for start in range(0, len(view), CHUNK_BYTES))


class Reader:
    """An open state file. Raises `ValueError` for one that this release or this Python cannot load."""

    def __init__(self, file: BinaryIO, scratch: str | None) -> None:
        self.path: str = file.name
        self.scratch = scratch or self.path
        """Temporary files get this path and a suffix, since the state file's own folder may be read-only."""
        self._descriptor = file.fileno()
        header = file.readline(64)
        version = header.removeprefix(_MAGIC).strip()
        if not (header.startswith(_MAGIC) and version.isdigit()):
            raise ValueError("the file is damaged")
        self.version = int(version)
        if self.version > _VERSION:
            raise ValueError(f"it has format version {self.version}, and this release reads up to {_VERSION}")
        end = file.seek(-12 if self.version == 1 else -8, os.SEEK_END)
        length = int.from_bytes(file.read(8), "big")
        if length > end:
            raise ValueError("the file is damaged")
        file.seek(end - length)
        self.index: Message = own_json.loads(file.read(length))
        if self.index["python"] != _PYTHON:
            raise ValueError(f"it was saved by Python {self.index['python']}, and this is Python {_PYTHON}")
        self.index.setdefault("stream", [[len(header), end - length - len(header)]])

    def open_stream(self) -> BinaryIO:
        """Opens the pickle stream at its start."""
        return io.BufferedReader(_Pieces(self._descriptor, self.index["stream"]), CHUNK_BYTES)

    def fill(self, zeroed: Any, blob: Blob) -> None:
        """Reads a blob into a buffer of its size that holds only zeros."""
        target = pickle.PickleBuffer(zeroed).raw()
        if isinstance(blob, bytes):
            target[:] = blob
            return
        for position, offset, length in zip(blob[1::3], blob[2::3], blob[3::3]):
            rest = target[position : position + length]
            while rest:
                count = os.preadv(self._descriptor, [rest], offset + length - len(rest))
                if not count:
                    raise ValueError("the file is damaged")
                rest = rest[count:]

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
                target.write(os.pread(self._descriptor, min(CHUNK_BYTES, length - start), offset + start))


class _Pieces(io.RawIOBase):
    def __init__(self, descriptor: int, pieces: list[list[int]]) -> None:
        self._descriptor = descriptor
        self._pieces = deque((offset, length) for offset, length in pieces if length)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pieces:
            return 0
        offset, length = self._pieces.popleft()
        count = os.preadv(self._descriptor, [memoryview(buffer)[:length]], offset)
        if count < length:
            self._pieces.appendleft((offset + count, length - count))
        return count


_readers: list[Reader] = []


@contextlib.contextmanager
def opened(path: str, scratch: str | None = None) -> Iterator[Reader]:
    """Opens a state file, which is `current()` inside the block."""
    with open(path, "rb") as file:
        _readers.append(Reader(file, scratch))
        try:
            yield current()
        finally:
            _readers.pop()


def current() -> Reader:
    """Returns the file that is being loaded, for the functions that its pickles call."""
    return _readers[-1]


def size_of(blob: Blob) -> int:
    """Returns how many bytes a blob stands for."""
    return len(blob) if isinstance(blob, bytes) else blob[0]
