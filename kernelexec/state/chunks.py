"""One session's chunks: pieces of content that are named by their hash, so that none is written twice.

A large chunk is a file with its digest as its name. Small ones are gathered in packs. No file ever changes, so a fork
shares a file through a hard link, and the file system counts who still uses it.
"""

import contextlib
import errno
import json
import mmap
import os
import re
import secrets
import shutil
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelexec.errors import StateError
from kernelexec.state.writing import drafted, sync_path
from kernelexec_kernel.chunking import CHUNK_BYTES, DIGEST_BYTES, SMALL_BYTES, digest

Piece = tuple[str, int]
"""A piece is a chunk's digest and its size. One with an empty digest is a run of zeros, which is not stored."""
Content = tuple[Piece, ...]

DIGEST = f"[0-9a-f]{{{2 * DIGEST_BYTES}}}"
_PACK = "pack-"
_PACK_BYTES = 2**20
_ZEROS = bytes(CHUNK_BYTES)
_END_OF_ITEM = b"],"
_ITEMS_PER_CHUNK = 64


class DamageError(StateError):
    """A chunk is missing, or is not as it was written."""


class ChunkPlace(NamedTuple):
    file: str
    offset: int


def piece_of(data: bytes) -> Piece:
    """Returns the name that some bytes have, or would have, as a chunk."""
    return "" if _ZEROS.startswith(data) else digest([data]), len(data)


def digests_of(contents: Iterable[Content]) -> set[str]:
    return {name for content in contents for name, _ in content if name}


class Chunks:
    """A folder of chunks that only the host can reach. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._places: dict[str, ChunkPlace] = {}
        self._packs: dict[str, list[Piece]] = {}
        self._synced: set[str] = set()
        self._lock = threading.RLock()
        self._users: set[object] = set()
        self._last_user = object()

    def read_index(self) -> None:
        """Finds the chunks that are in the folder already."""
        for path in self.folder.glob("*"):
            if re.fullmatch(DIGEST, path.name):
                self._places[path.name] = ChunkPlace(path.name, 0)
            elif not path.suffix:  # Any other is a draft.
                with contextlib.suppress(ValueError, TypeError), path.open("rb") as pack:
                    self._note_pack(path.name, [(name, size) for name, size in json.loads(pack.readline())])

    def has(self, content: Content) -> bool:
        with self._lock:
            return all(name in self._places for name, _ in content if name)

    def read(self, piece: Piece) -> bytes:
        """Returns a piece's bytes, or raises `DamageError`."""
        with self._viewing(piece) as view:
            return bytes(view)

    def check(self, content: Content) -> None:
        """Raises `DamageError` unless all of it can be read."""
        for piece in dict.fromkeys(content):
            with self._viewing(piece):
                pass

    def read_document(self, content: Content) -> bytes:
        return b"".join(map(self.read, content))

    def digests_in_documents(self, documents: Iterable[Content]) -> set[str]:
        """Returns the chunks that make up some documents, and those that they name. A shared chunk is read once."""
        pieces = {piece for content in documents for piece in content}
        named = (each for piece in pieces for each in re.findall(DIGEST, self.read(piece).decode()))
        return {*named, *(name for name, _ in pieces)}

    def link(self, content: Content, folder: Path) -> list[tuple[str, int, int]]:
        """Gives the files that hold `content` names in a folder. Returns the name, offset and size of each piece."""
        with self._lock:
            places = [self._find(name) if name else ChunkPlace("", 0) for name, _ in content]
            for file in {place.file for place in places} - {""}:
                share_file(self.folder / file, folder / file)
        return [(*place, size) for place, (_, size) in zip(places, content, strict=True)]

    def among(self, digests: Collection[str]) -> set[str]:
        """Returns those of the chunks that are here."""
        with self._lock:
            return self._places.keys() & digests

    def link_files(self, digests: Iterable[str], folder: Path, *, but: Collection[str]) -> set[str]:
        """Returns the files that hold some chunks. All `but` some get a name in a folder."""
        with self._lock:
            files = {self._find(name).file for name in digests}
            for file in files.difference(but):
                share_file(self.folder / file, folder / file)
        return files

    def take(self, source: "Chunks", digests: Collection[str]) -> None:
        """Adds chunks of another session's, and nothing else that it holds."""
        self.folder.mkdir(exist_ok=True)
        with source._lock, self.adding() as batch:
            by_file = defaultdict(set)
            for name in set(digests) - self._places.keys():
                by_file[source._find(name).file].add(name)
            for file, wanted in by_file.items():
                pack = source._packs.get(file, [])
                if len(wanted) < len(pack):
                    for piece in (each for each in pack if each[0] in wanted):
                        batch.add(source.read(piece))
                    continue
                share_file(source.folder / file, self.folder / file)
                self._synced |= source._synced & {file}
                if pack:
                    self._note_pack(file, pack)
                else:
                    self._places[file] = ChunkPlace(file, 0)

    def sync(self, digests: Iterable[str]) -> None:
        """Makes these chunks outlast a loss of power."""
        with self._lock:
            files = {self._places[name].file for name in digests if name in self._places} - self._synced
            for file in files:
                sync_path(self.folder / file)
            if files:
                sync_path(self.folder)
            self._synced |= files

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps every chunk during the block, for work that holds chunks which no state names yet, or still."""
        self._users.add(user := object())
        self._last_user = user
        try:
            yield
        finally:
            self._users.remove(user)

    @contextlib.contextmanager
    def adding(self) -> Iterator["Batch"]:
        """Yields a way to add chunks, which are all there once the block has ended well."""
        with self.in_use():
            yield (batch := Batch(self))
            batch.flush()

    def sweep(self, find_wanted: Callable[[], set[str]]) -> bool:
        """Removes every chunk that is not wanted. While any are in use, it does nothing and returns False."""
        with self._lock:
            last_user = self._last_user
            wanted = None if self._users else find_wanted()
            if wanted is None or self._users or last_user is not self._last_user:
                return False
            for name in self._places.keys() - wanted:
                if self._places.pop(name).file == name:
                    self._remove(name)
            for file, pack in list(self._packs.items()):
                live = [piece for piece in pack if self._places.get(piece[0], ("",))[0] == file]
                if len(live) < len(pack):
                    with contextlib.suppress(OSError, DamageError):  # On a full disk, the next sweep tries again.
                        self._repack(file, live)
            return True

    def _repack(self, file: str, live: list[Piece]) -> None:
        if live:
            # Synced, since a saved state may be relying on the old pack.
            self._write_pack({piece: self.read(piece) for piece in live}, sync=True)
        del self._packs[file]
        self._remove(file)

    def _remove(self, file: str) -> None:
        self._synced.discard(file)
        (self.folder / file).unlink(missing_ok=True)

    def _find(self, name: str) -> ChunkPlace:
        if name not in self._places:
            raise DamageError(f"The saved session is damaged: chunk {name} in {self.folder} is missing.")
        return self._places[name]

    @contextlib.contextmanager
    def _viewing(self, piece: Piece) -> Iterator[memoryview]:
        """Yields a piece's bytes once they have been checked. They are mapped, which saves a copy."""
        name, size = piece
        if not name:
            yield memoryview(bytes(size))
            return
        with contextlib.ExitStack() as stack:
            view = memoryview(b"")
            with self._lock, contextlib.suppress(FileNotFoundError, ValueError):
                file, offset = self._find(name)
                with (self.folder / file).open("rb") as opened:
                    mapped = stack.enter_context(mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ))
                view = stack.enter_context(memoryview(mapped)[offset : offset + size])
            if digest([view]) != name:
                self._places.pop(name, None)  # So that the next state that has this content writes it again.
                raise DamageError(f"The saved session is damaged: {self.folder / file} is not as it was written.")
            yield view

    def _write(self, name: str, data: bytes) -> None:
        self.folder.mkdir(exist_ok=True)
        with self._lock, drafted(self.folder / name, sync=False) as file:
            file.write(data)
        self._synced.discard(name)
        self._places[name] = ChunkPlace(name, 0)

    def _write_pack(self, chunks: dict[Piece, bytes], *, sync: bool) -> None:
        self.folder.mkdir(exist_ok=True)
        name = _PACK + secrets.token_hex(8)
        with self._lock:
            with drafted(self.folder / name, sync=sync) as file:
                file.writelines([_header(list(chunks)), *chunks.values()])
            self._note_pack(name, list(chunks))
            if sync:
                self._synced.add(name)

    def _note_pack(self, file: str, pieces: list[Piece]) -> None:
        self._packs[file], offset = pieces, len(_header(pieces))
        for name, size in pieces:
            self._places[name] = ChunkPlace(file, offset)
            offset += size


class Batch:
    """Chunks that are being added. Its methods raise `OSError` if the disk is full."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._small: dict[Piece, bytes] = {}
        self._small_bytes = 0

    def add(self, data: bytes) -> Piece:
        """Adds one chunk, of at most `CHUNK_BYTES`."""
        piece = piece_of(data)
        if piece in self._small or self._chunks.has((piece,)):
            return piece
        if len(data) >= SMALL_BYTES:
            self._chunks._write(piece[0], data)
            return piece
        self._small[piece] = data
        self._small_bytes += len(data)
        if self._small_bytes >= _PACK_BYTES:
            self.flush()
        return piece

    def add_bytes(self, data: bytes) -> Content:
        return tuple(self.add(data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES))

    def add_document(self, text: bytes) -> Content:
        """Adds JSON. It is cut after items that are chosen by their own text, so that an edit moves no other cut."""
        pieces, start, end = [], 0, 0
        for item in text.split(_END_OF_ITEM):
            end += len(item) + len(_END_OF_ITEM)
            if end >= len(text) or end - start > _PACK_BYTES or zlib.crc32(item) % _ITEMS_PER_CHUNK == 0:
                pieces.append(self.add(text[start:end]))
                start = end
        return tuple(piece for piece in pieces if piece[1])

    def require_room(self, size: int) -> None:
        """Refuses at once what would fill the disk before it failed."""
        if size > shutil.disk_usage(self._chunks.folder.parent).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def flush(self) -> None:
        """Writes the small chunks so far."""
        small, self._small, self._small_bytes = self._small, {}, 0
        if small:
            self._chunks._write_pack(small, sync=False)


def _header(pieces: list[Piece]) -> bytes:
    return json.dumps(pieces).encode() + b"\n"


def share_file(source: Path | str, target: Path | str) -> None:
    """Gives a file that never changes a second name, or failing that a copy."""
    try:
        os.link(source, target)
    except FileNotFoundError:
        raise DamageError(f"The saved session is damaged: {source} is missing.") from None
    except OSError:  # They are on different file systems, or on one without links.
        with open(source, "rb") as original, drafted(Path(target), sync=True) as copy:
            shutil.copyfileobj(original, copy)
