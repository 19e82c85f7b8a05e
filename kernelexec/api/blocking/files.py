"""Generated from kernelexec/api/files.py by scripts/build-blocking-api. Edit that, not this."""

import contextlib
import os
import secrets
import stat
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import BinaryIO, cast

from kernelexec.api.blocking import transfers
from kernelexec.api.files import Destination
from kernelexec.api.waiting import Caller, Content
from kernelexec.errors import OptionError
from kernelexec.operations.files import PART_BYTES, WriteFile, check_path
from kernelexec.workspace.names import AnyPath


def write(caller: Caller, path: AnyPath, content: Content) -> None:
    """Writes bytes or text, or what a host's file or a stream holds."""

    def parts_of(file: BinaryIO) -> Generator[bytes, None]:
        while True:
            part = caller.call(file.read, PART_BYTES)
            if part in (b"", ""):  # Not None, which a stream gives that has nothing yet.
                return
            yield part

    path = check_path(path)
    if isinstance(content, os.PathLike):
        with caller.call(lambda: Path(content).open("rb")) as file:
            status = os.fstat(file.fileno())
            size = status.st_size if stat.S_ISREG(status.st_mode) else None
            _upload(caller, path, parts_of(file), size)
    elif hasattr(content, "read"):
        _upload(caller, path, parts_of(cast(BinaryIO, content)), None)
    elif (chunks := caller.chunks_of(content)) is not None:
        _upload(caller, path, chunks, None)
    else:
        caller.perform(WriteFile.check(path=path, content=content))


def stream(caller: Caller, path: AnyPath) -> Generator[bytes, None]:
    """Yields a file's content in parts."""
    _, parts = _download(caller, path)
    yield from parts


def download(caller: Caller, path: AnyPath, destination: Destination) -> int:
    """Copies a file to a stream, or to a host's path that gets it only once it is whole. Returns its size."""

    def copy(file: BinaryIO) -> None:
        for part in parts:
            caller.call(file.write, part)

    if not (isinstance(destination, str | os.PathLike) or hasattr(destination, "write")):
        raise OptionError("Invalid destination: it should be a path, or a stream that is open for writing bytes")
    size, parts = _download(caller, path)
    if not isinstance(destination, str | os.PathLike):
        copy(destination)
        return size
    target = Path(destination).resolve()
    if target.exists() and not target.is_file():  # A pipe or a device is not to be replaced.
        with caller.call(lambda: target.open("wb")) as file:
            copy(file)
        return size
    draft = target.with_name(f".kernelexec-{secrets.token_hex(8)}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            copy(file)
        caller.call(draft.replace, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return size


def _upload(caller: Caller, path: str, chunks: Iterable[bytes], size: int | None) -> None:
    if caller.session.owner.pool.takes_parts:
        transfers.upload(caller.perform, path, chunks, size)
    else:
        transfers.upload_whole(caller.perform, path, chunks)


def _download(caller: Caller, path: AnyPath) -> tuple[int, Generator[bytes, None]]:
    transfer = transfers.download if caller.session.owner.pool.takes_parts else transfers.download_whole
    return transfer(caller.perform, path)
