"""Values into and out of a kernel, as files in its exchange folder."""

import contextlib
import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import BinaryIO

from kernelexec.background import offload
from kernelexec.errors import VariableError, WorkspaceError
from kernelexec.kernel.connection import Kernel
from kernelexec_kernel import values

MAX_JSON_BYTES = 64 * 2**20
_PROGRESS = ".at"
_LINKED = "state"
_CHUNK_BYTES = 2**20


class Payload:
    """A file that both sides can reach, for the length of one request."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._folder = kernel.exchange
        self._name = secrets.token_hex(8)
        self._link: Path | None = None
        self._opened = contextlib.ExitStack()
        self.path_inside = self.scratch_inside = f"{kernel.exchange_inside}/{self._name}"

    def create(self) -> BinaryIO:
        return self._folder.create(self._name)

    def link(self, source: Path) -> bool:
        """Makes this a second name for a file, which the kernel can only read. Returns whether that was possible."""
        if self.kernel.loading:
            folder, inside = self.kernel.loading
            with contextlib.suppress(OSError):
                (folder / _LINKED).unlink(missing_ok=True)  # A killed host may have left one.
                os.link(source, folder / _LINKED)
                self._link, self.path_inside = folder / _LINKED, f"{inside}/{_LINKED}"
        return self._link is not None

    def open(self) -> BinaryIO:
        return self._folder.open_read(self._name)

    def last_attempted(self) -> tuple[str, float]:
        """Returns the variable that a stopped saver was at, and the seconds since its last sign of life."""
        with contextlib.suppress(WorkspaceError), self._folder.open_read(self._name + _PROGRESS) as file:
            return file.read(1000).decode(errors="replace").strip(), time.time() - os.fstat(file.fileno()).st_mtime
        return "", 0

    def chunks(self, segments: int) -> Iterator[bytes]:
        """Yields the content of a save that was written in `segments` files."""
        for number in range(segments):
            # If the reader stops early, as on a full disk, `discard` closes the file and so frees its room.
            with self._opened.enter_context(self._folder.open_read(self._name + f".{number}" * bool(number))) as file:
                left = os.fstat(file.fileno()).st_size  # Never to the end: a kernel could keep the file growing.
                while chunk := file.read(min(_CHUNK_BYTES, left)):
                    left -= len(chunk)
                    yield chunk

    def join(self, other: "Payload", segments: int) -> None:
        """Makes this the content of `other` in one file. If that fails, loading it reports the damage."""
        with contextlib.suppress(OSError, WorkspaceError), self.create() as file:
            file.writelines(other.chunks(segments))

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

    def discard(self) -> None:
        """Removes the file, and whatever a saver has put beside it under a longer name."""
        self._opened.close()
        with contextlib.suppress(OSError):
            if self._link:
                self._link.unlink()
            for name in [each for each in os.listdir(self._folder.root) if each.startswith(self._name)]:
                with contextlib.suppress(WorkspaceError):
                    self._folder.remove(name)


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
    opened, was_copying = Payload(kernel), kernel.is_copying
    kernel.payloads_opened += 1
    if not beside_cells:
        kernel.is_copying = True
    try:
        yield opened
    finally:
        if not beside_cells:
            kernel.is_copying = was_copying
        await offload(opened.discard)
        kernel.payloads_closed += 1
