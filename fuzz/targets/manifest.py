"""A saved session's manifest: only `StateError`, or else one that names files in its folder and survives a rewrite."""

import json
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from fuzz import mutation
from fuzz.targets import Target
from kernelexec.backends.local.storage import FILE_NAME, Manifest, Part
from kernelexec.errors import StateError


def check(data: bytes) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / FILE_NAME).write_bytes(data)
        try:
            manifest = Manifest.read(folder)
        except StateError:
            return False
        assert manifest is not None
        assert all((folder / part.file).resolve().parent == folder.resolve() for part in manifest.parts.values())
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
        parts={"python": Part(file="python-1.state", size=9, crc32=7, cell=2, seeds={"a": "0f", "b": None})},
        languages=["python"],
        notices=["Mind this."],
    )
    return [manifest.to_bytes(), mutation.to_lines(json.loads(manifest.to_bytes()))]


TARGET = Target(check, seeds, mutation.json_lines)
