"""Moves a session of format 1 or 2 into chunks. A kill or a full disk on the way loses nothing.

Those formats had a `.state` file for each language. A checkpoint was a folder laid out as a session's, with a whole
copy of each of its folders.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from kernelexec.errors import StateError
from kernelexec.models import CheckpointInfo
from kernelexec.state import files
from kernelexec.state.chunks import Chunks, DamageError, Piece
from kernelexec.state.files import FileHistory
from kernelexec.state.manifest import FILE_NAME, FORMAT
from kernelexec.state.saved import SavedSession
from kernelexec.state.states import Part, State
from kernelexec.state.stored import StoredCheckpoint
from kernelexec.state.trees import Root
from kernelexec.state.writing import explained
from kernelexec.workspace import remove_tree
from kernelexec_kernel.chunking import CHUNK_BYTES

_FOLDERS = {
    files.WORKSPACE: "workspace",
    files.PACKAGES: "packages",
    files.JOURNAL: "journal",
    files.HOME: "home",
    files.TEMPORARY: "tmp",
}
_RECORD = "checkpoint.json"


def upgrade_variables(saved: SavedSession) -> None:
    """Raises `DamageError`, and leaves the session as it was, if they are damaged."""
    assert saved.manifest
    if saved.manifest.format < FORMAT:
        current = saved.folder / "checkpoints" / "current"
        checkpoint = current.read_text("utf-8", "replace") if current.exists() else None
        with saved.chunks.in_use():
            changes = {"format": FORMAT, "parts": _read_parts(saved.folder, saved.chunks), "checkpoint": checkpoint}
            saved.commit(saved.manifest.model_copy(update=changes))
    for name in ("history", "checkpoints/current"):
        remove_tree(saved.folder / name)
    for path in saved.folder.glob("*.state"):
        path.unlink()


def upgrade_checkpoints(saved: SavedSession) -> None:
    """Raises `StateError` for one that is damaged, after which the others are still there."""
    for folder in filter(Path.is_dir, list(saved.folder.glob("checkpoints/*"))):
        if (folder / _RECORD).exists():  # Otherwise a killed host had not finished making or dropping it.
            with saved.chunks.in_use():
                saved.put_checkpoint(_read_checkpoint(folder, saved.chunks))
            (folder / _RECORD).unlink()
        remove_tree(folder)


def _read_checkpoint(folder: Path, chunks: Chunks) -> StoredCheckpoint:
    roots = {name: Root(folder / each) for name, each in _FOLDERS.items() if (folder / each).is_dir()}
    try:
        info = CheckpointInfo.model_validate_json((folder / _RECORD).read_bytes())
        manifest, parts = json.loads((folder / FILE_NAME).read_bytes()), _read_parts(folder, chunks)
    except (OSError, ValueError, DamageError) as error:
        raise StateError(f"The checkpoint in {folder} is damaged. Delete that folder to use the others.") from error
    history = FileHistory(chunks)
    history.monitor.close()
    trees, notices = history.capture(roots, {})
    with explained("The checkpoint could not be upgraded"):
        state = State(manifest["execution_count"], parts, trees, manifest["notices"] + notices)
        return StoredCheckpoint(info, state.write(chunks))


def _damaged(path: Path, problem: str) -> DamageError:
    return DamageError(f"The saved session is damaged: {path} {problem}.")


def _read_parts(folder: Path, chunks: Chunks) -> dict[str, Part]:
    try:
        parts = json.loads((folder / FILE_NAME).read_bytes()).get("parts", {})
        return {language: _read_part(folder, fields, chunks) for language, fields in parts.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _damaged(folder / FILE_NAME, "cannot be read") from error


def _read_part(folder: Path, fields: dict[str, Any], chunks: Chunks) -> Part:
    path, crc32 = folder / Path(fields["file"]).name, 0
    if not path.is_file():
        raise _damaged(path, "is missing")
    with explained("The session could not be upgraded"), path.open("rb") as file, chunks.adding() as batch:
        content: list[Piece] = []
        while data := file.read(CHUNK_BYTES):
            crc32 = zlib.crc32(data, crc32)
            content.append(batch.add(data))
        if (file.tell(), crc32) != (fields["size"], fields["crc32"]):
            raise _damaged(path, "is not as it was written")
    return Part.model_validate(fields | {"content": content})
