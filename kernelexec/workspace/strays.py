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
# Hidden files, and the random names of tempfile and mktemp.
_SCRATCH = re.compile(r"(?:^|/)(?:\.|tmp\.?\w{8})")


class Strays:
    def __init__(self, temporary: Path, home: Path) -> None:
        self._folders = {"": temporary, "home/": home}
        self._reported: set[str] = set()

    @property
    def is_untouched(self) -> bool:
        """Whether both folders hold only what a new kernel has. It is much quicker than a scan."""
        try:
            names = [name for folder in self._folders.values() for name in os.listdir(folder)]
        except OSError:
            return True
        return all(name.startswith(".") or name == "home" for name in names)

    def find_new(self) -> list[str]:
        """Returns the paths, relative to the temporary folder, that no earlier call has returned."""
        found = {
            prefix + path
            for prefix, folder in self._folders.items()
            for path, file in scan(str(folder), _MOST_ENTRIES).files.items()
            if file.size and _DELIVERABLE.search(path)
        }
        new, self._reported = found - self._reported, found
        return sorted(escape(path) for path in new if not _SCRATCH.search(path))
