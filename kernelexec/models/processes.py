"""What commands and background processes give back."""

from datetime import datetime

from pydantic import Field

from kernelexec.models.base import Binary, Model
from kernelexec.models.usage import Usage


class CommandResult(Model):
    """How a command or a process ended, with its output exactly as it was written."""

    exit_code: int
    """After a signal this is 128 plus the signal's number, as in a shell."""
    stdout: Binary = b""
    stderr: Binary = b""
    truncated: bool = False
    """If this is true, a command's output lacks its end, or a spawned process's its beginning."""
    timed_out: bool = False
    reason: str | None = None
    """This says why the engine ended the process, if it did so for a limit or because the kernel ended."""
    notices: list[str] = Field(default_factory=list)
    """These name the connections that an allow-list has refused, unless a running cell's result will."""
    execution_time: float = 0.0
    usage: Usage | None = None
    """This is None if a cell was running at the end, since that cell's result then includes it."""


class ProcessOutput(Model):
    """What a process has written since the last read."""

    stdout: Binary = b""
    stderr: Binary = b""
    missed: int = 0
    """This many bytes came before these, and were dropped because nobody was reading."""
    exit_code: int | None = None
    """This is set once the process has ended, and then no more output follows."""
    stdout_end: int = 0
    """This is how many bytes the process has written to stdout, as `stderr_end` is for stderr."""
    stderr_end: int = 0


class ProcessInfo(Model):
    id: str
    command: str | list[str]
    pid: int
    pty: bool
    started: datetime
