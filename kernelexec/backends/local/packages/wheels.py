"""Fetches named wheels with the host's pip, and reads their metadata."""

import asyncio
import contextlib
import email
import os
import platform
import signal
import sys
import tempfile
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from kernelexec.background import offload
from kernelexec.errors import PackageError

_MOST_METADATA_BYTES = 10 * 2**20


@dataclass(frozen=True, eq=False)
class Wheel:
    path: Path
    name: str
    version: str
    requires: list[str]


class NoSuchWheel(PackageError):
    """pip found no wheel that meets a requirement."""


async def download(requirements: Collection[str], python_version: str, parent: Path) -> list[Wheel]:
    """Returns one wheel for each requirement, in a new folder under `parent`. pip checks that a local one fits."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    # Left to follow dependencies, pip builds any that a wheel names by URL, in spite of --only-binary.
    arguments = ["download", "--only-binary=:all:", "--no-deps", "--no-input", "--disable-pip-version-check", "--quiet"]
    if python_version != platform.python_version():
        arguments.append(f"--python-version={python_version}")
    pip = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "pip", *arguments, f"--dest={folder}", "--", *requirements),
        cwd=folder,
        env=os.environ | {"TMPDIR": str(parent)},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output, _ = await pip.communicate()
    finally:
        if pip.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pip.pid, signal.SIGKILL)
            await pip.wait()
    if pip.returncode:
        said = output.decode(errors="replace").strip()[-2000:]
        kind = NoSuchWheel if "No matching distribution" in said else PackageError
        raise kind(f"Wheels for {', '.join(requirements)} could not be fetched. pip said:\n{said}")
    return await offload(lambda: [_read(path) for path in folder.glob("*.whl")])


def _read(path: Path) -> Wheel:
    try:
        with zipfile.ZipFile(path) as archive:
            (entry,) = (
                name for name in archive.namelist() if name.endswith(".dist-info/METADATA") and name.count("/") == 1
            )
            with archive.open(entry) as file:
                metadata = email.message_from_string(file.read(_MOST_METADATA_BYTES).decode(errors="replace"))
    except (zipfile.BadZipFile, ValueError, OSError) as error:
        raise PackageError(f"{path.name} is not a valid wheel: {error}") from error
    name, version, *_ = path.name.split("-")
    return Wheel(path, name, version, metadata.get_all("Requires-Dist", []))
