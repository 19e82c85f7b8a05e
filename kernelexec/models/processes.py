"""What commands and background processes give back."""

from datetime import datetime

from pydantic import Field

from kernelexec.models.base import Binary, Model
from kernelexec.models.usage import Usage


class CommandResult(Model):
    """How a command or a process ended, with its output exactly as it was written."""

    exit_code: int
    """Its exit code. After a signal, this is 128 plus the signal's number, as in a shell."""
    stdout: Binary = b""
    """What it wrote to standard output."""
    stderr: Binary = b""
    """What it wrote to standard error."""
    truncated: bool = False
    """If this is true, a command's output lacks its end, or a spawned process's its beginning."""
    timed_out: bool = False
    """Whether it was killed at its timeout."""
    reason: str | None = None
    """Why the engine ended the process, if it did so for a limit or because the kernel ended."""
    notices: list[str] = Field(default_factory=list)
    """These name the connections that an allow-list has refused, unless a running cell's result will."""
    execution_time: float = 0.0
    """The seconds for which it ran."""
    usage: Usage | None = None
    """CPU time and memory, or None if a cell was running at the end, whose result then includes them."""


class ProcessOutput(Model):
    """What a process has written since the last read."""

    stdout: Binary = b""
    """What it wrote to standard output."""
    stderr: Binary = b""
    """What it wrote to standard error."""
    missed: int = 0
    """This many bytes came before these, and were dropped because nobody was reading."""
    exit_code: int | None = None
    """Its exit code once it has ended, after which no more output follows."""
    stdout_end: int = 0
    """How many bytes it has written to standard output in all."""
    stderr_end: int = 0
    """How many bytes it has written to standard error in all."""


class ProcessInfo(Model):
    id: str
    command: str | list[str]
    pid: int
    pty: bool
    started: datetime
