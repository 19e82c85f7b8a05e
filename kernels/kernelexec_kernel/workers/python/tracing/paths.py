"""Finds the paths among a cell's strings, and names them as the host does."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable

from kernelexec_kernel import named_files

_MOST_PATHS = 2000


def among(texts: Iterable[str]) -> set[str]:
    """Returns those of some strings that are there as files or look like paths."""
    found = {path for text in texts for path in named_files.in_text(text)}
    return {path for path in sorted(found)[:_MOST_PATHS] if "." in path or "/" in path or os.path.lexists(path)}


def local(paths: Iterable[str], start: str, workspace: str) -> list[str]:
    """Returns paths from the workspace, or absolute ones for those outside it. The cell began in the folder `start`."""
    found = set[str]()
    for path in paths:
        if "\0" not in path and len(found) < _MOST_PATHS:
            path = os.path.expanduser(path)
            for folder in {start, directory()}:
                found.add(_from_workspace(os.path.normpath(os.path.join(folder, path)), workspace))
    return sorted(found)


def directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # A cell has removed it.
        return "/"


def _from_workspace(path: str, workspace: str) -> str:
    """The workspace is mounted under several names, so its folder is known by its inode."""
    if path.startswith(f"{workspace}/"):
        return path[len(workspace) + 1 :]
    parts = path.split("/")
    for depth in range(2, len(parts) + 1):
        if _is_workspace("/".join(parts[:depth]), workspace):
            return "/".join(parts[depth:]) or "."
    return path


@functools.lru_cache(maxsize=1000)
def _is_workspace(folder: str, workspace: str) -> bool:
    try:
        return os.path.samefile(folder, workspace)
    except (OSError, ValueError):
        return False
