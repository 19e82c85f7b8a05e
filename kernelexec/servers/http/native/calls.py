"""Work that can outlast its request, and the replies and streams of the clients that wait for it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from kernelexec.backends.execution import Execution
from kernelexec.models.base import Model
from kernelexec.remote.http import protocol
from kernelexec.servers.http.connections import while_connected
from kernelexec.servers.http.native.replies import fault_of
from kernelexec.servers.http.refusals import Refusal

_EVENTS_AT_ONCE = 100


class Call:
    """A request that must be carried out at most once, and its reply."""

    def __init__(self, execution: Execution | None = None, *, has_key: bool) -> None:
        self.outcome: bytes | Refusal | None = None
        self.finished = asyncio.Event()
        self.has_key = has_key
        self.execution = execution
        """This is set while the call has a cell in flight."""
        self.has_started = False
        """Once the call has ended, this says whether it may have had effects. If not, a retry starts afresh."""

    def finish(self, outcome: bytes | Refusal) -> None:
        if self.execution:
            lacks_seeds = isinstance(outcome, Refusal) and outcome.details.get("reason") == "missing_seeds"
            self.has_started = self.execution.has_started and not lacks_seeds
            if not self.execution.has_ended:  # It was refused before it reached a session.
                self.execution.cancel()
        self.outcome, self.execution = outcome, None
        self.finished.set()

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        """Goes around a client's wait. Without a key nobody can come back for the result, so leaving stops the cell."""
        try:
            yield
        finally:
            if self.execution and not self.has_key:
                self.execution.cancel(abandon=True)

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

    def __init__(self, request: Request, call: Call, after: int | None) -> None:
        """Follows a call from its first `after` events on, or by default from now."""
        super().__init__()
        self._request = request
        self._call = call
        self._execution = execution = call.execution
        self._position = len(execution.events) if execution and after is None else after or 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._call.attended():
            async with contextlib.aclosing(self._batches()) as batches:
                first = await while_connected(self._request, anext(batches, None))
                if first is None and not self._call.has_started:
                    self._call.reply()
                headers = [(b"content-type", protocol.NDJSON.encode()), (b"x-accel-buffering", b"no")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                with contextlib.suppress(Refusal):  # The client has gone.
                    await while_connected(self._request, self._send_all(first, batches, send))

    async def _send_all(
        self, batch: list[Model] | None, batches: AsyncGenerator[list[Model], None], send: Send
    ) -> None:
        while batch is not None:
            lines = b"".join(protocol.encode(event) + b"\n" for event in batch)
            await send({"type": "http.response.body", "body": lines, "more_body": True})
            batch = await anext(batches, None)
        try:
            last = b'{"type":"result","result":%b}' % self._call.reply()
        except Refusal as refusal:
            last = protocol.encode(protocol.ErrorEvent(error=fault_of(refusal)))
        await send({"type": "http.response.body", "body": last + b"\n"})

    async def _batches(self) -> AsyncGenerator[list[Model], None]:
        """Yields what has happened since the last batch, until the call has its reply."""
        if execution := self._execution:
            told_start, told_calls = False, 0

            def news() -> list[Model]:
                return [
                    *([protocol.StartedEvent()] if execution.has_started and not told_start else []),
                    *execution.events[self._position : self._position + _EVENTS_AT_ONCE],
                    *(protocol.ToolCallEvent(call=call) for call in execution.relay.calls_after(told_calls)),
                ]

            while not execution.has_ended or news():
                await execution.wait_until(news, protocol.KEEP_ALIVE_SECONDS)
                batch = news()
                for event in batch:
                    if isinstance(event, protocol.StartedEvent):
                        told_start = True
                    elif isinstance(event, protocol.ToolCallEvent):
                        told_calls = event.call.number
                    else:
                        self._position += 1
                if batch or not execution.has_ended:
                    yield batch or [protocol.KeepAliveEvent()]
        await self._call.finished.wait()
