"""A session's workspace, used without blocking the engine's loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelexec.background import offload
from kernelexec.errors import WorkspaceError
from kernelexec.launchers.site import Site
from kernelexec.workspace import Changes, Folder, Tracker, remove_tree


class SessionFiles:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.folder = Folder(site.workspace)
        self._tracker = Tracker(self.folder)

    async def write_all(self, files: Mapping[Any, bytes | str]) -> None:
        """Writes none of the files unless all of them are valid."""

        def write() -> None:
            for path, content in files.items():
                self.folder.check_write(path, content)
            for path, content in files.items():
                self.folder.write(path, content)
            self._tracker.refresh()

        await offload(write)

    async def begin_cell(self) -> None:
        # Going to a thread would cost more than looking at a few files.
        if self._tracker.is_small:
            self._tracker.refresh()
        else:
            await offload(self._tracker.refresh)

    async def changes(self) -> Changes:
        diff = self._tracker.diff() if self._tracker.is_small else await offload(self._tracker.diff)
        return await offload(self._tracker.describe, diff) if diff else Changes([], [])

    async def remove(self) -> None:
        await offload(remove_tree, self.site.folder)


def make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WorkspaceError(f"The working directory {path} cannot be used: {error.strerror}") from error
