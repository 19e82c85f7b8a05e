"""A saved session's manifest: only `StateError`, or else one that names files in its folder and survives a rewrite."""

import json
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from fuzz import mutation
from fuzz.targets import Target
from kernelexec.errors import StateError
from kernelexec.state.manifest import FILE_NAME, Manifest
from kernelexec.state.states import Part


def check(data: bytes) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / FILE_NAME).write_bytes(data)
        try:
            manifest = Manifest.read(folder)
        except StateError:
            return False
        assert manifest is not None
        names = [manifest.restoring, *(name for part in manifest.parts.values() for name, _ in part.content)]
        assert all((folder / name).resolve().parent == folder.resolve() for name in names if name)
        for moment in (manifest.last_used, manifest.expires):
            datetime.fromtimestamp(moment, UTC)
        (folder / FILE_NAME).write_bytes(manifest.to_bytes())
        assert Manifest.read(folder) == manifest
    return True


def seeds() -> list[bytes]:
    manifest = Manifest(
        session_id="chat/é",
        isolation="namespaces",
        working_directory="/data",
        last_used=1.5,
        expires=2e9,
        parts={"python": Part(content=(("0f" * 20, 9), ("", 4096)), cell=2, seeds={"a": "0f", "b": None})},
        restoring="restoring-1f",
        languages=["python"],
        notices=["Mind this."],
    )
    return [manifest.to_bytes(), mutation.to_lines(json.loads(manifest.to_bytes()))]


TARGET = Target(check, seeds, mutation.json_lines)
