"""The routes that follow from the table in `kernelexec/operations.py`."""

import asyncio
import inspect
import json
from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import create_model

from kernelexec.backends import rpc
from kernelexec.backends.http import protocol
from kernelexec.background import wait
from kernelexec.operations import OPERATIONS, Operation, ReadFile
from kernelexec.servers.http.downloads import Download
from kernelexec.servers.http.native.keys import Calls
from kernelexec.servers.http.native.replies import SESSION, Create, Key, Segment, reply
from kernelexec.servers.http.native.sessions import Sessions
from kernelexec.servers.http.service import Service

_BYTES: dict[str, Any] = {"content": {protocol.BINARY: {"schema": {"type": "string", "format": "binary"}}}}


def add_routes(app: FastAPI, service: Service, sessions: Sessions, calls: Calls) -> None:
    """Adds a route for each operation."""

    async def read_file(request: Request, session: Segment, path: str, create: Create = False) -> Response:
        # It is sent in pieces, so that the server never holds a whole file.
        return Download(
            service, await sessions.find(request.state.scope, protocol.from_segment(session), create=create), path
        )

    for kind in OPERATIONS.values():
        endpoint = read_file if kind is ReadFile else _endpoint(kind, service, sessions, calls)
        app.add_api_route(SESSION + kind.route.path, endpoint, methods=[kind.route.verb], **_documentation(kind))


def _endpoint(kind: type[Operation[Any]], service: Service, sessions: Sessions, calls: Calls) -> Any:
    async def endpoint(request: Request, session: str, create: bool, key: str | None = None, **given: Any) -> Response:
        arguments = dict(given.pop("body", {})) | given
        arguments |= {name: protocol.from_segment(arguments[name]) for name in kind.route.path_fields}

        async def work() -> bytes:
            async with sessions.using(request, session, create, needs_kernel=kind.needs_kernel) as handle:
                encoded = rpc.EncodedOperation(
                    kind.method, arguments, await request.body() if kind.binary_field else None
                )
                result: Any = await rpc.dispatch(encoded, lambda operation: wait(handle.perform(operation)))
            if kind.result_type is None or kind.has_binary_result:
                return result or b""
            document = {kind.route.result_key: result} if kind.route.result_key else result
            return (await asyncio.to_thread(json.dumps, document, separators=(",", ":"))).encode()

        if kind.is_idempotent:
            with service.admit():
                body = await work()
        else:
            body = await calls.once(request, key, work)
        if kind.result_type is None:
            return Response(status_code=204)
        return Response(body, media_type=protocol.BINARY) if kind.has_binary_result else reply(body)

    endpoint.__signature__ = inspect.Signature(list(_parameters(kind)))  # type: ignore[attr-defined]
    return endpoint


def _parameters(kind: type[Operation[Any]]) -> Iterator[inspect.Parameter]:
    """Yields the parameters from which FastAPI parses and documents a request."""

    def parameter(name: str, annotation: object, default: object = inspect.Parameter.empty) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)

    yield from (parameter("request", Request), parameter("session", Segment), parameter("create", Create, False))
    if not kind.is_idempotent:
        yield parameter("key", Key, None)
    if protocol.has_json_body(kind):
        is_required = any(field.is_required() for field in kind.model_fields.values())
        fields: dict[str, Any] = {name: (field.annotation, field) for name, field in kind.model_fields.items()}
        body = create_model(f"{kind.__name__}Request", __base__=protocol.RequestBody, **fields)
        yield parameter("body", body) if is_required else parameter("body", body, body())
        return
    for name, field in kind.model_fields.items():
        if name in kind.route.path_fields:
            yield parameter(name, Segment)
        elif name != kind.binary_field:
            yield parameter(name, field.annotation, inspect.Parameter.empty if field.is_required() else field.default)


def _documentation(kind: type[Operation[Any]]) -> dict[str, Any]:
    details: dict[str, Any] = {"name": kind.route.name or kind.method, "description": kind.__doc__}
    if kind.binary_field:
        details["openapi_extra"] = {"requestBody": _BYTES}
    if kind.result_type is None:
        details["status_code"] = 204
    elif kind.has_binary_result:
        details |= {"response_class": Response, "responses": {200: _BYTES}}
    elif key := kind.route.result_key:
        fields: dict[str, Any] = {key: (kind.result_type, ...)}
        details["response_model"] = create_model(f"{kind.__name__}Reply", **fields)
    return details
