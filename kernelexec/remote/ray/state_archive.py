"""Carries a session's state to another node through Ray's object store, for forks that their parent's cannot hold."""

import tarfile
import tempfile
from pathlib import Path
from typing import Any

import ray

from kernelexec.errors import StateError
from kernelexec.remote.ray.messages import SILENCE_SECONDS

_PIECE_BYTES = 64 * 2**20


def pack(folder: Path) -> list[Any]:
    """Blocks. Returns references to the pieces of an archive of a folder that only the host can reach."""
    try:
        with tempfile.TemporaryFile(dir=folder.parent) as file:
            with tarfile.open(fileobj=file, mode="w") as archive:
                archive.add(folder, ".")
            file.seek(0)
            return [ray.put(piece) for piece in iter(lambda: file.read(_PIECE_BYTES), b"")]
    except (OSError, ray.exceptions.RayError) as error:
        raise StateError(f"The session could not be sent to another node: {error}") from error


def unpack(pieces: list[Any], folder: Path) -> None:
    """Blocks. Fills an empty folder from the result of `pack`."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines(ray.get(piece, timeout=SILENCE_SECONDS) for piece in pieces)
            file.seek(0)
            with tarfile.open(fileobj=file) as archive:
                archive.extraction_filter = lambda member, path: member  # Another host made it, of its own files.
                archive.extractall(folder)
    except (OSError, ray.exceptions.RayError) as error:
        raise StateError(f"The session did not reach the fork's node: {error}") from error
