"""`run_code`: one JSON object a line, for as long as the cell runs and the client stays."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from kernelexec.api import streaming
from kernelexec.api.waiting import AsyncCaller
from kernelexec.errors import KernelExecError
from kernelexec.models import ErrorInfo, Event
from kernelexec.remote.http.protocol import KEEP_ALIVE_SECONDS, NDJSON
from kernelexec.servers.http.connections import AppResponse, while_connected
from kernelexec.servers.http.e2b import access, contexts, sandboxes
from kernelexec.servers.http.e2b.lines import Line, LineMaker, failure
from kernelexec.servers.http.leases import Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec_kernel.wire import MAX_TABLE_VALUES

Events = AsyncGenerator[Event, None]


class _RunCode(BaseModel):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


def make_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/execute")
    async def execute(request: Request, wanted: _RunCode) -> Response:
        if wanted.context_id and wanted.language:
            raise Refusal(400, "Give either a context or a language, not both.")
        sandbox = access.addressed(service, request)
        session_id, language = contexts.locate(sandbox, wanted.context_id or contexts.DEFAULT)
        options = {"timeout": service.capacity.max_timeout, "env": wanted.env_vars, "table_rows": MAX_TABLE_VALUES}

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with service.admit():
                async with sandboxes.kernel_of(service, sandbox, session_id):
                    cell = service.pool.cell(wanted.code, wanted.language or language, **options)
                    caller = AsyncCaller(service.handle(sandbox.scope, session_id))
                    events = streaming.stream(caller, cell)
                    maker = LineMaker(lends_files=session_id == sandbox.id and bool(sandbox.extra_sessions))
                    lines = _lines(sandbox, events, maker)
                    headers = [(b"content-type", NDJSON.encode()), (b"x-accel-buffering", b"no")]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    with contextlib.suppress(Refusal):  # The client has gone.
                        await while_connected(Request(scope, receive), _send_lines(sandbox, lines, send))

        return AppResponse(respond)

    return router


async def _send_lines(sandbox: Lease, lines: AsyncGenerator[Line, None], send: Send) -> None:
    async with contextlib.aclosing(lines):
        async for line in lines:
            if sandbox.has_expired:
                return  # A response that is left unfinished makes the SDK ask whether the sandbox still runs.
            await send({"type": "http.response.body", "body": _encode(line), "more_body": True})
    await send({"type": "http.response.body", "body": _encode({"type": "end_of_execution"})})


async def _lines(sandbox: Lease, events: Events, maker: LineMaker) -> AsyncGenerator[Line, None]:
    async with contextlib.aclosing(events):
        upcoming = asyncio.ensure_future(anext(events, None))
        try:
            while True:
                await asyncio.wait([upcoming], timeout=KEEP_ALIVE_SECONDS)
                if not upcoming.done():
                    yield {"type": "keep_alive"}
                elif event := upcoming.result():
                    for line in maker.lines(event):
                        yield line
                    upcoming = asyncio.ensure_future(anext(events, None))
                else:
                    return
        except KernelExecError as error:
            refusal = Refusal.of(error, sandbox.scope)
            yield failure(ErrorInfo(name=refusal.kind, value=refusal.message, traceback=""))
        finally:
            upcoming.cancel()
            await asyncio.wait([upcoming])


def _encode(line: Line) -> bytes:
    # In ASCII, since the SDK also splits lines at Unicode's separators.
    return json.dumps(line).encode() + b"\n"
