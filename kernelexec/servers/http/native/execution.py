"""Running cells, whole or streamed, and interrupting them."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from kernelexec import background
from kernelexec.api.handles import SessionHandle
from kernelexec.backends.base import SessionBackend
from kernelexec.backends.cell import Cell
from kernelexec.backends.relay import Relay
from kernelexec.errors import OptionError
from kernelexec.models import ExecutionResult
from kernelexec.models.base import Model
from kernelexec.options import CellOptions
from kernelexec.remote import rpc
from kernelexec.remote.http import protocol
from kernelexec.servers.http.native.calls import Call, EventStream
from kernelexec.servers.http.native.keys import Calls
from kernelexec.servers.http.native.replies import SESSION, Create, Key, Segment, reply
from kernelexec.servers.http.native.sessions import Sessions
from kernelexec.servers.http.native.values import read_offers
from kernelexec.servers.http.service import Service

_STREAM = {"description": "The result or, with `stream`, one event on each line.", "content": {protocol.NDJSON: {}}}
_DOCUMENTED: dict[str, Any] = {"response_model": ExecutionResult, "responses": {200: _STREAM}}


def add_routes(app: FastAPI, service: Service, sessions: Sessions, calls: Calls) -> None:
    async def respond(
        request: Request,
        body: protocol.ExecuteRequest,
        key: str | None,
        work: Callable[["_Execution"], Awaitable[bytes]],
    ) -> Response:
        call = await calls.begin(request, key, lambda call: work(_Execution(service, body, call)))
        return EventStream(request, call) if body.stream else reply(await call.reply_to(request))

    @app.post(f"{SESSION}/execute", **_DOCUMENTED)
    async def execute(
        request: Request, session: Segment, body: protocol.ExecuteRequest, create: Create = False, key: Key = None
    ) -> Response:
        """Runs a cell. One that fails is a result too, with the status 200."""
        session_id = protocol.from_segment(session)

        async def work(execution: _Execution) -> bytes:
            await execution.unpack()
            return await execution.run(await sessions.find(request.state.scope, session_id, create=create), session_id)

        return await respond(request, body, key, work)

    @app.post("/v1/execute", **_DOCUMENTED)
    async def execute_once(request: Request, body: protocol.ExecuteRequest, key: Key = None) -> Response:
        """Runs a cell in a session of its own, which ends with it."""

        async def work(execution: _Execution) -> bytes:
            await execution.unpack()
            session_id = uuid.uuid4().hex
            handle = service.handle(request.state.scope, session_id, durable=False)
            try:
                return await execution.run(handle, session_id)
            finally:
                await background.wait(handle.close())

        return await respond(request, body, key, work)

    @app.post(f"{SESSION}/interrupt", response_model=protocol.Interrupted)
    async def interrupt(request: Request, session: Segment) -> Response:
        """Stops the running cell."""
        handle = await sessions.find(request.state.scope, protocol.from_segment(session))
        return reply(protocol.Interrupted(interrupted=await background.wait(handle.interrupt())))

    @app.get("/v1/calls/{key}", response_model=protocol.CallInfo)
    async def get_call(request: Request, key: Segment) -> Response:
        """Tells whether a request with this Idempotency-Key is on record, so that sending it again will not redo it."""
        call = calls.find(request.state.scope, protocol.from_segment(key))
        return reply(protocol.CallInfo(finished=call.finished.is_set()))

    @app.post("/v1/calls/{key}/interrupt", response_model=protocol.Interrupted)
    async def interrupt_call(request: Request, key: Segment) -> Response:
        """Stops only the cell that was sent with this Idempotency-Key, whether it is running or waiting."""
        if stop := calls.find(request.state.scope, protocol.from_segment(key)).stop:
            stop(True)
        return reply(protocol.Interrupted(interrupted=stop is not None))

    @app.post("/v1/calls/{key}/answer", status_code=204)
    async def answer_call(request: Request, key: Segment, body: protocol.AnswerRequest) -> None:
        """Answers a `tool_call` event of the cell that was sent with this Idempotency-Key."""
        if relay := calls.find(request.state.scope, protocol.from_segment(key)).relay:
            background.get_loop().call_soon_threadsafe(relay.answer, body)


class _Execution:
    def __init__(self, service: Service, body: protocol.ExecuteRequest, call: Call) -> None:
        service.allowance.check_timeouts(body.timeout, body.default_timeout)
        if body.tools and not (body.stream and call.has_key):
            raise OptionError("Calls to tools come as events, so they need stream=true and an Idempotency-Key")
        self._allowance = service.allowance
        self._occupancy = service.occupancy
        self._body = body
        self._call = call
        options = {name: getattr(body, name) for name in CellOptions.model_fields}
        self._cell: Cell = service.pool.cell(body.code, body.language, **options)
        self._cell.default_timeout, self._cell.awaits_seeds = body.default_timeout, bool(body.seeds)
        call.relay = Relay(self._cell, body.tools, lambda asked: self._publish(protocol.ToolCallEvent(call=asked)))
        self._offers: rpc.Offers = {}
        self._handle: SessionHandle | None = None
        self._loop = asyncio.get_running_loop()
        call.stop = self._stop

    async def unpack(self) -> None:
        def unpack() -> None:
            self._offers = read_offers(self._body.seeds)
            self._cell.input_files = {
                path: protocol.from_base64(content, f"input file {path!r:.200}")
                for path, content in self._body.input_files.items()
            }

        if self._body.seeds or self._body.input_files:
            await asyncio.to_thread(unpack)
            self._allowance.check_files(self._cell.input_files)

    async def run(self, handle: SessionHandle, session_id: str) -> bytes:
        self._handle = handle
        async with self._occupancy.occupy(handle.session_id):
            result = await background.wait(handle.run(self._cell, self._run_in_turn))
        return protocol.encode(result.model_copy(update={"session_id": session_id}))

    async def _run_in_turn(self, session: SessionBackend) -> ExecutionResult:
        self._cell.seeds = rpc.accept_seeds(session, self._offers)
        self._call.has_started = True
        if self._body.stream:
            self._cell.on_event = self._publish
            self._publish(protocol.StartedEvent())
        return await session.run(self._cell)

    def _publish(self, event: Model) -> None:
        with contextlib.suppress(RuntimeError):  # The server's loop has closed.
            self._loop.call_soon_threadsafe(self._call.publish, event)

    def _stop(self, is_awaited: bool) -> None:
        self._cell.stop_requested, self._cell.abandoned = True, not is_awaited
        if self._handle:
            background.submit(self._handle.owner.pool.interrupt(self._handle.session_id, self._cell))
