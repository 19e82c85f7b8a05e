"""A view is one protocol. Every request passes the same gate on its way to one."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kernelexec.errors import KernelExecError
from kernelexec.servers.http.connections import MAX_BODY_BYTES, Exchange, Stalled, is_streamed, too_large
from kernelexec.servers.http.refusals import SERVER_FAILED, Refusal

logger = logging.getLogger("kernelexec")


@dataclass(frozen=True)
class View:
    name: str
    app: FastAPI
    claims: Callable[[Request], bool]
    """This tells whether a request is in the protocol."""
    authenticate: Callable[[Request], str]
    """This returns the token's scope, which routes find in `request.state.scope`.

    It raises `Refusal`, and reads no body.
    """
    render: Callable[[Refusal], Any]
    """This returns an error's JSON body in the protocol."""

    def __post_init__(self) -> None:
        for kind in (Refusal, KernelExecError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
            self.app.add_exception_handler(kind, self._handle)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        exchange = Exchange(request, receive, send)
        respond: ASGIApp = self.app
        try:
            request.state.scope = self.authenticate(request)
            declared = request.headers.get("content-length", "")
            if declared.isdecimal() and int(declared) > MAX_BODY_BYTES and not is_streamed(scope):
                raise too_large()
        except Refusal as refusal:
            respond = self._respond(refusal)

        try:
            await respond(scope, exchange.receive, exchange.send)
        except* (Stalled, ClientDisconnect):
            pass
        except* Exception as failures:
            logger.error("A request failed", exc_info=failures.exceptions[0])

    async def _handle(self, request: Request, error: Exception) -> Response:
        return self._respond(_as_refusal(error, request.state.scope), getattr(error, "headers", None))

    def _respond(self, refusal: Refusal, headers: dict[str, str] | None = None) -> Response:
        return JSONResponse(self.render(refusal), refusal.status, refusal.headers | dict(headers or {}))


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else None


def _as_refusal(error: Exception, scope: str) -> Refusal:
    # FastAPI wraps what is raised while it reads a body.
    if isinstance(error, HTTPException) and isinstance(error.__cause__, Refusal):
        return error.__cause__
    if isinstance(error, Refusal):
        return error
    if isinstance(error, KernelExecError):
        return Refusal.of(error, scope)
    if isinstance(error, RequestValidationError):
        # Without the values, which may be large or private.
        faults = (f"{'.'.join(map(str, each['loc']))[:200]}: {each['msg']}" for each in error.errors()[:10])
        return Refusal(400, f"The request is malformed. {'; '.join(faults)}", "OptionError")
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, str(error.detail))
    if isinstance(error, ClientDisconnect):
        return Refusal(499, "The client has gone.")
    return Refusal(500, SERVER_FAILED)
