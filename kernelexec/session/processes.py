"""The operations on a session's commands and background processes."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from kernelexec import background
from kernelexec.errors import LimitError, ProcessError, UnsupportedError
from kernelexec.kernel.commands import Command
from kernelexec.kernel.connection import Kernel
from kernelexec.models import CommandResult, ProcessOutput
from kernelexec.models.processes import ProcessInfo
from kernelexec.operations.processes import unknown_process
from kernelexec.session.runtime import Runtime

_BETWEEN_POLLS_SECONDS = 2
MAX_RUNNING = 128
MAX_ENDED = 256
MAX_UNCOLLECTED_BYTES = 256 * 2**20
MAX_COLLECTED_BYTES = 32 * 2**20
"""A session keeps this much of the output that it has already handed over, for a client that asks again."""


@dataclass
class _StartedProcess:
    info: ProcessInfo
    command: Command
    ending: asyncio.Task[dict[str, object]]
    was_collected: bool = False
    awaited_until: float = 0
    """A caller is taken to be waiting for it until then, although between two of its polls no call is in progress."""


class Processes:
    """Keeps one session's commands and processes, with a method for each operation in `operations/processes.py`."""

    def __init__(
        self, runtime: Runtime, get_kernel: Callable[[], Awaitable[Kernel]], has_cell: Callable[[], bool]
    ) -> None:
        self._runtime = runtime
        self._get_kernel = get_kernel
        self._has_cell = has_cell
        self._known: dict[str, _StartedProcess] = {}

    @property
    def is_awaited(self) -> bool:
        """Tells whether a caller is waiting for a command or a process, and has yet to hear how it has ended."""
        now = time.monotonic()
        return any(each.awaited_until > now and not each.was_collected for each in self._known.values())

    async def start_command(
        self, timeout: float | None, default_timeout: float | None, stdin: bytes, max_output: int, **request: Any
    ) -> ProcessInfo:
        process = await self._start(timeout or self._runtime.settings.timeout(default_timeout), max_output, **request)
        process.command.feed(stdin, close=True)
        process.awaited_until = time.monotonic() + _BETWEEN_POLLS_SECONDS
        return process.info

    async def spawn(self, timeout: float | None, **request: Any) -> ProcessInfo:
        return (await self._start(timeout, None, **request)).info

    async def list_processes(self) -> list[ProcessInfo]:
        return [each.info for each in self._known.values() if each.command.exit_code is None]

    async def get_process(self, process_id: str) -> ProcessInfo:
        return self._find(process_id).info

    async def read_process(self, process_id: str, stdout_from: int, stderr_from: int, seconds: float) -> ProcessOutput:
        process = self._find(process_id)
        process.awaited_until = time.monotonic() + seconds + _BETWEEN_POLLS_SECONDS
        output = await process.command.read(stdout_from, stderr_from, seconds)
        process.was_collected |= output.exit_code is not None
        return output

    async def wait_process(
        self, process_id: str, seconds: float, with_output: bool, is_passive: bool
    ) -> CommandResult | None:
        process = self._find(process_id)
        collects = with_output and not is_passive
        if collects:
            process.awaited_until = time.monotonic() + seconds + _BETWEEN_POLLS_SECONDS
            await process.command.wait(seconds)
        else:
            await process.command.changed.wait_for(lambda: process.command.exit_code is not None, seconds)
        if process.command.exit_code is None:
            return None
        accounts = await asyncio.shield(process.ending)
        process.was_collected |= collects
        return process.command.result(with_output=with_output).model_copy(update=accounts)

    async def write_process(self, process_id: str, data: bytes, close: bool) -> None:
        await self._find(process_id).command.write(data, close=close, patience=self._runtime.settings.timeout())

    async def resize_process(self, process_id: str, rows: int, columns: int) -> None:
        process = self._find(process_id)
        if not process.info.pty:
            raise ProcessError("The process has no terminal. Start it with pty=True.")
        process.command.resize(rows, columns)

    async def kill_process(self, process_id: str, signal: int) -> None:
        self._find(process_id).command.send_signal(signal)

    async def _start(
        self,
        timeout: float | None,
        max_output: int | None,
        command: str | list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        pty: bool,
    ) -> _StartedProcess:
        if getattr(self._runtime.options, "allowed_modules", None) is not None:
            raise UnsupportedError("Commands are off, since they could get around allowed_modules")
        self._forget_old()
        if len(await self.list_processes()) >= MAX_RUNNING:
            raise LimitError(
                f"The session has {MAX_RUNNING} commands and processes running, the limit. End some first."
            )
        kernel = await self._get_kernel()
        if not (self._has_cell() or kernel.commands):
            kernel.guard.restart_peak()
        self._runtime.files.note_command()
        running = Command(kernel, max_output)
        await running.start(command, self._inside(cwd or "."), env or {}, timeout, pty=pty)
        info = ProcessInfo(
            id=secrets.token_hex(8), command=command, pid=running.pid, pty=pty, started=datetime.now(UTC)
        )
        self._known[info.id] = _StartedProcess(info, running, background.start(self._end(running)))
        return self._known[info.id]

    def _inside(self, cwd: str) -> str:
        """Returns a path in the workspace as a relative one, if the kernel lacks the usual absolute paths."""
        if cwd.startswith(self._runtime.settings.provisioner.mounted_aliases(self._runtime.files.layout.directory)):
            return cwd
        aliases = (alias for alias in self._runtime.files.folder.aliases if f"{cwd}/".startswith(f"{alias}/"))
        return next((cwd[len(alias) :].lstrip("/") or "." for alias in aliases), cwd)

    async def _end(self, command: Command) -> dict[str, object]:
        """Returns the fields of a command's result that come from outside the sandbox."""
        await command.changed.wait_for(lambda: command.exit_code is not None, None)
        self._runtime.files.note_command()
        if self._has_cell():
            return {}
        usage = await command.kernel.guard.take_usage()
        return {"usage": usage, "notices": await self._runtime.take_network_notices()}

    def _find(self, process_id: str) -> _StartedProcess:
        if process := self._known.get(process_id):
            return process
        raise unknown_process(process_id)

    def _forget_old(self) -> None:
        ended = [each for each in reversed(self._known.values()) if each.ending.done()]
        room = {True: MAX_COLLECTED_BYTES, False: MAX_UNCOLLECTED_BYTES}
        for rank, process in enumerate(ended):
            room[process.was_collected] -= process.command.size
            if rank >= MAX_ENDED or room[process.was_collected] < 0:
                del self._known[process.info.id]
