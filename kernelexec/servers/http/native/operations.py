"""The routes that follow from the table in `kernelexec/operations`."""

import asyncio
import contextlib
import functools
import inspect
import json
from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import create_model

from kernelexec.api.handles import SessionHandle
from kernelexec.backends import transfers
from kernelexec.models.jobs import JobUpdate
from kernelexec.operations import OPERATIONS, Operation
from kernelexec.operations.files import ReadFile, WriteFile, check_path
from kernelexec.operations.jobs import Submit
from kernelexec.operations.sessions import Fork, OfferSeeds
from kernelexec.remote.http import protocol
from kernelexec.remote.messages import EncodedOperation
from kernelexec.servers.http.downloads import Download
from kernelexec.servers.http.native.keys import Calls
from kernelexec.servers.http.native.replies import SESSION, Create, Key, Segment, reply
from kernelexec.servers.http.native.sessions import Sessions
from kernelexec.servers.http.service import Service

_BYTES: dict[str, Any] = {"content": {protocol.BINARY: {"schema": {"type": "string", "format": "binary"}}}}


def add_routes(app: FastAPI, service: Service, sessions: Sessions, calls: Calls) -> None:
    """Adds a route for each operation."""

    # A file is sent and taken in parts, so that the server never holds a whole one.
    async def read_file(
        request: Request, session: Segment, path: str, create: Create = False, max_bytes: int | None = None
    ) -> Response:
        handle = await sessions.find(request, session, create)
        return Download(service, handle, path, max_bytes)

    async def write_file(request: Request, session: Segment, path: str, create: Create = False) -> None:
        declared = request.headers.get("content-length", "")
        size = int(declared) if declared.isdecimal() else None
        service.allowance.check_size(check_path(path), size or 0)
        with service.admit():
            handle = await sessions.find(request, session, create)
            await transfers.upload(functools.partial(service.perform, handle), path, request.stream(), size)

    special: dict[object, Any] = {ReadFile: read_file, WriteFile: write_file}
    for kind in OPERATIONS.values():
        if kind in (Fork, OfferSeeds):  # Their routes turn a client's ids and values into ours.
            continue
        endpoint = special.get(kind) or _endpoint(kind, service, sessions, calls)
        app.add_api_route(SESSION + kind.route.path, endpoint, methods=[kind.route.verb], **_documentation(kind))


async def _perform(service: Service, handle: SessionHandle, session_id: str, operation: Operation[Any]) -> Any:
    result = await service.perform(handle, operation)
    if isinstance(operation, Submit):
        service.count_job(handle, result.id)
    elif isinstance(result, JobUpdate) and result.result:  # The client does not know of its token's scope.
        return result.model_copy(update={"result": result.result.model_copy(update={"session_id": session_id})})
    return result


def _endpoint(kind: type[Operation[Any]], service: Service, sessions: Sessions, calls: Calls) -> Any:
    async def endpoint(request: Request, session: str, create: bool, key: str | None = None, **given: Any) -> Response:
        arguments = dict(given.pop("body", {})) | given
        arguments |= {name: protocol.from_segment(arguments[name]) for name in kind.route.path_fields}

        async def work() -> bytes:
            async with sessions.using(request, session, create, needs_kernel=kind.needs_kernel) as handle:
                encoded = EncodedOperation(kind.method, arguments, await request.body() if kind.binary_field else None)
                result: Any = await encoded.dispatch(
                    functools.partial(_perform, service, handle, protocol.from_segment(session))
                )
            if kind.has_empty_reply or kind.has_binary_result:
                return b"" if kind.has_empty_reply else bytes(result)
            document = {kind.route.result_key: result} if kind.route.result_key else result
            return (await asyncio.to_thread(json.dumps, document, separators=(",", ":"))).encode()

        if kind.is_idempotent:
            # A full or stopping server still lets clients follow, answer and stop what is running.
            with contextlib.nullcontext() if kind.access == "at_once" else service.admit():
                body = await work()
        else:
            body = await calls.once(request, key, work)
        if kind.has_empty_reply:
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
    if kind.has_empty_reply:
        details["status_code"] = 204
    elif kind.has_binary_result:
        details |= {"response_class": Response, "responses": {200: _BYTES}}
    elif key := kind.route.result_key:
        fields: dict[str, Any] = {key: (kind.result_type, ...)}
        details["response_model"] = create_model(f"{kind.__name__}Reply", **fields)
    return details
