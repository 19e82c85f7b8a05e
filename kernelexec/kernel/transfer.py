"""Values into and out of a kernel, as files in its exchange folder."""

import contextlib
import io
import json
import os
import secrets
import threading
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, BinaryIO

from kernelexec.background import offload
from kernelexec.errors import VariableError, WorkspaceError
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.replies import SaveReply
from kernelexec.workspace import Folder, remove_tree
from kernelexec_kernel import values
from kernelexec_kernel.chunking import CHUNK_BYTES

MAX_JSON_BYTES = 64 * 2**20
_MAIN = "value"
_PROGRESS = ".at"


class Payload:
    """Files that both sides can reach, for the length of one request.

    They have a folder of their own. Once that has gone, a saver that outlives its request can leave nothing behind.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._folder = kernel.exchange
        self._directory = f"payload-{secrets.token_hex(8)}"
        self._name = f"{self._directory}/{_MAIN}"
        self._opened = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._has_directory = self._is_discarded = False
        self.path_inside = self.inside(_MAIN)

    def inside(self, name: str) -> str:
        """Returns the path at which the kernel finds one of the files."""
        return f"{self.kernel.exchange_inside}/{self._directory}/{name}"

    def make_directory(self) -> None:
        self._has_directory = True
        with contextlib.suppress(WorkspaceError):  # Whatever goes on to use the folder will say what is wrong.
            # A container may run as another user than the host. Nobody else can reach the folder above.
            self._folder.make_directory(self._directory, mode=0o777)

    def create(self, name: str = _MAIN) -> BinaryIO:
        with self._lock:
            if self._is_discarded:
                raise WorkspaceError("The request that this file was for has ended.")
            self._has_directory = True
            return self._folder.create(f"{self._directory}/{name}")

    def open(self, name: str = _MAIN) -> BinaryIO:
        return self._folder.open_read(f"{self._directory}/{name}")

    def last_attempted(self) -> tuple[str, float]:
        """Returns the variable that a stopped saver was at, and the seconds since its last sign of life."""
        with contextlib.suppress(WorkspaceError), self._folder.open_read(self._name + _PROGRESS) as file:
            return file.read(1000).decode(errors="replace").strip(), time.time() - os.fstat(file.fileno()).st_mtime
        return "", 0

    def saved_chunks(self, reply: SaveReply) -> Iterator[bytes | tuple[str, int]]:
        """Yields each chunk of a save: its bytes, or its digest and size if the saver has left it out."""
        # If the reader stops early, as on a full disk, `discard` closes the file and so frees its room.
        file = self._opened.enter_context(io.BufferedReader(_Joined(self._folder, self._segments(reply))))
        for digest, size in reply.pieces:
            yield (digest, size) if digest else file.read(size)
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")

    def saved_pieces(self, reply: SaveReply) -> list[tuple[str, int, int]]:
        """Returns the files of a save that has left nothing out, as a load takes them."""
        return [(f"{self.kernel.exchange_inside}/{name}", 0, size) for name, size in self._segments(reply)]

    def _segments(self, reply: SaveReply) -> list[tuple[str, int]]:
        names = [self._name, *(f"{self._name}.{number}" for number in range(1, reply.segments))]
        return [(name, self._folder.status(name).size) for name in names]

    def pack(self, name: str, value: object, codec: str) -> None:
        try:
            with self.create() as file:
                if codec == "json":
                    file.write(json.dumps(value, allow_nan=False).encode())
                else:
                    values.dump(value, file, allow_pickle=True)
                if file.tell() > self.kernel.max_memory:
                    raise ValueError(too_large(self.kernel))
        except (values.EncodeError, WorkspaceError, OSError, TypeError, ValueError, RecursionError) as error:
            raise VariableError(f"The value of {name!r} cannot be sent: {error}") from error

    def unpack(self, name: str, codec: str, *, allow_pickle: bool) -> object:
        try:
            with self.open() as file:
                return _load_json(file) if codec == "json" else values.load(file, allow_pickle=allow_pickle)
        except (values.DecodeError, WorkspaceError, OSError, ValueError, RecursionError) as error:
            raise VariableError(f"The value of {name!r} cannot be read: {error}") from error

    async def discard(self) -> None:
        with self._lock:
            self._is_discarded = True
        if self._has_directory:
            await offload(self._remove)

    def _remove(self) -> None:
        self._opened.close()
        with contextlib.suppress(WorkspaceError):
            remove_tree(self._folder.root / self._directory)


class _Joined(io.RawIOBase):
    """Reads files as one, each only to its given size, since a kernel could keep it growing."""

    def __init__(self, folder: Folder, files: list[tuple[str, int]]) -> None:
        self._folder = folder
        self._files = files[::-1]
        self._file: BinaryIO = io.BytesIO()
        self._left = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._left and self._files:
            self._file.close()
            name, self._left = self._files.pop()
            self._file = self._folder.open_read(name)
        count = os.readv(self._file.fileno(), [memoryview(buffer)[: self._left]]) if self._left else 0
        self._left -= count
        return count

    def close(self) -> None:
        self._file.close()


def too_large(kernel: Kernel) -> str:
    """Returns the reason for refusing a value that would take a kernel past its memory limit."""
    return (
        f"it does not fit the session's memory limit of {kernel.max_memory / 2**20:g} MB (max_memory). "
        "Send it as a file and read that in parts, or raise the limit"
    )


def _load_json(file: BinaryIO) -> object:
    text = file.read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"as JSON it is larger than {MAX_JSON_BYTES >> 20} MB")
    return json.loads(text)


@contextlib.asynccontextmanager
async def payload(kernel: Kernel, *, beside_cells: bool = False) -> AsyncIterator[Payload]:
    """Opens a payload, whose copies are not charged to the session. Cells that run beside it get no more memory."""
    opened = Payload(kernel)
    with kernel.activity.holding_payload():
        try:
            opened.make_directory()
            with contextlib.nullcontext() if beside_cells else kernel.activity.copying():
                yield opened
        finally:
            await opened.discard()
