"""Lets a saved `ExcelWriter` go on, although its file was written as the session hibernated."""

from __future__ import annotations

import os
from typing import Any


class _Rewrite:
    """Takes the place of a writer's `_save`, which would leave the end of a longer file behind."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self.version = _version(writer)

    def __call__(self) -> None:
        self._writer._handles.handle.truncate(0)
        type(self._writer)._save(self._writer)


def is_unwritten(writer: Any) -> bool:
    """Tells whether a writer has yet to write its file, and nothing else has written that since it was opened."""
    try:
        version = _version(writer)
    except (AttributeError, OSError, ValueError):  # It is closed, or writes to memory.
        return False
    return not version[0] or version == getattr(writer._save, "version", None)


def go_on(writer: Any) -> None:
    """Has an unwritten writer that has just been loaded take what is in its file for its own."""
    writer._save = _Rewrite(writer)


def _version(writer: Any) -> tuple[int, int]:
    status = os.fstat(writer._handles.handle.fileno())
    return status.st_size, status.st_mtime_ns
