"""`run_code`: one JSON object a line, for as long as the cell runs and the client stays."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from kernelexec.errors import KernelExecError
from kernelexec.models import ErrorInfo, Event
from kernelexec.servers.http.e2b import access, contexts
from kernelexec.servers.http.e2b.lines import Line, Translator, failure
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service, while_connected

KEEP_ALIVE_SECONDS = 15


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
        events = service.session(sandbox.scope, session_id).stream(
            wanted.code,
            wanted.language or language,
            timeout=service.capacity.max_timeout,
            env=sandbox.details["env"] | (wanted.env_vars or {}),
        )
        return _CellResponse(service, events)

    return router


class _CellResponse(Response):
    def __init__(self, service: Service, events: AsyncGenerator[Event, None]) -> None:
        super().__init__()
        self._service = service
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admit(), contextlib.suppress(Refusal):  # The client has gone.
            headers = [(b"content-type", b"application/x-ndjson"), (b"x-accel-buffering", b"no")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await while_connected(Request(scope, receive), self._stream(send))

    async def _stream(self, send: Send) -> None:
        async with contextlib.aclosing(self._lines()) as lines:
            async for line in lines:
                await send({"type": "http.response.body", "body": _encode(line), "more_body": True})
        await send({"type": "http.response.body", "body": _encode({"type": "end_of_execution"})})

    async def _lines(self) -> AsyncGenerator[Line, None]:
        translator = Translator()
        async with contextlib.aclosing(self._events) as events:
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
                name = type(error).__name__
                yield failure(ErrorInfo(name=name, value=Refusal.of(error).message, traceback=""))
            finally:
                upcoming.cancel()
                await asyncio.wait([upcoming])


def _encode(line: Line) -> bytes:
    # In ASCII, since the SDK also splits lines at Unicode's separators.
    return json.dumps(line).encode() + b"\n"
