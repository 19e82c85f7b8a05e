"""What the server says of itself."""

import asyncio
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, get_args

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import TypeAdapter

from kernelexec.background import wait
from kernelexec.models import SessionInfo
from kernelexec.remote.http import protocol
from kernelexec.servers.http.connections import MAX_BODY_BYTES
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health", openapi_extra={"security": []})
    async def health() -> dict[str, str]:
        if service.is_stopping:
            raise Refusal(503, "The server is shutting down.")
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """Returns the server's metrics for Prometheus."""
        statuses = [info.status for info in await wait(service.pool.sessions())]
        for status in get_args(SessionInfo.model_fields["status"].annotation):
            service.metrics.sessions.labels(status).set(statuses.count(status))
        service.metrics.calls.set(service.calls)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/server")
    async def get_server() -> protocol.ServerInfo:
        return await asyncio.to_thread(_describe, service)

    @app.get("/v1/openapi.json", include_in_schema=False)
    async def openapi() -> dict[str, Any]:
        return _complete(app.openapi())


def _describe(service: Service) -> protocol.ServerInfo:
    limits = asdict(service.settings) | dict(service.capacity) | {"max_body_bytes": MAX_BODY_BYTES}
    limits["max_session_memory"] = service.allowance.max_memory
    network = service.settings.network
    return protocol.ServerInfo(
        version=version("kernelexec"),
        protocol=protocol.PROTOCOL,
        shares={name: share.writable for name, share in service.allowance.shares.items()},
        languages=service.executor.get_supported_languages(),
        limits=protocol.ServerLimits.model_validate(limits),
        network=bool(network),
        allowed_hosts=network if isinstance(network, list) else None,
        secrets={name: each.hosts for name, each in getattr(service.pool.pool.options, "secrets", {}).items()},
        durable=service.settings.durable,
        shared_workspace=service.settings.shared_workspace,
        environment=service.pool.pool.environment(),
    )


def _complete(document: dict[str, Any]) -> dict[str, Any]:
    """Adds what FastAPI cannot see in the routes: the token, and the lines of a stream."""
    events = TypeAdapter(protocol.StreamEvent).json_schema(
        ref_template="#/components/schemas/{model}", mode="serialization"
    )
    components = document["components"]
    components["schemas"] = events.pop("$defs") | components["schemas"] | {"StreamEvent": events}
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        if path.endswith("/execute"):
            content = operations["post"]["responses"]["200"]["content"]
            content[protocol.NDJSON] = {"schema": {"$ref": "#/components/schemas/StreamEvent"}}
    return document | {"security": [{"token": []}]}
