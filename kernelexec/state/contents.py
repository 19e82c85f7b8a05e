"""An open file's content, to chunks and back. Holes stay holes."""

import errno
import os
from collections.abc import Callable, Iterator

from kernelexec.state.chunks import Chunks, Content, Piece, piece_of
from kernelexec.system import native
from kernelexec_kernel.chunking import CHUNK_BYTES

_SHORTEST_KEPT_CUT = 4096
_KEEP_SIZE, _PUNCH_HOLE = 1, 2


def read_content(file: int, size: int, add: Callable[[bytes], Piece], earlier: Content = ()) -> Content:
    """Cuts the first `size` bytes into chunks, at fixed offsets so that one changed value moves no other.

    The cuts of an `earlier` version are kept where they still fit, so a file that has grown costs only its new end.
    """
    before = dict(_with_offsets(earlier))
    pieces: list[Piece] = []
    position = 0
    while position < size:
        start, end = _next_data(file, position, size)
        if start > position:
            pieces.append(("", start - position))
        else:
            data = os.pread(file, min(end - start, CHUNK_BYTES - start % CHUNK_BYTES), start)
            if not data:  # It has shrunk meanwhile.
                break
            old = before.get(start, ("", 0))
            is_kept = _SHORTEST_KEPT_CUT <= old[1] < len(data) and piece_of(data[: old[1]]) == old
            pieces.append(add(data[: old[1]] if is_kept else data))
        position += pieces[-1][1]
    return tuple(pieces)


def write_content(file: int, content: Content, chunks: Chunks) -> None:
    """Makes a file hold `content`, and writes only what differs.

    It truncates last, so that a mapping of the file never loses pages that it had.
    """
    size = os.fstat(file).st_size
    for start, piece in _with_offsets(content):
        name, length = piece
        if not name:
            _clear(file, start, min(start + length, size))
        elif start + length > size or piece_of(os.pread(file, length, start)) != piece:
            _write_all(file, chunks.read(piece), start)
    os.ftruncate(file, sum(length for _, length in content))


def copy_file(source: int, target: int) -> None:
    """Copies as much as a file has now, since a kernel could keep it growing."""
    size = os.fstat(source).st_size
    for start in range(0, size, CHUNK_BYTES):
        _write_all(target, os.pread(source, min(CHUNK_BYTES, size - start), start), start)


def reserve(file: int, content: Content) -> None:
    """Takes the blocks that `write_content` will need, so that a full disk shows before anything has changed."""
    for start, (name, length) in _with_offsets(content):
        if name and _next_data(file, start, start + length) != (start, start + length):
            native.allocate(file, _KEEP_SIZE, start, length)


def _with_offsets(content: Content) -> Iterator[tuple[int, Piece]]:
    offset = 0
    for piece in content:
        yield offset, piece
        offset += piece[1]


def _next_data(file: int, position: int, limit: int) -> tuple[int, int]:
    """Returns where the next bytes that are not in a hole begin and end."""
    try:
        start = os.lseek(file, position, os.SEEK_DATA)
        return min(start, limit), min(os.lseek(file, start, os.SEEK_HOLE), limit)
    except OSError as error:
        return limit if error.errno == errno.ENXIO else position, limit


def _clear(file: int, start: int, end: int) -> None:
    if start < end and not native.allocate(file, _KEEP_SIZE | _PUNCH_HOLE, start, end - start):
        for position in range(start, end, CHUNK_BYTES):
            if piece_of(data := os.pread(file, min(CHUNK_BYTES, end - position), position))[0]:
                _write_all(file, bytes(len(data)), position)


def _write_all(file: int, data: bytes, position: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(file, data[done:], position + done)
