"""Descriptions of a manager's sessions, and of what their code will find."""

from datetime import datetime
from typing import Literal

from kernelexec.models.base import Model


class SessionInfo(Model):
    """One of a manager's sessions, as `sessions()` lists it."""

    session_id: str
    """The session's id."""
    status: Literal["busy", "idle", "stopped", "saved"]
    """A stopped session has no kernel now. A saved one is in the `state_dir`, and not open in this manager."""
    execution_count: int
    """The number of its latest cell."""
    last_used: datetime
    """When it was last used."""


class CheckpointInfo(Model):
    """One of a session's checkpoints, as `checkpoints()` lists it."""

    name: str
    """The name that it was given."""
    parent: str | None
    """The checkpoint that the session had last made or restored, or else that one's nearest ancestor."""
    execution_count: int
    """The number of the last cell before it."""
    created: datetime
    """When it was made."""
    size: int
    """The size in bytes of its variables and files on disk, including files that it shares with others."""
    notices: list[str]
    """These name what the copy on disk lacks."""


class ExecutionEnvironment(Model):
    libraries: tuple[str, ...] = ()
    """The notable Python libraries that cells can import, and the executor's added packages."""
    programs: tuple[str, ...] = ()
    workspace_paths: tuple[str, ...] = ()
    """The absolute paths at which every session finds its working directory."""
    mounts: tuple[tuple[str, bool], ...] = ()
    """This has the path of each mount, and whether it is writable."""
