"""`run_code`: one JSON object a line, for as long as the cell runs and the client stays."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from kernelexec.api.streaming import stream_async
from kernelexec.errors import KernelExecError
from kernelexec.models import ErrorInfo, Event
from kernelexec.remote.http.protocol import KEEP_ALIVE_SECONDS, NDJSON
from kernelexec.servers.http.connections import while_connected
from kernelexec.servers.http.e2b import access, contexts, sandboxes
from kernelexec.servers.http.e2b.lines import Line, Translator, failure
from kernelexec.servers.http.leases import Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

Events = AsyncGenerator[Event, None]


class _Execution(BaseModel):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


def make_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/execute")
    async def execute(request: Request, wanted: _Execution) -> Response:
        if wanted.context_id and wanted.language:
            raise Refusal(400, "Give either a context or a language, not both.")
        sandbox = access.addressed(service, request)
        session_id, language = contexts.locate(sandbox, wanted.context_id or contexts.DEFAULT)
        options = {"timeout": service.capacity.max_timeout, "env": wanted.env_vars}

        def stream() -> Events:
            cell = service.pool.cell(wanted.code, wanted.language or language, **options)
            cell.table_data = True
            return stream_async(service.handle(sandbox.scope, session_id), cell)

        return _CellResponse(service, sandbox, session_id, stream)

    return router


class _CellResponse(Response):
    def __init__(self, service: Service, sandbox: Lease, session_id: str, stream: Callable[[], Events]) -> None:
        super().__init__()
        self._service = service
        self._sandbox = sandbox
        self._session_id = session_id
        self._start = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admit():
            async with sandboxes.kernel_of(self._service, self._sandbox, self._session_id):
                events = self._start()
                headers = [(b"content-type", NDJSON.encode()), (b"x-accel-buffering", b"no")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                with contextlib.suppress(Refusal):  # The client has gone.
                    await while_connected(Request(scope, receive), self._stream(events, send))

    async def _stream(self, events: Events, send: Send) -> None:
        async with contextlib.aclosing(self._lines(events)) as lines:
            async for line in lines:
                if self._sandbox.has_expired:
                    return  # A response that is left unfinished makes the SDK ask whether the sandbox still runs.
                await send({"type": "http.response.body", "body": _encode(line), "more_body": True})
        await send({"type": "http.response.body", "body": _encode({"type": "end_of_execution"})})

    async def _lines(self, events: Events) -> AsyncGenerator[Line, None]:
        translator = Translator()
        async with contextlib.aclosing(events):
            upcoming = asyncio.ensure_future(anext(events, None))
            try:
                while True:
                    await asyncio.wait([upcoming], timeout=KEEP_ALIVE_SECONDS)
                    if not upcoming.done():
                        yield {"type": "keep_alive"}
                    elif event := upcoming.result():
                        for line in translator.lines(event):
                            yield line
                        upcoming = asyncio.ensure_future(anext(events, None))
                    else:
                        return
            except KernelExecError as error:
                refusal = Refusal.of(error, self._sandbox.scope)
                yield failure(ErrorInfo(name=refusal.kind, value=refusal.message, traceback=""))
            finally:
                upcoming.cancel()
                await asyncio.wait([upcoming])


def _encode(line: Line) -> bytes:
    # In ASCII, since the SDK also splits lines at Unicode's separators.
    return json.dumps(line).encode() + b"\n"
