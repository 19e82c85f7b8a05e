"""Writing the store's files so that a kill or a full disk leaves each either whole or as it was."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kernelexec.errors import StateError


@contextlib.contextmanager
def drafted(path: Path, *, sync: bool) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is whole. With `sync`, that outlasts a loss of power."""
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.rename(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if sync:
        with contextlib.suppress(OSError):  # The file has its place, so the caller must not take this for a failure.
            sync_path(path.parent)


def write_file(path: Path, content: bytes, *, sync: bool) -> None:
    """Replaces a file in one step, or raises `StateError`."""
    with explained(f"{path} could not be written"), drafted(path, sync=sync) as file:
        file.write(content)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """Turns an `OSError` into a `StateError` that begins with `problem`."""
    try:
        yield
    except OSError as error:
        raise StateError(f"{problem}: {error}") from error
