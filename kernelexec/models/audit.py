"""What `on_audit` is told. Each event is sent when its action has ended."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from kernelexec.models.base import Model
from kernelexec.models.outcome import State, Status
from kernelexec.models.usage import Usage

FileAction = Literal["write", "read", "delete", "move", "make_directory"]
SessionChange = Literal[
    "started",
    "restarted",
    "undone",
    "checkpointed",
    "restored",
    "checkpoint_dropped",
    "forked",
    "lost",
    "evicted",
    "hibernated",
    "closed",
    "expired",
    "deleted",
]


class AuditEvent(Model):
    """Something has happened in a session. There is a subclass for each `kind`."""

    kind: str
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    session_id: str
    seconds: float = 0.0
    error: str | None = None
    """This is the name of the error with which the action failed, if it did."""


class CellAuditEvent(AuditEvent):
    """A cell has ended, or its call has raised an error, in which case it has no `status`."""

    kind: Literal["cell"] = "cell"
    code: str
    language: str
    status: Status | None = None
    state: State | None = None
    execution_count: int | None = None
    usage: Usage | None = None
    input_files: list[str] = Field(default_factory=list)
    changed_files: list[str] = Field(default_factory=list)


class CommandAuditEvent(AuditEvent):
    """A command has ended. A spawned process also has an event when it starts, with no `exit_code`."""

    kind: Literal["command"] = "command"
    command: str | list[str]
    cwd: str | None = None
    process_id: str | None = None
    exit_code: int | None = None
    timed_out: bool = False
    usage: Usage | None = None


class FileAuditEvent(AuditEvent):
    """A file call has ended. Files that a cell changes are in its own event."""

    kind: Literal["file"] = "file"
    action: FileAction
    path: str
    new_path: str | None = None
    size: int | None = None


class ToolAuditEvent(AuditEvent):
    """A cell has called a host tool."""

    kind: Literal["tool"] = "tool"
    tool: str
    arguments: str = ""
    """This shows the arguments as in a call, shortened."""


class InstallAuditEvent(AuditEvent):
    """Packages have been added to a session."""

    kind: Literal["install"] = "install"
    packages: list[str]


class NetworkAuditEvent(AuditEvent):
    """Code has opened a connection through an allow-list, or has been refused one."""

    kind: Literal["network"] = "network"
    host: str
    port: int | None
    """This is None if the host's name was refused before there was a connection."""
    allowed: bool
    reason: str | None = None
    count: int = 1
    """If events come faster than they are taken, one with the host `*` stands for this many."""


class SessionAuditEvent(AuditEvent):
    """A session's life has changed."""

    kind: Literal["session"] = "session"
    change: SessionChange
    detail: str = ""
    """This is the checkpoint's name, the id of a fork's parent, the number of cells undone, or a reason."""
