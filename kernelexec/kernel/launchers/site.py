"""Where a session's files are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Site:
    folder: Path
    """The engine's own folder for the session. It outlasts kernels, and is removed with the session."""
    directory: Path | None
    """A caller's working directory, which is never removed or rewritten."""

    @classmethod
    def create(cls, folder: Path, directory: Path | None) -> Self:
        site = cls(folder, directory)
        site.packages.mkdir(exist_ok=True)
        site.journal.parent.mkdir(exist_ok=True)
        if directory is None:
            site.workspace.mkdir(exist_ok=True)
        return site

    @property
    def workspace(self) -> Path:
        return self.directory or self.folder / "workspace"

    @property
    def packages(self) -> Path:
        """Packages installed for this session alone."""
        return self.folder / "packages"

    @property
    def home(self) -> Path:
        """The home folder of a sandbox or a container."""
        return self.folder / "home"

    @property
    def temporary(self) -> Path:
        """Where a sandbox's temporary files wait while the session has no kernel."""
        return self.folder / "tmp"

    @property
    def charged_folders(self) -> list[Path]:
        """The engine's folders that count against `max_disk`."""
        return [self.folder / "workspace", self.packages, self.home, self.temporary]

    @property
    def history(self) -> Path:
        """Copies of the workspace's files, for undo."""
        return self.folder / "history"

    @property
    def journal(self) -> Path:
        return self.folder / "journal" / "cells.jsonl"
