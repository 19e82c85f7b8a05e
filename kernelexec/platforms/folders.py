"""A manager's temporary folder, and each session's folders."""

import contextlib
import fcntl
import functools
import itertools
import os
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kernelexec.errors import WorkspaceError
from kernelexec.workspace import remove_tree

_PREFIX = "kernelexec-"
_LOCK = "in-use.lock"
_OTHER_PARENTS = (Path("/tmp"), Path("/var/tmp"))


class Scratch:
    """A manager's temporary folder. One that a killed host left behind is removed by the next."""

    def __init__(self) -> None:
        self.parent = Path(tempfile.gettempdir()).resolve()
        self._lock: int | None = None
        self._numbers = itertools.count(1)

    def keep_out_of(self, exposed: Collection[Path]) -> None:
        """Moves elsewhere if cells are to see the temporary folder, as when a command is run from there."""
        for parent in (self.parent, *_OTHER_PARENTS):
            if os.access(parent, os.W_OK) and not any(parent.is_relative_to(path.resolve()) for path in exposed):
                self.parent = parent
                return

    @functools.cached_property
    def root(self) -> Path:
        root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=self.parent))
        # Locked before it gets its name, or another process could take the folder for abandoned.
        self._lock = os.open(root / "unlocked", os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        os.rename(root / "unlocked", root / _LOCK)
        return root

    def new_folder(self, kind: str) -> Path:
        # Short, since programs make sockets in there, and a socket's path may have only 107 bytes.
        folder = self.root / f"{kind}-{next(self._numbers)}"
        folder.mkdir()
        return folder

    def remove(self) -> None:
        if self._lock is not None:
            os.close(self._lock)  # First, since FUSE and NFS keep an open file under a hidden name.
            self._lock = None
            remove_tree(self.root)


def remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, WorkspaceError):
            if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
                continue
            with open(folder / _LOCK, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_tree(folder)


@dataclass(frozen=True)
class Layout:
    """The places of one session's files."""

    folder: Path
    """This is the engine's own folder for the session. It outlasts kernels, and is removed with the session."""
    directory: Path | None
    """This is a caller's working directory, which is never removed or rewritten."""

    @classmethod
    def create(cls, folder: Path, directory: Path | None) -> Self:
        layout = cls(folder, directory)
        layout.packages.mkdir(exist_ok=True)
        layout.journal.parent.mkdir(exist_ok=True)
        if directory is None:
            layout.workspace.mkdir(exist_ok=True)
        return layout

    @property
    def workspace(self) -> Path:
        return self.directory or self.folder / "workspace"

    @property
    def packages(self) -> Path:
        """Returns packages installed for this session alone."""
        return self.folder / "packages"

    @property
    def home(self) -> Path:
        """Returns the home folder of a sandbox or a container."""
        return self.folder / "home"

    @property
    def temporary(self) -> Path:
        """Returns where a sandbox's temporary files wait while the session has no kernel."""
        return self.folder / "tmp"

    def temporary_of(self, kernel_folder: Path | None) -> Path:
        """Returns where the temporary files are: with the kernel that has this folder, or else with the session."""
        return kernel_folder / "tmp" if kernel_folder else self.temporary

    @property
    def charged_folders(self) -> list[Path]:
        """Returns the engine's folders that count against `max_disk`."""
        return [self.folder / "workspace", self.packages, self.home, self.temporary]

    @property
    def loading(self) -> Path:
        """Returns a folder that the kernel can only read, where chunks are linked while they load."""
        return self.folder / "loading"

    @property
    def uploads(self) -> Path:
        """Returns the folder for files that are on their way in, which cells cannot see."""
        return self.folder / "uploads"

    @property
    def options(self) -> Path:
        """Returns the file with the session's own options, if it has any."""
        return self.folder / "options.json"

    @property
    def journal(self) -> Path:
        return self.folder / "journal" / "cells.jsonl"

    @property
    def lineage(self) -> Path:
        return self.folder / "journal" / "lineage.jsonl"
