"""The operations on a session's files, at paths as its cells see them."""

import contextlib
import os
import posixpath
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from kernelexec.background import offload
from kernelexec.errors import KernelExecError, PathError, WorkspaceError
from kernelexec.models import FileInfo, FileStatus
from kernelexec.models.files import DirectoryEntry
from kernelexec.operations.files import PART_BYTES
from kernelexec.session.files import Touched
from kernelexec.session.runtime import Runtime
from kernelexec.workspace import Folder, names
from kernelexec.workspace.folder import file_content

_UPLOAD_SECONDS = 3600
# Measuring a session's files for each part of an upload would take longer than writing it.
_MEASURE_EVERY_BYTES = 16 * PART_BYTES


@dataclass(frozen=True)
class _FilePlace:
    folder: Folder
    path: str
    """This is the path to give to `folder`."""
    relative: str


class FileCalls:
    """Reads and changes one session's files, with a method for each operation in `operations/files.py`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._files = runtime.files
        self._layout = runtime.files.layout

    async def write_all(self, files: Mapping[Any, bytes | str]) -> None:
        """Writes none of the files unless all of them are valid, and fit in `max_disk`."""
        places = [self._locate(path, is_changed=True) for path in files]

        def write() -> None:
            pairs = [(at, file_content(at.path, content)) for at, content in zip(places, files.values(), strict=True)]
            self._require_room(sum(at.folder.check_write(at.path, len(content)) for at, content in pairs))
            for at, content in pairs:
                at.folder.write(at.path, content)

        await self._change(write, added=places, contents=list(files.values()))

    async def write_file(self, path: str, content: bytes) -> None:
        await self.write_all({path: content})

    async def add_file_attributes(self, path: str, attributes: dict[str, str]) -> None:
        place = self._locate(path, is_changed=True)
        await self._change(lambda: place.folder.add_attributes(place.path, attributes), made=[place])

    async def upload_part(self, path: str, upload_id: str, start: int, size: int | None, content: bytes) -> None:
        place, draft = self._locate(path, is_changed=True), self._layout.uploads / upload_id

        def write() -> None:
            if not start or start // _MEASURE_EVERY_BYTES != (start + len(content)) // _MEASURE_EVERY_BYTES:
                growth = place.folder.check_write(place.path, max(size or 0, start + len(content)))
                self._require_room(growth + self._other_uploads(upload_id))
            with open(os.open(draft, os.O_WRONLY if start else os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                if file.seek(0, os.SEEK_END) < start:
                    raise FileNotFoundError
                file.seek(start)
                file.write(content)

        await offload(_uploading, path, draft, write)

    async def finish_upload(self, path: str, upload_id: str, size: int) -> None:
        place, draft = self._locate(path, is_changed=True), self._layout.uploads / upload_id

        def finish() -> None:
            if draft.stat().st_size != size:
                raise FileNotFoundError
            self._require_room(place.folder.check_write(place.path, size))
            place.folder.move_in(draft, place.path)
            draft.unlink(missing_ok=True)

        await self._change(lambda: _uploading(path, draft, finish), added=[place])

    async def cancel_upload(self, upload_id: str) -> None:
        await offload((self._layout.uploads / upload_id).unlink, missing_ok=True)

    async def read_file(self, path: str) -> bytes:
        place = self._locate(path)
        return await offload(place.folder.read, place.path)

    async def read_part(self, path: str, start: int, size: int, version: str) -> bytes:
        place = self._locate(path)
        return await offload(place.folder.read_part, place.path, start, max(0, min(PART_BYTES, size - start)), version)

    async def get_file_info(self, path: str) -> FileStatus:
        place = self._locate(path)
        status = await offload(place.folder.status, place.path)
        return (
            status
            if place.folder is self._files.folder
            else status.model_copy(update={"path": names.escape(place.path)})
        )

    async def list_directory(self, path: str, depth: int) -> list[DirectoryEntry]:
        place = self._locate(path)
        return await offload(place.folder.entries, place.path, depth)

    async def list_files(self) -> list[FileInfo]:
        return await offload(self._files.folder.list)

    async def delete_file(self, path: str, recursive: bool) -> None:
        place = self._locate(path, is_changed=True, is_removed=True)
        await self._change(lambda: place.folder.delete(place.path, recursive=recursive), removed=[place])

    async def move_file(self, path: str, new_path: str) -> None:
        old, new = self._locate(path, is_changed=True, is_removed=True), self._locate(new_path, is_changed=True)
        await self._change(lambda: old.folder.move(old.path, new.folder, new.path), added=[new], removed=[old])

    async def make_directory(self, path: str) -> None:
        place = self._locate(path, is_changed=True)
        await self._change(lambda: place.folder.make_directory(place.path), made=[place])

    def remove_temporary(self, path: str) -> None:
        """Blocks. Removes a file from the sandbox's own temporary folder, if that is where the path is."""
        with contextlib.suppress(WorkspaceError):
            if self._runtime.settings.provisioner.source_of(Path(path)) is None:
                place = self._locate(path, is_changed=True)
                place.folder.remove(place.path)

    async def _change(
        self,
        work: Callable[[], None],
        added: Sequence[_FilePlace] = (),
        removed: Sequence[_FilePlace] = (),
        made: Sequence[_FilePlace] = (),
        contents: Sequence[bytes | str] = (),
    ) -> None:
        touched = [Touched(at.folder.root, at.relative, at not in made) for at in (*added, *removed, *made)]
        announced = {at.relative: each for at, each in zip_longest(added, contents) if at.folder is self._files.folder}
        await self._files.change(work, touched, announced)
        if (strays := self._runtime.files.strays) and len(announced) < len(added):
            await offload(strays.find_new)  # No cell has left these there by mistake.

    def _locate(self, path: names.AnyPath, *, is_changed: bool = False, is_removed: bool = False) -> _FilePlace:
        """Finds the folder that a path is in. Raises `PathError` for one that a cell could not use in this way."""
        runtime, workspace, text = self._runtime, self._files.folder, names.as_text(path)
        others = runtime.settings.provisioner.other_folders(
            self._layout, self._layout.temporary_of(runtime.kernel.folder if runtime.kernel else None)
        )
        folder, root = workspace, self._layout.workspace
        if text.startswith("/"):
            names.split(text, names.ANY_ROOT, may_be_directory=True)
            normal = Path("/" + posixpath.normpath(text).lstrip("/"))
            roots: dict[Path, Path | None] = {**others, **dict.fromkeys(map(Path, workspace.aliases), workspace.root)}
            nearest = max((each for each in roots if roots[each] and normal.is_relative_to(each)), default=None)
            if nearest and (real := roots[nearest]) and real is not workspace.root:
                is_mount = nearest in runtime.settings.provisioner.mount_paths()
                folder, root, text = Folder(real, [str(nearest)], is_exposed=is_mount), nearest, str(normal)
            elif not nearest and any(normal.is_relative_to(each) for each in others):
                raise _not_writable(path)
        parts = names.split(text, folder.aliases, may_be_directory=True)
        inside = root.joinpath(*parts)
        # A writable folder may be inside one that is not.
        around = max((each for each in [root, *others] if inside.is_relative_to(each)), default=root)
        if around != root and others[around] is None and (is_changed or folder is not workspace):
            raise _not_writable(path)
        if is_removed and (not parts or any(each.is_relative_to(inside) for each in others)):
            raise PathError(f"The path {names.quote(path)} is or holds a folder that the session needs.")
        return _FilePlace(folder, text, "/".join(parts))

    def _require_room(self, growth: int) -> None:
        # Measuring for each of many uploads would cost as much as the whole workspace each time.
        files, known = self._files, self._files.disk_use if self._files.is_quiet else None
        files.disk_use = self._runtime.kernels.require_room(self._layout, self._runtime.kernel, growth, known)

    def _other_uploads(self, upload_id: str) -> int:
        """Returns the bytes of the other unfinished uploads, and removes those that were given up."""
        self._layout.uploads.mkdir(exist_ok=True)
        total = 0
        for draft in self._layout.uploads.iterdir():
            if (status := draft.stat()).st_mtime < time.time() - _UPLOAD_SECONDS:
                draft.unlink()
            elif draft.name != upload_id:
                total += status.st_size
        return total


def _not_writable(path: names.AnyPath) -> PathError:
    return PathError(
        f"The path {names.quote(path)} is read-only to cells, and file calls use only what they may write."
    )


def _uploading(path: str, draft: Path, work: Callable[[], None]) -> None:
    """Does a step of an upload, and discards its parts if that fails."""
    try:
        work()
    except Exception as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, KernelExecError) or not isinstance(error, OSError):
            raise
        problem = error.strerror if not isinstance(error, FileNotFoundError) else "earlier parts are missing"
        raise WorkspaceError(f"The upload of {names.quote(path)} failed: {problem}. Send the file again.") from error
