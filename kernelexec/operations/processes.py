"""The operations on commands and background processes."""

import os
import signal
from typing import Annotated, Generic

from pydantic import AfterValidator, BeforeValidator, Field

from kernelexec.errors import NotFoundError
from kernelexec.kernel.commands import MAX_WAITING_INPUT
from kernelexec.models import CommandAuditEvent, CommandResult, ProcessOutput
from kernelexec.models.base import Binary
from kernelexec.models.processes import ProcessInfo
from kernelexec.operations.base import Audited, Id, Operation, PollSeconds, Position, R, Route
from kernelexec.options import Environment, Seconds

DEFAULT_MAX_OUTPUT = 16 * 2**20
_MAX_COMMAND_BYTES = 2**21
MAX_ARGUMENT_BYTES = 2**17 - 1  # This is Linux's limit.


def _to_text(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_to_text(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_arguments(command: str | list[str]) -> str | list[str]:
    arguments = [os.fsencode(each) for each in ([command] if isinstance(command, str) else command)]
    if not (arguments and arguments[0]):
        raise ValueError("it is empty")
    if any(b"\0" in each for each in arguments):
        raise ValueError("it has a NUL character")
    if max(map(len, arguments)) > MAX_ARGUMENT_BYTES or sum(map(len, arguments)) > _MAX_COMMAND_BYTES:
        raise ValueError("it is over 128 KB, or as a list over 2 MB. Send data as stdin or as a file")
    return command


def _check_size(data: bytes) -> bytes:
    if len(data) > MAX_WAITING_INPUT:
        raise ValueError(f"it is over the limit of {MAX_WAITING_INPUT >> 20} MB. Send it as a file")
    return data


_Input = Annotated[Binary, AfterValidator(_check_size)]


class _StartsProcess(Operation[ProcessInfo]):
    access = "beside_cell"

    command: Annotated[str | list[str], BeforeValidator(_to_text), AfterValidator(_check_arguments)]
    """Text is run by the shell, and a list is a program with its arguments."""
    cwd: Annotated[str, BeforeValidator(_to_text), AfterValidator(_check_arguments)] | None = None
    env: Environment | None = None
    timeout: Seconds | None = None
    pty: bool = False

    def audit_event(self) -> Audited:
        return CommandAuditEvent, {"command": self.command, "cwd": self.cwd}


class StartCommand(_StartsProcess):
    """Starts a command that has all of its input, and the session's timeout unless given one."""

    public_name = "command"
    route = Route("POST", "/commands", None)

    stdin: _Input = b""
    max_output: Annotated[int, Field(gt=0, le=64 * 2**20)] = DEFAULT_MAX_OUTPUT
    default_timeout: Seconds | None = None
    """This is the client's timeout, for a session that has none of its own."""


class Spawn(_StartsProcess):
    """Starts a background process."""

    route = Route("POST", "/processes", None)


class ListProcesses(Operation[list[ProcessInfo]]):
    """Lists the running commands and processes, oldest first."""

    public_name = "processes"
    route = Route("GET", "/processes", "processes")
    access = "at_once"
    is_idempotent = True
    needs_kernel = creates_session = takes_options = False

    def result_without_session(self, session_id: str) -> list[ProcessInfo]:
        return []


class _OnProcess(Operation[R], Generic[R]):
    access = "at_once"
    is_idempotent = True
    needs_kernel = creates_session = takes_options = False

    process_id: Id

    def result_without_session(self, session_id: str) -> R:
        raise unknown_process(self.process_id)


class GetProcess(_OnProcess[ProcessInfo]):
    """Describes a process that is running or has ended lately."""

    public_name = "process"
    route = Route("GET", "/processes/{process_id}", None)


class ReadProcess(_OnProcess[ProcessOutput]):
    """Returns a process's output, from these byte positions on."""

    route = Route("GET", "/processes/{process_id}/output", None)

    stdout_from: Position = 0
    stderr_from: Position = 0
    seconds: PollSeconds = 0


class WaitProcess(_OnProcess[CommandResult | None]):
    """Returns how a process has ended, or null if it is still running."""

    route = Route("GET", "/processes/{process_id}/result")

    seconds: PollSeconds = 0
    with_output: bool = True
    is_passive: bool = False
    """If true, the wait has no effect on the process, and does not keep its session from being idle."""

    @property
    def counts_as_use(self) -> bool:
        return not self.is_passive


class WriteProcess(_OnProcess[None]):
    """Writes to a process's standard input, and with `close` then closes it."""

    is_idempotent = False

    data: _Input = b""
    close: bool = False


class ResizeProcess(_OnProcess[None]):
    """Sets the size of a process's terminal."""

    rows: Annotated[int, Field(gt=0, lt=2**16)]
    columns: Annotated[int, Field(gt=0, lt=2**16)]


class KillProcess(_OnProcess[None]):
    """Sends a signal to a process and to all that it has started."""

    signal: Annotated[int, Field(gt=0, le=64)] = int(signal.SIGKILL)


def unknown_process(process_id: str) -> NotFoundError:
    """Returns the error for an id that a session does not know."""
    return NotFoundError(
        f"The session has no process {process_id!r}. It may have ended a while ago, or with its kernel."
    )
