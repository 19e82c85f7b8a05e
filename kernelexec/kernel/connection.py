"""A running kernel: one request at a time, each answered on time whatever the kernel does."""

import asyncio
import contextlib
import math
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from kernelexec.background import offload
from kernelexec.errors import KernelStartError
from kernelexec.kernel import messages
from kernelexec.models import Usage
from kernelexec.workspace import Folder, Strays, remove_tree
from kernelexec_kernel import wire
from kernelexec_kernel.text import BoundedText
from kernelexec_kernel.wire import Message, ProtocolError

if TYPE_CHECKING:
    from kernelexec.network.gateway import Gateway

_CLOSE_SECONDS = 10
LimitReason = Literal["out_of_memory", "too_many_processes", "out_of_disk"]
StopReason = Literal["timeout", "interrupted"] | LimitReason

START_SECONDS = 60
# The front kills a worker two seconds after an interrupt. This is for a front that fails to.
LAST_DEADLINE_SECONDS = 5
_EXTENSIONS = 5
_KILLED = 137


class KernelProtocol(asyncio.Protocol):
    """Reads all the time, so that a kernel never waits for the host. The kernel ends when the link does."""

    lost = "was killed"
    """This completes "The kernel ..." when its end of the socket closes first."""

    def __init__(self, on_message: Callable[[messages.KernelMessage], None], on_end: Callable[[str], None]) -> None:
        self._on_message = on_message
        self._on_end = on_end
        self._decoder = messages.Decoder()
        self._transport: asyncio.Transport | None = None
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.is_open = True

    async def open(self, connection: socket.socket) -> None:
        self._socket = connection
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connection)

    def send(self, message: wire.Message, attached: socket.socket | None = None) -> None:
        if not (self.is_open and self._transport):
            return
        if attached is None:
            self._transport.write(wire.encode(message))
        elif not self._transport.get_write_buffer_size():  # Otherwise the socket's other end sees it close.
            with contextlib.suppress(OSError):
                socket.send_fds(self._socket, [wire.encode(message)], [attached.fileno()])

    def end(self, reason: str) -> None:
        """Ends the kernel. Its keeper closes the other side once every process has gone."""
        if not self.is_open:
            return
        self.is_open = False
        if self._transport and not self._closed.done():
            try:
                self._socket.shutdown(socket.SHUT_WR)
            except OSError:
                self._transport.abort()
            deadline = asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self._transport.abort)
            self._closed.add_done_callback(lambda _: deadline.cancel())
        self._on_end(reason)

    async def wait_closed(self) -> None:
        if self._transport:  # There is none if the host ran out of descriptors while opening it.
            await asyncio.shield(self._closed)

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._decoder.feed(data) if self.is_open else ():
                if self.is_open:
                    self._deliver(message)
        except wire.ProtocolError as error:
            self.end(f"broke the protocol ({error})")

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set_result(None)
        self.end(self.lost)

    def _deliver(self, message: wire.Message) -> None:
        self._on_message(messages.parse(message))


@dataclass(frozen=True)
class Violation:
    """A limit that a kernel has gone past."""

    reason: LimitReason
    limit: str
    """This completes "went past the session's ..."."""


class Guard(Protocol):
    """Watches a kernel's limits. The first two methods are on the path of every call."""

    def before_request(self) -> None: ...
    async def after_cell(self) -> None: ...

    async def is_over_memory(self) -> bool:
        """Tells whether the kernel, as it is now, is past its memory limit."""

    async def state_size(self) -> int:
        """Returns the bytes that the largest worker or snapshot holds beyond a fresh worker."""

    async def excuse_growth(self, size_when_saved: int) -> None:
        """Stops charging for what a loaded state takes beyond its size when it was saved."""

    def wants_processor(self) -> bool:
        """Tells whether the front, or a process that it has killed, is waiting for a core."""

    def count_as_fresh(self) -> None:
        """Stops charging for the memory that the kernel holds now, which is before its first cell."""

    def open_files(self) -> list[tuple[int, int]]:
        """Returns the inode and the time of the last change of each file that the kernel's processes hold open."""

    def disk_use(self) -> int | None:
        """Returns the bytes that are charged to `max_disk`, if there is that limit. It blocks."""


class Meter(Protocol):
    """Measures what a kernel's processes use."""

    def rouse(self) -> None:
        """Notes that the kernel is about to work."""

    def restart_peak(self) -> None:
        """Forgets how much memory the kernel has held so far."""

    async def take_usage(self) -> Usage:
        """Returns what the kernel has used since this was last called."""

    async def measure(self) -> tuple[float, float]:
        """Returns the kernel's CPU seconds so far, and the bytes that it holds now."""

    def open_files(self) -> list[tuple[int, int]]:
        """Returns the inode and the time of the last change of each file that the kernel's processes hold open."""

    def written_files(self) -> set[int]:
        """Returns the inodes that are open for writing in processes that go on running. It blocks."""

    def mapped_files(self) -> set[int]:
        """Returns the inodes that the kernel's processes can write to through a mapping. It blocks."""

    def newest_mappings(self) -> str:
        """Returns the lines of the newest worker's memory map for what it shares. It blocks."""


class CommandListener(Protocol):
    """Is told what becomes of a command."""

    def receive(self, event: messages.CommandEvent) -> None: ...

    def on_kernel_end(self, reason: str) -> None: ...


@dataclass(frozen=True)
class Answer:
    """A kernel's reply, with what the host knows of how the request ended."""

    reply: messages.Reply
    seconds: float
    stop_reason: StopReason | None = None
    """This is why the host cut the request short, if it did."""
    failure: str | None = None
    """This is what became of the kernel as a whole, if it did not survive."""
    violation: Violation | None = None
    """This is the limit behind `stop_reason`, or the one for which the worker was killed while idle."""


@dataclass
class _Request:
    answer: asyncio.Future[Answer]
    on_output: Callable[[messages.Output], None] | None
    began: float
    timer: asyncio.TimerHandle
    stop_reason: StopReason | None = None


class Kernel:
    """The host's connection to one running kernel."""

    def __init__(self, folder: Path, max_output: int) -> None:
        """Makes a kernel that is not connected yet. `folder` is its own, and is removed with it."""
        self.folder = folder
        self.exchange = Folder(folder / "exchange")
        """Values cross in files here, so that large ones need not pass through the front."""
        self.exchange_inside = str(folder / "exchange")
        self.loading: tuple[Path, str] | None = None
        """This is a folder that the kernel can read and cannot change, with its path inside, if it has one."""
        self.strays: Strays | None = None
        self.max_memory = math.inf
        """This is the memory limit in bytes."""
        self.payloads_opened = self.payloads_closed = 0
        """While these differ, files in the exchange folder are the engine's copies, and not charged to the session."""
        self.is_copying = False
        """While this is set, the workers' extra memory is the engine's copies too."""
        self.hides_proc = False
        """This is set if its processes cannot read their own files in /proc."""
        self.keeps_copies = False
        """This is set if its snapshots are files in the exchange folder."""
        self.mark = secrets.token_hex(16)
        """Where its processes cannot be found otherwise, they have this in their environment."""
        self.is_running_cell = False
        self.pid = 0
        self.checkpoints = 0
        """This many of its snapshots belong to checkpoints."""
        self.making_way = asyncio.Lock()
        """Branches start side by side, and hold this while they ask the kernel for a place."""
        self.after_thaw: Callable[[], None] | None = None
        """This readies a worker that has just come from a snapshot. It blocks."""
        self.failure: str | None = None
        self.workers: set[str] = set()
        self.unfinished: set[str] = set()
        """These workers have said that they have something to do before they end."""
        self._max_output = max_output
        self._background = BoundedText(max_output)
        self._link = KernelProtocol(self._on_message, self._on_end)
        self._spawned = asyncio.Event()
        self._request: _Request | None = None
        self._saving: asyncio.Future[messages.Reply] | None = None
        self._loop = asyncio.get_running_loop()
        self.guard: Guard | None = None
        self.meter: Meter | None = None
        self.gateway: Gateway | None = None
        self.commands: dict[int, CommandListener] = {}
        self.last_kill: tuple[float, Violation] | None = None
        """This has the time and the cause of the latest kill for a limit."""
        self.on_missed_snapshot: Callable[[int], None] = lambda number: None
        self.after_end: Callable[[], None] | None = None
        """This ends the processes that are left, where the keeper cannot find them all. It blocks."""
        self.on_uncompiled: Callable[[list[str]], None] = lambda paths: None
        self.phase = 0
        """This goes up as each request begins and as it ends."""
        # The guard's threads kill under this lock, so each kill is clearly before, during or after a request.
        self._verdicts = threading.Lock()
        self._violation: Violation | None = None
        self._kills: dict[str, Violation] = {}
        """This holds, for each worker, a kill that may turn out to have hit it."""
        self._notices: list[str] = []

    @property
    def is_alive(self) -> bool:
        return self._link.is_open

    @property
    def is_busy(self) -> bool:
        return self.phase % 2 == 1

    async def connect(self, connection: socket.socket, settings: Message) -> bool:
        """Sends the settings, and returns whether a kernel has answered at the other end of `connection`."""
        self.max_memory = (settings.get("max_memory") or math.inf) * 2**20
        await self._link.open(connection)
        self._link.send(
            {"type": "settings", "max_output": self._max_output, "exchange": self.exchange_inside, **settings}
        )
        timer = asyncio.get_running_loop().call_later(START_SECONDS, self._link.end, "did not answer in time")
        await self._spawned.wait()
        timer.cancel()
        return self.pid > 0

    async def start_worker(self, worker: str) -> messages.Reply:
        if worker in self.workers:
            return messages.Reply()
        stderr = BoundedText(4000)

        def collect(output: messages.Output) -> None:
            if isinstance(output, messages.Stream):
                stderr.extend(output.text, output.omitted, output.tail)

        request: Message = {"type": "start", "worker": worker}
        if self.hides_proc and self.meter:  # One that wakes from a snapshot has to look at its mappings.
            request["mappings"] = await offload(self.meter.newest_mappings)
        answer = await self.request(request, START_SECONDS, collect)
        if answer.reply.died is None and not answer.reply.refusal:
            self.workers.add(worker)
            return answer.reply
        if answer.stop_reason == "timeout":
            cause = f"it was not ready within {START_SECONDS} seconds"
        elif answer.violation:
            cause = f"it went past the session's {answer.violation.limit}"
        else:
            cause = answer.reply.refusal or f"it {answer.failure or f'exited with code {answer.reply.died}'}"
        raise KernelStartError(f"The kernel could not be started: {cause}\n{stderr.render()}".strip())

    async def request(
        self,
        message: Message,
        timeout: float,
        on_output: Callable[[messages.Output], None] | None = None,
        attached: socket.socket | None = None,
    ) -> Answer:
        """Sends a request, and returns its answer. After `timeout` seconds it is interrupted, and then killed."""
        if not self.is_alive:
            return Answer(messages.Reply(died=_KILLED), 0.0, failure=self.failure)
        with self._verdicts:
            self.phase += 1
            self.is_running_cell = message["type"] == "execute"
            earlier_kill = self._kills.pop(message["worker"], None)
        timer = self._loop.call_later(timeout, self.stop, "timeout")
        request = self._request = _Request(self._loop.create_future(), on_output, time.monotonic(), timer)
        try:
            self._link.send(message, attached)
            if self.guard:
                self.guard.before_request()
            if self.meter:
                self.meter.rouse()
            answer = await request.answer
            # A start follows each rollback, which may have freed the room that the cell had taken.
            if self.guard and message["type"] in ("execute", "start") and self.is_alive:
                await self.guard.after_cell()
        finally:
            with self._verdicts:
                self.phase += 1
                violation, self._violation = self._violation, None
        if answer.reply.needs_finish:
            self.unfinished.add(message["worker"])
        if answer.reply.uncompiled:
            self.on_uncompiled(answer.reply.uncompiled)
        if violation or earlier_kill or self._notices:
            answer = self._explain(answer, message, violation, earlier_kill)
        if answer.reply.died is not None:
            self.workers.discard(message["worker"])
            self._kills.pop(message["worker"], None)
        return answer

    async def save_snapshot(self, request: Message, snapshot: int, timeout: float) -> Answer:
        """Sends a `save` request to a snapshot. It is the one request that can run beside another."""
        if self._saving and self.is_alive:  # One that took too long has still not ended.
            return Answer(messages.Reply(refusal="an earlier save is still running"), 0.0)
        saving = self._saving = self._loop.create_future()
        self._link.send(request | {"type": "save_snapshot", "apart": True, "snapshot": snapshot, "seconds": timeout})
        if self.is_alive:
            await asyncio.wait([saving], timeout=timeout + LAST_DEADLINE_SECONDS)
        return Answer(saving.result() if saving.done() else messages.Reply(died=_KILLED), 0.0, failure=self.failure)

    def tell(self, message: Message, attached: socket.socket | None = None) -> None:
        """Sends something that gets no reply."""
        self._link.send(message, attached)

    def stop(self, reason: StopReason) -> None:
        """Interrupts the running request, if there is one."""
        request = self._request
        if request and not request.stop_reason:
            request.stop_reason = reason
            request.timer.cancel()
            request.timer = self._loop.call_later(LAST_DEADLINE_SECONDS, self._give_up, request, _EXTENSIONS)
            self._link.send({"type": "interrupt"})

    def enforce(self, violation: Violation, kill: Callable[[], None] | None = None) -> None:
        """Calls `kill`, and stops the running request or else tells the next cell. Any thread may call this."""
        with self._verdicts:
            if kill:
                self._kills = dict.fromkeys(self.workers.copy(), violation)
                self.last_kill = time.monotonic(), violation
                kill()
            if self.is_busy:
                self._violation = self._violation or violation
                self._loop.call_soon_threadsafe(self._stop_phase, self.phase, violation.reason)
            else:
                self.add_notice(_idle_notice(violation, killed=kill is not None))

    def add_notice(self, notice: str) -> None:
        """Adds a notice to the next result. Any thread may call this."""
        if notice not in self._notices:
            self._notices.append(notice)

    def abandon(self, reason: str) -> None:
        """Ends the whole kernel. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._link.end, reason)

    def take_background(self) -> BoundedText:
        """Returns what earlier cells' threads and processes have printed since this was last called."""
        background, self._background = self._background, BoundedText(self._max_output)
        return background

    async def end(self) -> None:
        """Ends the kernel's processes, and leaves its folder."""
        self._link.end("was closed")
        await self._link.wait_closed()
        if self.after_end:
            await offload(self.after_end)
        if self.gateway:
            await self.gateway.close()

    async def close(self) -> None:
        await self.end()
        await offload(remove_tree, self.folder)

    def _give_up(self, request: _Request, extensions: int) -> None:
        """Ends a kernel that has not answered an interrupt, unless a busy machine may be all that holds it up."""
        if extensions and self.guard and self.guard.wants_processor():
            request.timer = self._loop.call_later(LAST_DEADLINE_SECONDS, self._give_up, request, extensions - 1)
        else:
            self._link.end("stopped answering")

    def _stop_phase(self, phase: int, reason: StopReason) -> None:
        if phase == self.phase:
            self.stop(reason)

    def _explain(
        self, answer: Answer, message: Message, violation: Violation | None, earlier_kill: Violation | None
    ) -> Answer:
        """Adds what the host knows and the kernel does not."""
        reply, is_cell = answer.reply, message["type"] == "execute"
        if reply.died is not None and not reply.started and (cause := violation or earlier_kill):
            # None of the request ran, so it is not to blame. The report of the death replaces the notice.
            with self._verdicts:
                self._notices = [each for each in self._notices if each != _idle_notice(cause, killed=True)]
            return replace(answer, violation=cause, stop_reason=None if violation else answer.stop_reason)
        if violation and (is_cell or reply.error or reply.died is not None):
            # Even if it ended before the interrupt came, as a cell does whose child was killed.
            answer = replace(answer, violation=violation, stop_reason=violation.reason)
        elif violation:
            self.add_notice(_idle_notice(violation, killed=message["worker"] in self._kills))
            answer = replace(answer, stop_reason=None)
        if is_cell and reply.started:
            with self._verdicts:
                notices, self._notices = self._notices, []
            answer = replace(answer, reply=reply.model_copy(update={"notices": [*notices, *reply.notices]}))
        return answer

    def _on_message(self, message: messages.KernelMessage) -> None:
        if isinstance(message, messages.Spawned) and not self._spawned.is_set():
            self.pid = message.pid
            self._spawned.set()
        elif isinstance(message, messages.Failed) and not self.workers:
            self._link.end(f"failed: {message.reason[:2000]}")
        elif isinstance(message, messages.CommandEvent):
            if command := self.commands.get(message.number):
                command.receive(message)
        elif isinstance(message, messages.Missed):
            self.on_missed_snapshot(message.snapshot)
        elif isinstance(message, messages.Saved) and self._saving:
            self._end_saving(message.reply)
        elif self._request is None or isinstance(message, messages.Spawned | messages.Failed | messages.Saved):
            raise ProtocolError(f"a {message.type!r} message was not asked for")
        elif isinstance(message, messages.Reply):
            self._finish(self._request, message)
        elif isinstance(message, messages.Stream) and (message.name == "background" or not self._request.on_output):
            self._background.extend(message.text, message.omitted, message.tail)
            if message.has_guessed:
                self.add_notice(messages.OVERWRITTEN)
        elif self._request.on_output:
            self._request.on_output(message)

    def _on_end(self, reason: str) -> None:
        self.failure = reason
        self._spawned.set()
        self._end_saving(messages.Reply(died=_KILLED))
        for command in list(self.commands.values()):
            command.on_kernel_end(reason)
        if self._request:
            self._finish(self._request, messages.Reply(started=True, stopped=True, died=_KILLED))

    def _end_saving(self, reply: messages.Reply) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.set_result(reply)

    def _finish(self, request: _Request, reply: messages.Reply) -> None:
        self._request = None
        request.timer.cancel()
        # A cell that finished just as its time ran out was never interrupted.
        reason = request.stop_reason if reply.stopped else None
        request.answer.set_result(Answer(reply, time.monotonic() - request.began, reason, self.failure))


def _idle_notice(violation: Violation, *, killed: bool) -> str:
    outcome = "A background process was killed" if killed else "Delete files before writing more"
    return f"Between cells, the session went past its {violation.limit}. {outcome}."
