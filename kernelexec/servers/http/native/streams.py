"""A call's events as a response, one on each line."""

import asyncio
import contextlib

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from kernelexec import protocol
from kernelexec.servers.http.connections import while_connected
from kernelexec.servers.http.native.calls import Backlog, Call
from kernelexec.servers.http.native.replies import fault_of
from kernelexec.servers.http.refusals import Refusal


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
