"""The Connect protocol with JSON messages, in which E2B's clients call `commands`, `pty` and most of `files`."""

import contextlib
import json
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from starlette.types import Receive, Scope, Send

from kernelexec.errors import KernelExecError
from kernelexec.operations import Operation
from kernelexec.servers.http.connections import while_connected
from kernelexec.servers.http.e2b import access
from kernelexec.servers.http.leases import Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

R = TypeVar("R")
Reply = dict[str, Any]
Replies = AsyncGenerator[Reply, None]
_STREAM = b"application/connect+json"
_ENVELOPE = struct.Struct(">BI")
_LAST = 2
_CODES = {
    400: "invalid_argument",
    404: "not_found",
    409: "failed_precondition",
    413: "invalid_argument",
    429: "resource_exhausted",
    499: "canceled",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}


class Message(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, val_json_bytes="base64")

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors()[0]
            raise Refusal(400, f"The message is malformed. {fault['loc']!s:.200}: {fault['msg']}") from None


@dataclass(frozen=True)
class SandboxCall:
    """One call to a sandbox."""

    service: Service
    request: Request

    @property
    def sandbox(self) -> Lease:
        return access.addressed(self.service, self.request)

    @property
    def timeout(self) -> float | None:
        milliseconds = self.request.headers.get("connect-timeout-ms", "")
        return int(milliseconds[:10]) / 1000 or None if milliseconds.isdecimal() else None

    async def perform(self, operation: Operation[R]) -> R:
        sandbox = self.sandbox
        try:
            result: R = await self.service.perform(self.service.handle(sandbox.scope, sandbox.id), operation)
        except KernelExecError:
            access.addressed(self.service, self.request)  # A sandbox that has ended is the better explanation.
            raise
        return result

    def require_serving(self) -> None:
        """Ends a stream that would hold up a shutdown."""
        if self.service.is_stopping:
            raise Refusal(503, "The server is shutting down.")


class Methods:
    """The methods of one Connect service, each a route. A handler gets the call and its checked message."""

    def __init__(self, service: Service, name: str) -> None:
        self.router = APIRouter(prefix=f"/{name}")
        self._service = service

    def unary(self, name: str, kind: type[Message], handler: Callable[[SandboxCall, Any], Awaitable[Reply]]) -> None:
        @self.router.post(f"/{name}")
        async def answer(request: Request) -> Response:
            try:
                with self._service.admit():
                    return JSONResponse(
                        await handler(SandboxCall(self._service, request), kind.parse(await request.body()))
                    )
            except (Refusal, KernelExecError) as error:
                refusal = _as_refusal(error, request)
                return JSONResponse(_error(refusal), refusal.status, refusal.headers)

    def streaming(self, name: str, kind: type[Message], handler: Callable[[SandboxCall, Any], Replies]) -> None:
        """Adds a method that takes one message and replies with several."""

        @self.router.post(f"/{name}")
        async def answer(request: Request) -> Response:
            sent = [content async for content in _messages(request)]
            if len(sent) != 1:
                raise Refusal(400, f"{name} takes one message.")
            return _Stream(self._service, handler(SandboxCall(self._service, request), kind.parse(sent[0])))

    def collecting(self, name: str, handler: Callable[[SandboxCall, AsyncIterator[bytes]], Awaitable[None]]) -> None:
        """Adds a method that takes several messages and replies with an empty one."""

        @self.router.post(f"/{name}")
        async def answer(request: Request) -> Response:
            try:
                with self._service.admit():
                    await handler(SandboxCall(self._service, request), _messages(request))
                body = _enveloped({}) + _enveloped({}, _LAST)
            except (Refusal, KernelExecError) as error:
                body = _enveloped({"error": _error(_as_refusal(error, request))}, _LAST)
            return Response(body, media_type=_STREAM.decode())


class _Stream(Response):
    def __init__(self, service: Service, replies: Replies) -> None:
        super().__init__()
        self._service = service
        self._replies = replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self._service.admit(), contextlib.suppress(Refusal):  # The client has gone.
            await while_connected(request, self._send_all(request, send))

    async def _send_all(self, request: Request, send: Send) -> None:
        headers = [(b"content-type", _STREAM), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        ending: Reply = {}
        try:
            async with contextlib.aclosing(self._replies):
                async for reply in self._replies:
                    await send({"type": "http.response.body", "body": _enveloped(reply), "more_body": True})
        except (Refusal, KernelExecError) as error:
            ending = {"error": _error(_as_refusal(error, request))}
        await send({"type": "http.response.body", "body": _enveloped(ending, _LAST)})


async def _messages(request: Request) -> AsyncIterator[bytes]:
    pending = bytearray()
    async for piece in request.stream():
        pending += piece
        while len(pending) >= _ENVELOPE.size:
            flags, size = _ENVELOPE.unpack_from(pending)
            if flags:
                raise Refusal(400, "Messages have to be JSON, without compression.")
            if len(pending) < (end := _ENVELOPE.size + size):
                break
            yield bytes(pending[_ENVELOPE.size : end])
            del pending[:end]
    if pending:
        raise Refusal(400, "The last message is cut short.")


def _enveloped(reply: Reply, flags: int = 0) -> bytes:
    content = json.dumps(reply).encode()
    return _ENVELOPE.pack(flags, len(content)) + content


def _as_refusal(error: Refusal | KernelExecError, request: Request) -> Refusal:
    return error if isinstance(error, Refusal) else Refusal.of(error, request.state.scope)


def _error(refusal: Refusal) -> Reply:
    code = "already_exists" if refusal.kind == "WorkspaceFileExistsError" else _CODES.get(refusal.status, "internal")
    return {"code": code, "message": refusal.message}
