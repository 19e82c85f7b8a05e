"""Commands and background processes."""

import contextlib
from concurrent.futures import Future

from kernelexec.api.waiting import AsyncCaller, polls
from kernelexec.errors import KernelExecError, OptionError
from kernelexec.models import CommandResult, ProcessOutput
from kernelexec.models.processes import ProcessInfo
from kernelexec.operations.processes import (
    KillProcess,
    ReadProcess,
    ResizeProcess,
    StartCommand,
    WaitProcess,
    WriteProcess,
)

SIGKILL = 9  # Signals have the numbers of the sandbox's Linux, whatever the client runs on.


class AsyncProcess:
    """A program that runs in a session's sandbox, beside its cells, until it ends or the kernel does.

    Its methods raise `NotFoundError` once the session has forgotten it.
    """

    def __init__(self, caller: AsyncCaller, info: ProcessInfo) -> None:
        """Get a process from a session's `spawn`, `process` or `processes`, not from this constructor."""
        self._caller = caller
        self._info = info
        self._positions = {"stdout_from": 0, "stderr_from": 0}

    @property
    def id(self) -> str:
        """Returns the id by which `process` finds this process again, also in another client of the same server."""
        return self._info.id

    @property
    def command(self) -> str | list[str]:
        """Returns the command with which it was started."""
        return self._info.command

    async def read(self, timeout: float | None = None) -> ProcessOutput:
        """Returns what it has written since this object's last read, once there is some or it has ended.

        After `timeout` seconds with neither, the output is empty.
        """
        for seconds in polls(timeout):
            output = await self._caller.perform(ReadProcess(process_id=self.id, seconds=seconds, **self._positions))
            if output.stdout or output.stderr or output.exit_code is not None:
                break
        self._positions = {"stdout_from": output.stdout_end, "stderr_from": output.stderr_end}
        return output

    async def write(self, data: bytes | str = b"", *, close: bool = False) -> None:
        """Sends it input, and with `close` then the end of its input. Text is sent as UTF-8.

        Raises `ProcessError` if it has ended or its input is closed, and `LimitError` if too much is still unread.
        """
        await self._caller.perform(WriteProcess.check(process_id=self.id, data=as_bytes(data), close=close))

    async def resize(self, rows: int, columns: int) -> None:
        """Sets the size of its terminal, which starts as 24 by 80. Raises `ProcessError` if it has none."""
        await self._caller.perform(ResizeProcess.check(process_id=self.id, rows=rows, columns=columns))

    async def wait(self, timeout: float | None = None) -> CommandResult | None:
        """Returns how it has ended with all the output that is kept, or None if it runs on after `timeout` seconds."""
        for seconds in polls(timeout):
            if result := await self._caller.perform(WaitProcess(process_id=self.id, seconds=seconds)):
                return result
        return None

    async def kill(self, signal: int = SIGKILL) -> None:
        """Sends a signal to it and to all that it has started. If it has ended, this does nothing."""
        await self._caller.perform(KillProcess.check(process_id=self.id, signal=signal))

    def __repr__(self) -> str:
        return f"AsyncProcess({self.id!r}, {self.command!r:.100})"


async def run_command(caller: AsyncCaller, **arguments: object) -> CommandResult:
    """Runs a command to its end. If the caller gives up, the command is killed."""

    def kill(started: Future[ProcessInfo]) -> None:
        with contextlib.suppress(KernelExecError):
            caller.session.perform(KillProcess(process_id=started.result().id))

    arguments["stdin"] = as_bytes(b"" if arguments["stdin"] is None else arguments["stdin"])
    given = {name: value for name, value in arguments.items() if value is not None}
    started = caller.session.perform(StartCommand.check(**given))
    try:
        result = await AsyncProcess(caller, await caller.wait(started)).wait()
    except BaseException:
        started.add_done_callback(kill)
        raise
    assert result
    return result


def as_bytes(data: object) -> object:
    """Encodes text as UTF-8, and leaves anything else for the operation to check."""
    try:
        return data.encode() if isinstance(data, str) else data
    except UnicodeEncodeError as error:
        raise OptionError(f"The input cannot be sent as UTF-8: {error}") from None
