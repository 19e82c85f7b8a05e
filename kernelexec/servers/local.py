"""What a server can do better, or only, when the session's files are on its own machine."""

import io
import os
from pathlib import Path
from typing import BinaryIO

from kernelexec.api.handles import SessionHandle
from kernelexec.backends.base import SessionBackend
from kernelexec.backends.local.session import LocalSession
from kernelexec.background import offload, wait
from kernelexec.errors import LimitError, UnsupportedError
from kernelexec.operations import ListFiles, ReadFile, check_path
from kernelexec.workspace import names
from kernelexec.workspace.folder import MAX_FILE_BYTES


async def open_file(session: SessionHandle, path: str, max_bytes: int) -> tuple[BinaryIO, int]:
    """Returns a file and its size. Only one that is on another machine is read into memory."""

    def check(size: int) -> None:
        if size > max_bytes:
            limit = f"the limit of {max_bytes >> 20:,} MB"
            raise LimitError(f"The file {names.quote(path)} has {size:,} bytes, which is over {limit}.")

    async def open_in_turn(backend: SessionBackend) -> BinaryIO:
        if isinstance(backend, LocalSession):
            return await offload(backend.files.folder.open_read, path)
        if max_bytes < MAX_FILE_BYTES:
            check(await _listed_size(backend, path))
        return io.BytesIO(await backend.perform(ReadFile(path=path)))

    check_path(path)
    file = await wait(session.submit(open_in_turn))
    try:
        check(size := file.seek(0, os.SEEK_END))
    except BaseException:
        file.close()
        raise
    file.seek(0)
    return file, size


async def workspace_of(backend: SessionBackend) -> Path:
    if not isinstance(backend, LocalSession):
        raise UnsupportedError("Contexts share a folder, so they need an executor whose files are on this server")
    return backend.files.layout.workspace


async def _listed_size(backend: SessionBackend, path: str) -> int:
    """Returns a file's size, or 0 if the listing does not show it."""
    wanted = "/".join(names.split(path, (*names.WORKSPACE_PATHS, *names.ANY_ROOT)))
    try:
        return next((file.size for file in await backend.perform(ListFiles()) if file.path == wanted), 0)
    except LimitError:
        return 0
