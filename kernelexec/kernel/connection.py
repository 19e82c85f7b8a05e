"""A running kernel: one request at a time, each answered on time whatever the kernel does."""

import asyncio
import math
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from kernelexec.background import offload
from kernelexec.errors import KernelStartError
from kernelexec.kernel import messages, requests
from kernelexec.kernel.activity import Activity
from kernelexec.kernel.guard import Guard
from kernelexec.kernel.link import Link
from kernelexec.kernel.replies import KILLED, Answer, R, Reply, SaveReply, StartReply, StopReason
from kernelexec.workspace import Folder, remove_tree
from kernelexec_kernel.text import BoundedText
from kernelexec_kernel.wire import Message, ProtocolError

if TYPE_CHECKING:
    from kernelexec.network.gateway import Gateway

START_SECONDS = 60
# The front kills a worker two seconds after an interrupt. This is for a front that fails to.
LAST_DEADLINE_SECONDS = 5
_EXTENSIONS = 5
_REPLACE_SECONDS = 25  # The front waits 20 for a snapshot to wake.

OnOutput = Callable[[messages.Output], None]


class CommandListener(Protocol):
    """Is told what becomes of a command."""

    def receive(self, event: messages.CommandEvent) -> None: ...

    def on_kernel_end(self, reason: str) -> None: ...


@dataclass
class _Pending:
    """The request that is running."""

    reply_type: Any
    answer: asyncio.Future[Answer[Any]]
    on_output: OnOutput | None
    began: float
    timer: asyncio.TimerHandle
    stop_reason: StopReason | None = None


class Kernel:
    """The host's connection to one kernel. A launcher makes it and calls `start`, and then it is whole."""

    def __init__(
        self,
        folder: Path,
        max_output: int,
        *,
        max_memory: float = math.inf,
        exchange_inside: str | None = None,
        loading: tuple[Path, str] | None = None,
        gateway: "Gateway | None" = None,
        on_uncompiled: Callable[[list[str]], None] | None = None,
    ) -> None:
        """`folder` is the kernel's own, and is removed with it."""
        self.folder = folder
        self.exchange = Folder(folder / "exchange")
        """Values cross in files here, so that large ones need not pass through the front."""
        self.exchange_inside = exchange_inside or str(folder / "exchange")
        self.loading = loading
        """This is a folder that the kernel can read and cannot change, with its path inside, if it has one."""
        self.max_memory = max_memory
        """This is the memory limit in bytes."""
        self.gateway = gateway
        self.guard = Guard()
        self.pid = 0
        self.failure: str | None = None
        """This completes "The kernel ..." once it has ended."""
        self.workers: set[str] = set()
        self.unfinished: set[str] = set()
        """These workers have said that they have something to do before they end."""
        self.commands: dict[int, CommandListener] = {}
        self.activity = Activity(self.workers, self.stop)
        self._max_output = max_output
        self._on_uncompiled = on_uncompiled
        self._on_missed_snapshot: Callable[[int], None] | None = None
        self._background = BoundedText(max_output)
        self._link: Link | None = None
        self._spawned = asyncio.Event()
        self._pending: _Pending | None = None
        self._saving: asyncio.Future[SaveReply] | None = None
        self._loop = asyncio.get_running_loop()

    @property
    def is_alive(self) -> bool:
        return self.failure is None

    async def start(self, link: Link, settings: Message, prepare: Callable[["Kernel"], Awaitable[Guard]]) -> bool:
        """Connects, and then has `prepare` get the first worker ready and return the guard.

        Returns False if no kernel has answered. Then, or after an exception, this one is closed.
        """
        self._link, is_whole = link, False
        try:
            await link.open(self._on_message, self._on_end)
            link.send({"type": "settings", "max_output": self._max_output, "exchange": self.exchange_inside} | settings)
            timer = self._loop.call_later(START_SECONDS, link.end, "did not answer in time")
            await self._spawned.wait()
            timer.cancel()
            if self.pid:
                self.guard, is_whole = await prepare(self), True
        finally:
            if not is_whole:
                await self.close()
        return is_whole

    async def start_worker(self, worker: str) -> StartReply:
        if worker in self.workers:
            return StartReply()
        stderr = BoundedText(4000)

        def collect(output: messages.Output) -> None:
            if isinstance(output, messages.Stream):
                stderr.extend(output.text, output.omitted, output.tail)

        request = requests.Start(await self.guard.before_start() or "")
        answer = await self.request(request, worker, START_SECONDS, collect)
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

    async def replace_worker(self, worker: str, snapshot: int | None) -> bool:
        """Swaps a worker for one from a snapshot, or with None for a fresh one, which then needs `start_worker`.

        If the snapshot has gone, returns False and changes nothing.
        """
        answer = await self.request(requests.Replace(snapshot), worker, _REPLACE_SECONDS)
        if answer.reply.missing or answer.fault:
            return False
        self.workers.discard(worker)
        await self.guard.after_thaw()
        return True

    async def request(
        self,
        request: requests.Request[R],
        worker: str,
        timeout: float,
        on_output: OnOutput | None = None,
        attached: socket.socket | None = None,
    ) -> Answer[R]:
        """Sends a request, and returns its answer. After `timeout` seconds it is interrupted, and then killed."""
        if not (self._link and self.is_alive):
            return Answer(request.reply_type(died=KILLED), failure=self.failure)
        before = self.activity.begin_request(worker, is_cell=isinstance(request, requests.Execute))
        answering: asyncio.Future[Answer[R]] = self._loop.create_future()
        timer = self._loop.call_later(timeout, self.stop, "timeout")
        self._pending = _Pending(request.reply_type, answering, on_output, time.monotonic(), timer)
        try:
            self._link.send(request.encode() | {"worker": worker}, attached)
            self.guard.before_request()
            answer = await answering
            # A start follows each rollback, which may have freed the room that the cell had taken.
            if isinstance(request, (requests.Execute, requests.Start)) and self.is_alive:
                await self.guard.after_cell()
        finally:
            during = self.activity.end_request()
        if answer.reply.needs_finish:
            self.unfinished.add(worker)
        if answer.reply.uncompiled and self._on_uncompiled:
            self._on_uncompiled(answer.reply.uncompiled)
        if answer.reply.died is not None:
            self.workers.discard(worker)
        return self.activity.blame(answer, worker, during, before)

    async def save_snapshot(self, request: requests.SaveSnapshot) -> Answer[SaveReply]:
        if self._saving and self.is_alive:  # One that took too long has still not ended.
            return Answer(SaveReply(refusal="an earlier save is still running"))
        saving = self._saving = self._loop.create_future()
        self.tell(request)
        if self.is_alive:
            await asyncio.wait([saving], timeout=request.seconds + LAST_DEADLINE_SECONDS)
        return Answer(saving.result() if saving.done() else SaveReply(died=KILLED), failure=self.failure)

    def tell(self, order: requests.Order, attached: socket.socket | None = None) -> None:
        """Sends something, and waits for no reply."""
        if self._link:
            self._link.send(order.encode(), attached)

    def follow_snapshots(self, on_missed: Callable[[int], None]) -> None:
        """Has `on_missed` called with each snapshot that a reply announced and the worker then failed to take."""
        self._on_missed_snapshot = on_missed

    def stop(self, reason: StopReason) -> None:
        """Interrupts the running request, if there is one."""
        pending = self._pending
        if pending and not pending.stop_reason:
            pending.stop_reason = reason
            pending.timer.cancel()
            pending.timer = self._loop.call_later(LAST_DEADLINE_SECONDS, self._give_up, pending, _EXTENSIONS)
            self.tell(requests.Interrupt())

    def abandon(self, reason: str) -> None:
        """Ends the whole kernel. Any thread may call this."""
        if self._link:
            self._loop.call_soon_threadsafe(self._link.end, reason)

    def take_background(self) -> BoundedText:
        """Returns what earlier cells' threads and processes have printed since this was last called."""
        background, self._background = self._background, BoundedText(self._max_output)
        return background

    async def end(self) -> None:
        """Ends the kernel's processes, and leaves its folder."""
        if self._link:
            self._link.end("was closed")
            await self._link.wait_closed()
        await self.guard.close()
        if self.gateway:
            await self.gateway.close()

    async def close(self) -> None:
        await self.end()
        await offload(remove_tree, self.folder)

    def _give_up(self, pending: _Pending, extensions: int) -> None:
        """Ends a kernel that has not answered an interrupt, unless a busy machine may be all that holds it up."""
        if extensions and self.guard.wants_processor():
            pending.timer = self._loop.call_later(LAST_DEADLINE_SECONDS, self._give_up, pending, extensions - 1)
        elif self._link:
            self._link.end("stopped answering")

    def _on_message(self, message: Message) -> None:
        if message["type"] == "reply" and self._pending:
            self._finish(self._pending, messages.parse_as(messages.adapter(self._pending.reply_type), message))
        elif message["type"] == "saved" and self._saving:
            self._end_saving(messages.parse_as(messages.adapter(SaveReply), message))
        elif message["type"] in ("reply", "saved") or not self._take(messages.parse(message)):
            raise ProtocolError(f"a {message['type']!r} message was not asked for")

    def _take(self, message: messages.KernelMessage) -> bool:
        """Acts on a message that is not a reply. Returns False if it is out of place."""
        if isinstance(message, messages.Spawned) and not self._spawned.is_set():
            self.pid = message.pid
            self._spawned.set()
        elif isinstance(message, messages.Failed) and self._link and not self.workers:
            self._link.end(f"failed: {message.reason[:2000]}")
        elif isinstance(message, messages.CommandEvent):
            if command := self.commands.get(message.number):
                command.receive(message)
        elif isinstance(message, messages.Missed):
            if self._on_missed_snapshot:
                self._on_missed_snapshot(message.snapshot)
        elif self._pending is None or isinstance(message, messages.Spawned | messages.Failed):
            return False
        elif isinstance(message, messages.Stream) and (message.name == "background" or not self._pending.on_output):
            self._background.extend(message.text, message.omitted, message.tail)
            if message.has_guessed:
                self.activity.add_notice(messages.OVERWRITTEN, "output")
        elif self._pending.on_output:
            self._pending.on_output(message)
        return True

    def _on_end(self, reason: str) -> None:
        self.failure = reason
        self._spawned.set()
        self._end_saving(SaveReply(died=KILLED))
        for command in list(self.commands.values()):
            command.on_kernel_end(reason)
        if self._pending:
            self._finish(self._pending, self._pending.reply_type(started=True, stopped=True, died=KILLED))

    def _end_saving(self, reply: SaveReply) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.set_result(reply)

    def _finish(self, pending: _Pending, reply: Reply) -> None:
        self._pending = None
        pending.timer.cancel()
        # A cell that finished just as its time ran out was never interrupted.
        reason = pending.stop_reason if reply.stopped else None
        pending.answer.set_result(Answer(reply, time.monotonic() - pending.began, reason, self.failure))
