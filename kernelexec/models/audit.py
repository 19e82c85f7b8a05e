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
    "rerun",
    "verified",
    "peeked",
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
    """Which kind of event this is."""
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    """When the event was made, in UTC."""
    session_id: str
    """The session in which it happened."""
    seconds: float = 0.0
    """How long the action took."""
    error: str | None = None
    """The name of the error with which the action failed, if it did."""


class CellAuditEvent(AuditEvent):
    """A cell has ended, or its call has raised an error, in which case it has no `status`."""

    kind: Literal["cell"] = "cell"
    code: str
    """The cell's source."""
    language: str
    """The cell's language."""
    status: Status | None = None
    """How the cell ended."""
    state: State | None = None
    """What became of the session's variables."""
    execution_count: int | None = None
    """The cell's number in its session."""
    usage: Usage | None = None
    """The CPU time and memory, as in the cell's result."""
    input_files: list[str] = Field(default_factory=list)
    """The paths of the files that came with the call."""
    changed_files: list[str] = Field(default_factory=list)
    """The paths of the files that the cell created, modified or deleted."""


class CommandAuditEvent(AuditEvent):
    """A command has ended. A spawned process also has an event when it starts, with no `exit_code`."""

    kind: Literal["command"] = "command"
    command: str | list[str]
    """The text for the shell, or the program and its arguments."""
    cwd: str | None = None
    """The folder that it was told to run in, if any."""
    process_id: str | None = None
    """The id of its process, if it was started."""
    exit_code: int | None = None
    """Its exit code, once it has ended."""
    timed_out: bool = False
    """Whether it was killed at its timeout."""
    usage: Usage | None = None
    """The CPU time and memory, as in the command's result."""


class FileAuditEvent(AuditEvent):
    """A file call has ended. Files that a cell changes are in its own event."""

    kind: Literal["file"] = "file"
    action: FileAction
    """What the call did."""
    path: str
    """The path that the call named."""
    new_path: str | None = None
    """Where a move put it."""
    size: int | None = None
    """The size in bytes of what was written or read, where that is known."""


class ToolAuditEvent(AuditEvent):
    """A cell has called a host tool."""

    kind: Literal["tool"] = "tool"
    tool: str
    """The tool's name."""
    arguments: str = ""
    """The arguments as in a call, shortened."""


class InstallAuditEvent(AuditEvent):
    """Packages have been added to a session."""

    kind: Literal["install"] = "install"
    packages: list[str]
    """The packages that were asked for."""


class NetworkAuditEvent(AuditEvent):
    """Code has opened a connection through an allow-list, or has been refused one."""

    kind: Literal["network"] = "network"
    host: str
    """The host's name or address."""
    port: int | None
    """The port, or None for a look-up: of a name that was refused, or of SRV or TXT records."""
    allowed: bool
    """Whether the connection was allowed."""
    reason: str | None = None
    """Why it was refused."""
    count: int = 1
    """If events come faster than they are taken, one with the host `*` stands for this many."""


class SessionAuditEvent(AuditEvent):
    """A session's life has changed."""

    kind: Literal["session"] = "session"
    change: SessionChange
    """What happened to the session."""
    detail: str = ""
    """The checkpoint's name, the id of a fork's parent, the number of cells undone, or a reason."""
