"""Finds files that a cell seems to have made for the user, but left in its temporary folder."""

import os
import re
from pathlib import Path

from kernelexec.workspace.names import escape
from kernelexec.workspace.scan import scan

_MOST_ENTRIES = 200
_DELIVERABLE = re.compile(
    r"\.(?:csv|tsv|xlsx?|parquet|json|pdf|docx|pptx|html|md|txt|png|jpe?g|gif|svg|mp3|mp4|wav|zip)$", re.IGNORECASE
)
# Hidden files, Matplotlib's cache, and the random names of tempfile and mktemp.
_SCRATCH = re.compile(r"(?:^|/)(?:\.|tmp\.?\w{8})|^home/matplotlib/")


class Strays:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._reported: set[str] = set()

    @property
    def is_untouched(self) -> bool:
        """Whether the folder and the home inside it hold only what a new kernel has. It is much quicker than a scan."""
        try:
            if os.listdir(self.folder) != ["home"]:
                return False
            return all(name.startswith(".") or name == "matplotlib" for name in os.listdir(self.folder / "home"))
        except OSError:
            return True

    def find_new(self) -> list[str]:
        """Returns the paths, relative to the folder, that no earlier call has returned."""
        files = scan(str(self.folder), _MOST_ENTRIES).files
        found = {path for path, file in files.items() if file.size and _DELIVERABLE.search(path)}
        new, self._reported = found - self._reported, found
        return sorted(escape(path) for path in new if not _SCRATCH.search(path))
