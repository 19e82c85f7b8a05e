"""The Connect methods, in which E2B's clients call `commands`, `pty` and most of `files`."""

import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from connectrpc.code import Code
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo
from connectrpc.server import ConnectASGIApplication, Endpoint
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from kernelexec.errors import KernelExecError
from kernelexec.operations import Operation
from kernelexec.servers.http.connections import AppResponse
from kernelexec.servers.http.e2b import access
from kernelexec.servers.http.leases import Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

R = TypeVar("R")
Reply = dict[str, Any]
Replies = AsyncGenerator[Reply, None]
_CODES = {
    400: Code.INVALID_ARGUMENT,
    404: Code.NOT_FOUND,
    409: Code.FAILED_PRECONDITION,
    413: Code.INVALID_ARGUMENT,
    429: Code.RESOURCE_EXHAUSTED,
    499: Code.CANCELED,
    502: Code.UNAVAILABLE,
    503: Code.UNAVAILABLE,
    504: Code.DEADLINE_EXCEEDED,
}


class ConnectMessage(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, val_json_bytes="base64")


class _JsonCodec:
    """Reads messages as our own models, so that E2B's protobuf definitions are not needed."""

    def name(self) -> str:
        return "json"

    def encode(self, message: Reply) -> bytes:
        return json.dumps(message).encode()

    def decode(self, data: bytes | bytearray, message_class: type[ConnectMessage]) -> ConnectMessage:
        try:
            return message_class.model_validate_json(data)
        except ValidationError as error:
            fault = error.errors()[0]
            problem = f"The message is malformed. {fault['loc']!s:.200}: {fault['msg']}"
            raise ConnectError(Code.INVALID_ARGUMENT, problem) from None


class _MethodApp(ConnectASGIApplication[None]):
    path = "/"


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

    @contextlib.contextmanager
    def admitted(self) -> Iterator[None]:
        """Counts the call against the server's limit, and gives whatever refuses it Connect's form."""
        try:
            with self.service.admit():
                yield
        except (Refusal, KernelExecError) as error:
            refusal = error if isinstance(error, Refusal) else Refusal.of(error, self.request.state.scope)
            exists = refusal.kind == "WorkspaceFileExistsError"
            code = Code.ALREADY_EXISTS if exists else _CODES.get(refusal.status, Code.INTERNAL)
            raise ConnectError(code, refusal.message) from None


Handler = Callable[[SandboxCall, Any], R]


class Methods:
    """The methods of one Connect service, each a route. A handler gets the call and its checked message."""

    def __init__(self, service: Service, name: str) -> None:
        self.router = APIRouter(prefix=f"/{name}")
        self._service = service
        self._name = name

    def unary(self, name: str, kind: type[ConnectMessage], handler: Handler[Awaitable[Reply]]) -> None:
        self._add(name, kind, Endpoint.unary, partial(_reply_once, handler))

    def collecting(self, name: str, kind: type[ConnectMessage], handler: Handler[Awaitable[Reply]]) -> None:
        """Adds a method that takes several messages."""
        self._add(name, kind, Endpoint.client_stream, partial(_reply_once, handler))

    def streaming(self, name: str, kind: type[ConnectMessage], handler: Handler[Replies]) -> None:
        """Adds a method that replies with several messages."""
        self._add(name, kind, Endpoint.server_stream, partial(_reply_often, handler))

    def _add(self, name: str, kind: type[ConnectMessage], make: Callable[..., Any], serve: Callable[..., Any]) -> None:
        method = MethodInfo(
            name=name, service_name=self._name, input=kind, output=dict, idempotency_level=IdempotencyLevel.UNKNOWN
        )

        @self.router.post(f"/{name}")
        async def answer(request: Request) -> Response:
            endpoints = {request.scope["path"]: make(method, partial(serve, SandboxCall(self._service, request)))}
            # With no compression, the server's limit on a body is also the limit on its messages.
            app = _MethodApp(
                service=None, endpoints=lambda _: endpoints, codecs=[_JsonCodec()], compressions=(), read_max_bytes=None
            )
            return AppResponse(app)


async def _reply_once(handler: Handler[Awaitable[Reply]], call: SandboxCall, sent: object, _: object) -> Reply:
    with call.admitted():
        return await handler(call, sent)


async def _reply_often(handler: Handler[Replies], call: SandboxCall, sent: object, _: object) -> Replies:
    with call.admitted():
        async with contextlib.aclosing(handler(call, sent)) as replies:
            async for reply in replies:
                yield reply
