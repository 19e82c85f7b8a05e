"""One command in a kernel's sandbox, as the host sees it. `kernelexec_kernel.front.commands` is the other side."""

import asyncio
import base64
import itertools
import math
import signal
import time

from kernelexec.background import Signal, get_loop
from kernelexec.errors import LimitError, ProcessError
from kernelexec.kernel import messages, requests
from kernelexec.kernel.connection import LAST_DEADLINE_SECONDS, START_SECONDS, Kernel
from kernelexec.kernel.replies import KILLED
from kernelexec.models import CommandResult, ProcessOutput

KEPT_BYTES = 4 * 2**20
"""This much of each of a spawned process's streams is kept."""
MAX_WAITING_INPUT = 64 * 2**20

_PIECE_BYTES = 2**19
# What is on its way when the front is told to wait, with a full pipe when the process ends.
_MARGIN_BYTES = 2 * 2**20
# A process waits for a reader that has been seen this recently, as it would at a pipe.
_READER_SECONDS, _READER_SECONDS_IF_AWAITED = 30, 2
# Output that nobody reads comes in a piece at a time, so that a flood leaves time for other sessions.
_FLOOD_PAUSE = 0.02
_numbers = itertools.count(1)


class _CommandStream:
    def __init__(self) -> None:
        self.kept = bytearray()
        self.end = 0
        self.read_to = 0

    @property
    def start(self) -> int:
        return self.end - len(self.kept)


class Command:
    """A running or ended command. With `max_output` it keeps the start of its output, and otherwise the end."""

    def __init__(self, kernel: Kernel, max_output: int | None) -> None:
        self.kernel = kernel
        self.pid = 0
        self.exit_code: int | None = None
        self.changed = Signal()
        self._number = next(_numbers)
        self._max_output = max_output
        self._streams = {"stdout": _CommandStream(), "stderr": _CommandStream()}
        self._began = self._ended = time.monotonic()
        self._read_at = self._began
        self._waiters = 0
        self._owed = 0
        """The front has sent this many bytes since it was last given credit."""
        self._input = bytearray()
        self._is_writing = self._is_input_closed = self._has_input_ended = False
        self._is_truncated = self._timed_out = False
        self._reason: str | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._retry: asyncio.TimerHandle | None = None

    @property
    def size(self) -> int:
        return sum(len(stream.kept) for stream in self._streams.values())

    async def start(
        self, command: str | list[str], cwd: str, env: dict[str, str], timeout: float | None, *, pty: bool
    ) -> None:
        """Returns once the program runs, or raises `ProcessError`."""
        self.kernel.commands[self._number] = self
        self._tell(requests.StartCommand(self._number, command, cwd, env, pty, 2 * _PIECE_BYTES, self._max_output))
        self.kernel.guard.rouse()
        if self.kernel.failure:
            self.on_kernel_end(self.kernel.failure)
        await self.changed.wait_for(lambda: bool(self.pid) or self.exit_code is not None, START_SECONDS)
        if not self.pid:
            self._finish(KILLED)
            raise ProcessError(self._reason or f"The kernel did not start the command within {START_SECONDS} s")
        if timeout and self.exit_code is None:
            self._deadline = get_loop().call_later(timeout, self._time_out)

    async def read(self, stdout_from: int, stderr_from: int, seconds: float) -> ProcessOutput:
        """Returns the output from these positions on, and waits up to `seconds` for there to be some."""
        out, err = self._streams.values()
        out.read_to, err.read_to, self._read_at = stdout_from, stderr_from, time.monotonic()
        self._give_credit()
        await self.changed.wait_for(
            lambda: out.end > stdout_from or err.end > stderr_from or self.exit_code is not None, seconds
        )
        self._read_at = time.monotonic()
        return ProcessOutput(
            stdout=bytes(out.kept[max(0, stdout_from - out.start) :]),
            stderr=bytes(err.kept[max(0, stderr_from - err.start) :]),
            missed=max(0, out.start - stdout_from) + max(0, err.start - stderr_from),
            exit_code=self.exit_code,
            stdout_end=out.end,
            stderr_end=err.end,
        )

    async def wait(self, seconds: float) -> None:
        """Waits up to `seconds` for the end, on behalf of a caller that may never read."""
        self._waiters += 1
        self._give_credit()
        try:
            await self.changed.wait_for(lambda: self.exit_code is not None, seconds)
        finally:
            self._waiters -= 1

    async def write(self, data: bytes, *, close: bool, patience: float) -> None:
        """Queues input. If too much is waiting, this waits up to `patience` seconds for the process to read."""

        def is_refused() -> bool:
            return self._is_input_closed or self._has_input_ended or self.exit_code is not None

        def has_room() -> bool:
            return len(self._input) + len(data) <= MAX_WAITING_INPUT

        await self.changed.wait_for(lambda: is_refused() or has_room(), patience)
        if is_refused() and data:
            raise ProcessError("Nothing was written, because the process has ended or its input is closed")
        if not has_room():
            raise LimitError(f"Nothing was written: the process has yet to read {len(self._input):,} earlier bytes")
        if not is_refused():
            self.feed(data, close=close)

    def feed(self, data: bytes, *, close: bool) -> None:
        """Queues input, which a process that does not read it never gets."""
        self._input += data
        self._is_input_closed = close
        self._send_input()

    def resize(self, rows: int, columns: int) -> None:
        self._tell(requests.ResizeCommand(self._number, rows, columns))

    def send_signal(self, number: int) -> None:
        """Signals the command and all that it has started."""
        self._tell(requests.SignalCommand(self._number, number))

    def result(self, *, with_output: bool) -> CommandResult:
        assert self.exit_code is not None
        stdout, stderr = (bytes(stream.kept) if with_output else b"" for stream in self._streams.values())
        return CommandResult(
            exit_code=self.exit_code,
            truncated=self._is_truncated,
            timed_out=self._timed_out,
            reason=self._reason,
            execution_time=self._ended - self._began,
            stdout=stdout,
            stderr=stderr,
        )

    def receive(self, event: messages.CommandEvent) -> None:
        if event.event in self._streams:
            self._keep(self._streams[event.event], event.data)
        elif event.event == "started":
            self.pid = event.value
        elif event.event == "truncated":
            self._is_truncated = True
        elif event.event == "written":
            self._is_writing, self._has_input_ended = False, not event.value
            self._send_input()
        elif event.event == "failed":
            self._finish(KILLED, event.reason)
        else:
            killed_at, cause = self.kernel.activity.last_kill or (-math.inf, None)
            is_cause = event.value == KILLED and killed_at > self._began and not self._timed_out
            self._finish(event.value, f"It went past the session's {cause.limit}." if cause and is_cause else None)
        self.changed.notify()

    def on_kernel_end(self, reason: str) -> None:
        self._finish(KILLED, f"The kernel {reason}.")

    def _keep(self, stream: _CommandStream, data: bytes) -> None:
        self._owed += len(data)
        data = data[: self._max_output - stream.end] if self._max_output else data
        stream.kept += data
        stream.end += len(data)
        if (excess := len(stream.kept) - (self._max_output or KEPT_BYTES + _MARGIN_BYTES)) > 0:
            del stream.kept[:excess]
            self._is_truncated = True
        if self._retry is None:
            self._give_credit()

    def _give_credit(self, *, has_paused: bool = False) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry = None
        if self._owed < _PIECE_BYTES or self.exit_code is not None:
            return
        is_full = not self._max_output and any(each.end - each.read_to > KEPT_BYTES for each in self._streams.values())
        patience = _READER_SECONDS_IF_AWAITED if self._waiters else _READER_SECONDS
        pause = max(0 if has_paused else _FLOOD_PAUSE, self._read_at + patience - time.monotonic())
        if is_full and pause > 0:
            self._retry = get_loop().call_later(pause, lambda: self._give_credit(has_paused=True))
        else:
            self._tell(requests.MoreCommand(self._number, self._owed))
            self._owed = 0

    def _send_input(self) -> None:
        if self._has_input_ended:
            self._input.clear()
        elif not self._is_writing and (self._input or self._is_input_closed):
            piece = self._input[:_PIECE_BYTES]
            del self._input[:_PIECE_BYTES]
            is_last = self._is_input_closed and not self._input
            self._is_writing, self._is_input_closed = True, self._is_input_closed and not is_last
            self._has_input_ended = is_last
            self._tell(requests.InputCommand(self._number, base64.b64encode(piece).decode(), is_last))

    def _time_out(self) -> None:
        self._timed_out = True
        self.send_signal(signal.SIGKILL)
        self._deadline = get_loop().call_later(LAST_DEADLINE_SECONDS, self._finish, KILLED)

    def _finish(self, exit_code: int, reason: str | None = None) -> None:
        if self.kernel.commands.pop(self._number, None):
            self.exit_code, self._reason, self._ended = exit_code, reason, time.monotonic()
            self._input.clear()
            for timer in filter(None, (self._deadline, self._retry)):
                timer.cancel()
            self.changed.notify()

    def _tell(self, order: requests.CommandOrder) -> None:
        if self.exit_code is None:
            self.kernel.tell(order)
