"""Values into and out of a kernel, as files in its exchange folder."""

import contextlib
import json
import secrets
from collections.abc import AsyncIterator
from typing import BinaryIO

from kernelexec.background import offload
from kernelexec.client.kernel import Kernel
from kernelexec.errors import VariableError, WorkspaceError
from kernelexec_kernel import values

MAX_JSON_BYTES = 64 * 2**20
_PROGRESS = ".at"
# A worker that is killed while it saves leaves these beside the file. The logs are DuckDB's.
_COMPANIONS = (_PROGRESS, ".wal", ".wal.checkpoint", ".wal.recovery")


class Parcel:
    """A file that both sides can reach, for the length of one request."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._folder = kernel.exchange
        self._name = secrets.token_hex(8)
        self.path_inside = f"{kernel.exchange_inside}/{self._name}"

    def create(self) -> BinaryIO:
        return self._folder.create(self._name)

    def open(self) -> BinaryIO:
        return self._folder.open_read(self._name)

    def last_attempted(self) -> str | None:
        """The variable that was being saved to this file when the saver stopped."""
        with contextlib.suppress(WorkspaceError), self._folder.open_read(self._name + _PROGRESS) as file:
            return file.read(1000).decode(errors="replace").strip()
        return None

    def pack(self, name: str, value: object, codec: str) -> None:
        try:
            with self.create() as file:
                if codec == "json":
                    file.write(json.dumps(value, allow_nan=False).encode())
                else:
                    values.dump(value, file, allow_pickle=True)
        except (values.EncodeError, WorkspaceError, OSError, TypeError, ValueError, RecursionError) as error:
            raise VariableError(f"The value of {name!r} cannot be sent: {error}") from error

    def unpack(self, name: str, codec: str, *, allow_pickle: bool) -> object:
        try:
            with self.open() as file:
                return _load_json(file) if codec == "json" else values.load(file, allow_pickle=allow_pickle)
        except (values.DecodeError, WorkspaceError, OSError, ValueError, RecursionError) as error:
            raise VariableError(f"The value of {name!r} cannot be read: {error}") from error

    def discard(self) -> None:
        for suffix in ("", *_COMPANIONS):
            with contextlib.suppress(WorkspaceError):
                self._folder.remove(self._name + suffix)


def _load_json(file: BinaryIO) -> object:
    text = file.read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"as JSON it is larger than {MAX_JSON_BYTES >> 20} MB")
    return json.loads(text)


@contextlib.asynccontextmanager
async def parcel(kernel: Kernel) -> AsyncIterator[Parcel]:
    opened = Parcel(kernel)
    try:
        yield opened
    finally:
        await offload(opened.discard)
