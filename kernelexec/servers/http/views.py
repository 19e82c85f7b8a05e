"""A view is one protocol. Every request passes the same gate on its way to one."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from kernelexec.errors import KernelExecError
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.listening import STALL_SECONDS
from kernelexec.servers.tokens import scoped_session_id

MAX_BODY_BYTES = 150 * 2**20
"""Room for 100 MB of files in base64."""
_CHUNK_BYTES = 2**20

logger = logging.getLogger("kernelexec")


@dataclass(frozen=True)
class View:
    name: str
    app: FastAPI
    claims: Callable[[Request], bool]
    """Whether a request is in this protocol."""
    authenticate: Callable[[Request], str]
    """The token's scope, which routes find in `request.state.scope`. Raises `Refusal`, and reads no body."""
    render: Callable[[Refusal], Any]
    """An error's JSON body in this protocol."""

    def __post_init__(self) -> None:
        for kind in (Refusal, KernelExecError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
            self.app.add_exception_handler(kind, self._handle)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            request.state.scope = self.authenticate(request)
            declared = request.headers.get("content-length", "")
            if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
                raise _too_large()
        except Refusal as refusal:
            await self._respond(refusal)(scope, receive, send)
            return

        try:
            await self.app(scope, _bounded(receive), _unless_stalled(send))
        except* (_Stalled, ClientDisconnect):
            pass
        except* Exception as failures:
            logger.error("A request failed", exc_info=failures.exceptions[0])

    async def _handle(self, request: Request, error: Exception) -> Response:
        refusal = _as_refusal(error)
        if request.state.scope:  # The engine's messages name sessions by their scoped ids.
            refusal.message = refusal.message.replace(scoped_session_id(request.state.scope, ""), "")
        return self._respond(refusal, getattr(error, "headers", None))

    def _respond(self, refusal: Refusal, headers: dict[str, str] | None = None) -> Response:
        return JSONResponse(self.render(refusal), refusal.status, refusal.headers | dict(headers or {}))


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else None


class _Stalled(OSError):
    """The client has stopped reading."""


def _unless_stalled(send: Send) -> Send:
    async def send_piece(message: Message) -> None:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)
        except TimeoutError:
            raise _Stalled from None

    async def send_in_pieces(message: Message) -> None:
        """Uvicorn would copy a large body into its buffer whole, and wait only before the next."""
        body, start = message.get("body", b""), 0
        while len(body) - start > _CHUNK_BYTES:
            await send_piece({**message, "body": body[start : start + _CHUNK_BYTES], "more_body": True})
            start += _CHUNK_BYTES
        await send_piece({**message, "body": body[start:]} if start else message)

    return send_in_pieces


def _bounded(receive: Receive) -> Receive:
    received, complete = 0, False

    async def bounded() -> Message:
        nonlocal received, complete
        try:
            async with asyncio.timeout(None if complete else STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise Refusal(408, f"Nothing of the body came for {STALL_SECONDS} seconds.") from None
        received += len(message.get("body", b""))
        complete = not message.get("more_body")
        if received > MAX_BODY_BYTES:
            raise _too_large()
        return message

    return bounded


def _too_large() -> Refusal:
    return Refusal(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MB.", "LimitError")


def _as_refusal(error: Exception) -> Refusal:
    # FastAPI wraps what is raised while it reads a body.
    if isinstance(error, HTTPException) and isinstance(error.__cause__, Refusal):
        return error.__cause__
    if isinstance(error, Refusal):
        return error
    if isinstance(error, KernelExecError):
        return Refusal.of(error)
    if isinstance(error, RequestValidationError):
        # Without the values, which may be large or private.
        faults = (f"{'.'.join(map(str, each['loc']))[:200]}: {each['msg']}" for each in error.errors()[:10])
        return Refusal(400, f"The request is malformed. {'; '.join(faults)}", "OptionError")
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, str(error.detail))
    if isinstance(error, ClientDisconnect):
        return Refusal(499, "The client has gone.")
    return Refusal(500, "The server failed. Its log says where.")
