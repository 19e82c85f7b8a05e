"""Work that can outlast its request, and the replies and streams of the clients that wait for it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from kernelexec.backends.relay import Relay
from kernelexec.models.base import Model
from kernelexec.remote.http import protocol
from kernelexec.servers.http.connections import while_connected
from kernelexec.servers.http.native.replies import fault_of
from kernelexec.servers.http.refusals import Refusal

MAX_BACKLOG_BYTES = 16 * 2**20


class Backlog:
    """The events that one client has yet to read."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self._lines = bytearray()

    def add(self, line: bytes, *, is_needed: bool = False) -> None:
        # A reader that is this far behind misses events. The result still has the cell's output.
        if len(self._lines) < MAX_BACKLOG_BYTES or is_needed:
            self._lines += line + b"\n"
            self.changed.set()

    def take(self) -> bytes:
        lines, self._lines = bytes(self._lines), bytearray()
        self.changed.clear()
        return lines


class Call:
    def __init__(self, *, has_key: bool) -> None:
        self.outcome: bytes | Refusal | None = None
        self.finished = asyncio.Event()
        self.has_started = False
        """This is true once the call may have had effects. Until then, a retry after an error starts afresh."""
        self.stop: Callable[[bool], None] | None = None
        """This stops the call's cell, and is told whether anyone may still read the result."""
        self.relay: Relay | None = None
        self.has_key = has_key
        self._backlogs: list[Backlog] = []

    def publish(self, event: Model) -> None:
        line = protocol.encode(event)
        for backlog in self._backlogs:
            backlog.add(line, is_needed=isinstance(event, protocol.ToolCallEvent))

    def finish(self, outcome: bytes | Refusal) -> None:
        self.outcome, self.stop, self.relay = outcome, None, None
        self.finished.set()
        for backlog in self._backlogs:
            backlog.changed.set()

    @contextlib.contextmanager
    def attended(self, backlog: Backlog | None = None) -> Iterator[None]:
        """Goes around a client's wait. Without a key nobody can come back for the result, so leaving stops it."""
        if backlog:
            self._backlogs.append(backlog)
            for call in list(self.relay.unanswered.values()) if self.relay else ():
                backlog.add(protocol.encode(protocol.ToolCallEvent(call=call)), is_needed=True)
        try:
            yield
        finally:
            if backlog:
                self._backlogs.remove(backlog)
            if self.stop and not self.has_key:
                self.stop(False)

    async def reply_to(self, request: Request) -> bytes:
        with self.attended():
            await while_connected(request, self.finished.wait())
        return self.reply()

    def reply(self) -> bytes:
        if isinstance(self.outcome, Refusal):
            raise self.outcome.copy()
        assert self.outcome is not None
        return self.outcome


class EventStream(Response):
    """Begins with its first line, so that what is refused before the cell starts gets its proper status."""

    def __init__(self, request: Request, call: Call) -> None:
        super().__init__()
        self._request = request
        self._call = call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        backlog = Backlog()
        with self._call.attended(backlog):
            lines = await while_connected(self._request, self._next_lines(backlog))
            if self._call.finished.is_set() and not self._call.has_started:
                self._call.reply()
            headers = [(b"content-type", protocol.NDJSON.encode()), (b"x-accel-buffering", b"no")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            with contextlib.suppress(Refusal):  # The client has gone.
                await while_connected(self._request, self._send_all(lines, backlog, send))

    async def _send_all(self, lines: bytes, backlog: Backlog, send: Send) -> None:
        while not self._call.finished.is_set():
            await send({"type": "http.response.body", "body": lines, "more_body": True})
            lines = await self._next_lines(backlog)
        try:
            last = b'{"type":"result","result":%b}' % self._call.reply()
        except Refusal as refusal:
            last = protocol.encode(protocol.ErrorEvent(error=fault_of(refusal)))
        await send({"type": "http.response.body", "body": lines + backlog.take() + last + b"\n"})

    async def _next_lines(self, backlog: Backlog) -> bytes:
        try:
            async with asyncio.timeout(protocol.KEEP_ALIVE_SECONDS):
                if not self._call.finished.is_set():
                    await backlog.changed.wait()
        except TimeoutError:
            backlog.add(protocol.encode(protocol.KeepAliveEvent()))
        return backlog.take()
