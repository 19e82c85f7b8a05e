"""Generated from kernelexec/backends/transfers.py by scripts/build-blocking-api. Edit that, not this."""

import contextlib
import uuid
from collections.abc import Callable, Generator, Iterable
from typing import Any

from kernelexec.backends.transfers import _require_bytes
from kernelexec.errors import KernelExecError, LimitError, WorkspaceError
from kernelexec.operations import Operation
from kernelexec.operations.files import (
    PART_BYTES,
    CancelUpload,
    FinishUpload,
    GetFileInfo,
    ReadFile,
    ReadPart,
    UploadPart,
    WriteFile,
)
from kernelexec.workspace import MAX_FILE_BYTES, names

Perform = Callable[[Operation[Any]], Any]


def upload(perform: Perform, path: names.AnyPath, chunks: Iterable[bytes], size: int | None) -> None:
    """Writes a file, of `size` bytes if that is known. After a failure, an earlier file at the path is as it was."""
    upload_id, sent, pending = uuid.uuid4().hex, 0, bytearray()

    def send_part() -> None:
        nonlocal sent
        part, start = bytes(pending[:PART_BYTES]), sent
        del pending[:PART_BYTES]
        sent += len(part)
        perform(UploadPart.check(path=path, upload_id=upload_id, start=start, size=size, content=part))

    try:
        for chunk in chunks:
            pending += _require_bytes(path, chunk)
            while len(pending) > PART_BYTES:
                send_part()
        if sent:
            send_part()
            perform(FinishUpload.check(path=path, upload_id=upload_id, size=sent))
        else:
            perform(WriteFile.check(path=path, content=bytes(pending)))
    except BaseException:
        if sent:
            with contextlib.suppress(KernelExecError):  # Parts that are left behind expire.
                perform(CancelUpload(upload_id=upload_id))
        raise


def upload_whole(perform: Perform, path: names.AnyPath, chunks: Iterable[bytes]) -> None:
    """Writes a file in one operation, for a backend that takes no parts."""
    content = bytearray()
    for chunk in chunks:
        content += _require_bytes(path, chunk)
        if len(content) > MAX_FILE_BYTES:
            raise LimitError(f"The file {names.quote(path)} is past this executor's limit of {MAX_FILE_BYTES:,} bytes.")
    perform(WriteFile.check(path=path, content=content))


def download_whole(perform: Perform, path: names.AnyPath) -> tuple[int, Generator[bytes, None]]:
    """Does as `download`, in one operation."""
    content = perform(ReadFile.check(path=path))

    def parts() -> Generator[bytes, None]:
        yield content

    return len(content), parts()


def download(perform: Perform, path: names.AnyPath) -> tuple[int, Generator[bytes, None]]:
    """Returns a file's size and its parts. If the file changes between parts, they end with `WorkspaceError`."""
    status = perform(GetFileInfo.check(path=path))
    if status.size <= PART_BYTES:  # Reading what is not a file raises the right error.
        return download_whole(perform, path)

    def parts() -> Generator[bytes, None]:
        for start in range(0, status.size, PART_BYTES):
            part = perform(ReadPart.check(path=path, start=start, size=status.size, version=status.version))
            if len(part) != min(PART_BYTES, status.size - start):
                raise WorkspaceError(f"A part of {names.quote(path)} came with the wrong length. Read it again.")
            yield part

    return status.size, parts()
