"""Moves files between a session and the caller's own files and streams."""

import contextlib
import os
import secrets
import stat
from collections.abc import AsyncGenerator, AsyncIterable
from pathlib import Path
from typing import BinaryIO, cast

from kernelexec.api.waiting import AsyncCaller, AsyncContent
from kernelexec.backends import transfers
from kernelexec.errors import OptionError
from kernelexec.operations.files import PART_BYTES, WriteFile, check_path
from kernelexec.workspace.names import AnyPath

Destination = str | os.PathLike[str] | BinaryIO


async def write(caller: AsyncCaller, path: AnyPath, content: AsyncContent) -> None:
    """Writes bytes or text, or what a host's file or a stream holds."""

    async def parts_of(file: BinaryIO) -> AsyncGenerator[bytes, None]:
        while True:
            part = await caller.call(file.read, PART_BYTES)
            if part in (b"", ""):  # Not None, which a stream gives that has nothing yet.
                return
            yield part

    path = check_path(path)
    if isinstance(content, os.PathLike):
        with await caller.call(lambda: Path(content).open("rb")) as file:
            status = os.fstat(file.fileno())
            size = status.st_size if stat.S_ISREG(status.st_mode) else None
            await _upload(caller, path, parts_of(file), size)
    elif hasattr(content, "read"):
        await _upload(caller, path, parts_of(cast(BinaryIO, content)), None)
    elif (chunks := caller.chunks_of(content)) is not None:
        await _upload(caller, path, chunks, None)
    else:
        await caller.perform(WriteFile.check(path=path, content=content))


async def stream(caller: AsyncCaller, path: AnyPath) -> AsyncGenerator[bytes, None]:
    """Yields a file's content in parts."""
    _, parts = await _download(caller, path)
    async for part in parts:
        yield part


async def download(caller: AsyncCaller, path: AnyPath, destination: Destination) -> int:
    """Copies a file to a stream, or to a host's path that gets it only once it is whole. Returns its size."""

    async def copy(file: BinaryIO) -> None:
        async for part in parts:
            await caller.call(file.write, part)

    if not (isinstance(destination, str | os.PathLike) or hasattr(destination, "write")):
        raise OptionError("Invalid destination: it should be a path, or a stream that is open for writing bytes")
    size, parts = await _download(caller, path)
    if not isinstance(destination, str | os.PathLike):
        await copy(destination)
        return size
    target = Path(destination).resolve()
    if target.exists() and not target.is_file():  # A pipe or a device is not to be replaced.
        with await caller.call(lambda: target.open("wb")) as file:
            await copy(file)
        return size
    draft = target.with_name(f".kernelexec-{secrets.token_hex(8)}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            await copy(file)
        await caller.call(draft.replace, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return size


async def _upload(caller: AsyncCaller, path: str, chunks: AsyncIterable[bytes], size: int | None) -> None:
    if caller.session.owner.pool.takes_parts:
        await transfers.upload(caller.perform, path, chunks, size)
    else:
        await transfers.upload_whole(caller.perform, path, chunks)


async def _download(caller: AsyncCaller, path: AnyPath) -> tuple[int, AsyncGenerator[bytes, None]]:
    transfer = transfers.download if caller.session.owner.pool.takes_parts else transfers.download_whole
    return await transfer(caller.perform, path)
