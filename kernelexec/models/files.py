"""Files in a session's workspace.

Paths are relative and use `/`. A byte of a name that is not UTF-8 is written `\\xNN`.
"""

from datetime import datetime
from typing import Literal

from pydantic import Field

from kernelexec.models.base import Model

Arrival = Literal["new", "replaced"]
"""This says whether an upload has taken the place of another file."""


class FileInfo(Model):
    """A file that is in the workspace now."""

    path: str
    """Its path, with `/` between names."""
    size: int
    """Its size in bytes."""
    mime_type: str
    """Its MIME type, such as `text/csv`."""


class FileStatus(FileInfo):
    """What is at one path now."""

    kind: Literal["file", "directory", "link", "other"]
    """A link is followed if it is relative and stays in its folder. Any other is reported as a link."""
    modified: datetime
    """When it was last written."""
    mode: int
    """The permission bits."""
    version: str
    """This changes when the file is written or replaced, so it can serve as an HTTP ETag."""


class DirectoryEntry(FileStatus):
    """One entry of a listing, by its path from the listed directory. A link is described itself, never followed."""

    link_target: str | None = None
    attributes: dict[str, str] = Field(default_factory=dict)
    """Its extended attributes in the `user.` namespace, without that prefix."""


class FileChange(Model):
    """A file that a cell created, modified or deleted."""

    path: str
    """Its path from the workspace, with `/` between names."""
    change: Literal["created", "modified", "deleted"]
    """What the cell did to it."""
    size: int
    """Its size in bytes after the cell."""
    mime_type: str
    """Its MIME type, such as `text/csv`."""
    data: str | None
    """The content in base64, or None if the file is deleted, is not a regular file, or is past the inline cap."""
