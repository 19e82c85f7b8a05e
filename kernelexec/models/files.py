"""Files in a session's workspace.

Paths are relative and use `/`. A byte of a name that is not UTF-8 is written `\\xNN`.
"""

from typing import Literal

from kernelexec.models.base import Model


class FileInfo(Model):
    """A file that is in the workspace now."""

    path: str
    size: int
    mime_type: str


class FileChange(Model):
    """A file that a cell created, modified or deleted."""

    path: str
    change: Literal["created", "modified", "deleted"]
    size: int
    mime_type: str
    data: str | None
    """The content is in base64. It is None when the file is deleted, is not a regular file, or is past the inline
    cap.
    """
