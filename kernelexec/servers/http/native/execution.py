"""Running cells, whole or streamed."""

import asyncio
import dataclasses
import uuid
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response

from kernelexec import background
from kernelexec.backends.cell import Cell
from kernelexec.backends.execution import Execution
from kernelexec.backends.targets import Target
from kernelexec.errors import OptionError
from kernelexec.models import ExecutionResult
from kernelexec.options import CellOptions
from kernelexec.remote.http import protocol
from kernelexec.servers.http.native.calls import Call, EventStream
from kernelexec.servers.http.native.keys import Calls
from kernelexec.servers.http.native.replies import SESSION, Create, Key, Segment, reply
from kernelexec.servers.http.native.sessions import Sessions
from kernelexec.servers.http.native.values import read_offers
from kernelexec.servers.http.service import Service

_After = Annotated[
    int | None, Query(ge=0, description="For a retried stream: how many output events the client already has.")
]
_STREAM = {"description": "The result or, with `stream`, one event on each line.", "content": {protocol.NDJSON: {}}}
_DOCUMENTED: dict[str, Any] = {"response_model": ExecutionResult, "responses": {200: _STREAM}}


def add_routes(app: FastAPI, service: Service, sessions: Sessions, calls: Calls) -> None:
    async def respond(
        request: Request,
        body: protocol.ExecuteRequest,
        key: str | None,
        after: int | None,
        session_id: str,
        target: Target,
        admit: Callable[[], Awaitable[object]] | None = None,
    ) -> Response:
        async def begin() -> Call:
            if body.seeds or body.input_files:
                with service.admit():  # Decoding takes memory and a thread, so it counts against `max_calls`.
                    cell = await asyncio.to_thread(_read_cell, service, body)
            else:
                cell = _read_cell(service, body)
            execution = Execution(target, cell, body.tools)
            return await calls.begin(request, key, lambda: run(execution), execution)

        async def run(execution: Execution) -> bytes:
            if admit:
                await admit()
            async with service.occupancy.occupy(target.session_id):
                service.pool.submit(lambda pool: pool.run(execution))
                await execution.wait_until()
            return protocol.encode(execution.result().model_copy(update={"session_id": session_id}))

        if body.tools and not (body.stream and key):
            raise OptionError("Calls to tools come as events, so they need stream=true and an Idempotency-Key")
        call = await calls.join(request, key) or await begin()
        return EventStream(request, call, after) if body.stream else reply(await call.reply_to(request))

    @app.post(f"{SESSION}/execute", **_DOCUMENTED)
    async def execute(
        request: Request,
        session: Segment,
        body: protocol.ExecuteRequest,
        create: Create = False,
        key: Key = None,
        after: _After = None,
    ) -> Response:
        """Runs a cell. One that fails is a result too, with the status 200."""
        session_id, target = protocol.from_segment(session), sessions.handle(request, session).target
        return await respond(
            request, body, key, after, session_id, target, lambda: sessions.find(request, session, create)
        )

    @app.post("/v1/execute", **_DOCUMENTED)
    async def execute_once(
        request: Request, body: protocol.ExecuteRequest, key: Key = None, after: _After = None
    ) -> Response:
        """Runs a cell in a session of its own, which ends with it."""
        session_id = uuid.uuid4().hex
        target = dataclasses.replace(sessions.handle(request, session_id).target, is_one_off=True)
        return await respond(request, body, key, after, session_id, target)

    @app.get("/v1/calls/{key}", response_model=protocol.CallInfo)
    async def get_call(request: Request, key: Segment) -> Response:
        """Tells whether a request with this Idempotency-Key is on record, so that sending it again will not redo it."""
        call = calls.find(request.state.scope, protocol.from_segment(key))
        return reply(protocol.CallInfo(finished=call.finished.is_set()))

    @app.post("/v1/calls/{key}/interrupt", response_model=protocol.Interrupted)
    async def interrupt_call(request: Request, key: Segment) -> Response:
        """Stops only the cell that was sent with this Idempotency-Key, whether it is running or waiting."""
        if execution := calls.find(request.state.scope, protocol.from_segment(key)).execution:
            execution.cancel()
        return reply(protocol.Interrupted(interrupted=execution is not None))

    @app.post("/v1/calls/{key}/answer", status_code=204)
    async def answer_call(request: Request, key: Segment, body: protocol.AnswerRequest) -> None:
        """Answers a `tool_call` event of the cell that was sent with this Idempotency-Key."""
        if execution := calls.find(request.state.scope, protocol.from_segment(key)).execution:
            background.get_loop().call_soon_threadsafe(execution.relay.answer, body)


def _read_cell(service: Service, body: protocol.ExecuteRequest) -> Cell:
    files = {
        path: protocol.from_base64(content, f"input file {path!r:.200}") for path, content in body.input_files.items()
    }
    service.allowance.check_timeouts(body.timeout, body.default_timeout)
    service.allowance.check_files(files)
    options = {name: getattr(body, name) for name in CellOptions.model_fields}
    cell = service.pool.cell(body.code, body.language, input_files=files, **options)
    return dataclasses.replace(
        cell, seeds=read_offers(body.seeds), streams=body.stream, default_timeout=body.default_timeout
    )
