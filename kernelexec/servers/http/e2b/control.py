"""The API that creates, finds and kills sandboxes."""

import secrets
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from kernelexec.servers.http.e2b import access
from kernelexec.servers.http.leases import Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

DEFAULT_TIMEOUT = 300
MAX_PAGE_SIZE = 100

_TEMPLATES = ("code-interpreter-v1", "base")
_ENVD_VERSION = "0.5.7"  # The SDK decides by this which kinds of upload it may use.

Seconds = Annotated[int, Field(ge=0, lt=2**63)]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="allow")

    timeout: Seconds = DEFAULT_TIMEOUT

    def refuse_the_rest(self) -> None:
        if unserved := [name for name, value in (self.model_extra or {}).items() if value]:
            raise Refusal(400, f"kernelexec does not serve these settings of a sandbox: {', '.join(unserved)[:300]}")


class _NewSandbox(_Settings):
    template: str = Field(_TEMPLATES[0], alias="templateID")
    metadata: dict[str, str] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict, alias="envVars")
    allow_internet_access: bool | None = None


class _Timeout(BaseModel):
    timeout: Seconds


class _Listing(BaseModel):
    metadata: str = ""
    state: str = "running"
    template: str | None = None
    started_after: AwareDatetime | None = Field(None, alias="startedAfter")
    order: Literal["asc", "desc"] = "desc"
    limit: int = Field(MAX_PAGE_SIZE, gt=0)
    last_seen: float | None = Field(None, alias="nextToken")

    def select(self, sandboxes: list[Lease]) -> list[Lease]:
        # The SDK quotes each name and value before it encodes them as a query.
        metadata = {unquote(name): unquote(value) for name, value in parse_qsl(self.metadata, keep_blank_values=True)}
        direction = 1 if self.order == "asc" else -1
        selected = (
            each
            for each in sandboxes
            if "running" in self.state.split(",")
            and metadata.items() <= each.details["metadata"].items()
            and self.template in (None, each.details["template"])
            and (self.started_after is None or each.created >= self.started_after.timestamp())
            and (self.last_seen is None or direction * each.created > direction * self.last_seen)
        )
        return sorted(selected, key=lambda each: direction * each.created)


def make_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/sandboxes", status_code=201)
    @router.post("/v2/sandboxes", status_code=201)
    async def create(
        request: Request, wanted: _NewSandbox, idempotency_key: Annotated[str | None, Header()] = None
    ) -> dict[str, Any]:
        _check(service, wanted)
        for earlier in service.leases.of(request.state.scope, access.KIND) if idempotency_key else ():
            if earlier.details["idempotency_key"] == idempotency_key:
                return _connection(service, request, earlier)
        sandbox = Lease(kind=access.KIND, id=secrets.token_hex(10), scope=request.state.scope)
        sandbox.details = wanted.model_dump(include={"template", "metadata", "env"}) | {
            "digests": {name: access.digest(token) for name, token in access.issue_tokens(request, sandbox.id).items()},
            "contexts": {},
            "idempotency_key": idempotency_key,
        }
        sandbox.expire_in(wanted.timeout)
        service.leases.save(sandbox)
        return _connection(service, request, sandbox)

    @router.post("/sandboxes/{sandbox_id}/connect")
    @router.post("/v2/sandboxes/{sandbox_id}/connect")
    async def connect(request: Request, sandbox_id: str, wanted: _Settings) -> dict[str, Any]:
        wanted.refuse_the_rest()
        sandbox = access.owned(service, request, sandbox_id)
        before = sandbox.expires or 0
        sandbox.expire_in(wanted.timeout)
        sandbox.expires = max(before, sandbox.expires or 0)  # Connecting never shortens its life.
        service.leases.save(sandbox)
        return _connection(service, request, sandbox)

    @router.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
    async def set_timeout(request: Request, sandbox_id: str, wanted: _Timeout) -> None:
        sandbox = access.owned(service, request, sandbox_id)
        sandbox.expire_in(wanted.timeout)
        service.leases.save(sandbox)

    @router.delete("/sandboxes/{sandbox_id}", status_code=204)
    async def kill(request: Request, sandbox_id: str) -> None:
        await service.end(access.owned(service, request, sandbox_id))

    @router.get("/sandboxes/{sandbox_id}")
    async def get_info(request: Request, sandbox_id: str) -> dict[str, Any]:
        return _describe(service, access.owned(service, request, sandbox_id))

    @router.get("/v2/sandboxes")
    async def list_all(
        request: Request, response: Response, listing: Annotated[_Listing, Query()]
    ) -> list[dict[str, Any]]:
        remaining = listing.select(service.leases.of(request.state.scope, access.KIND))
        shown = remaining[: min(listing.limit, MAX_PAGE_SIZE)]
        if len(remaining) > len(shown):
            response.headers["X-Next-Token"] = repr(shown[-1].created)
        return [_describe(service, sandbox) for sandbox in shown]

    return router


def _check(service: Service, wanted: _NewSandbox) -> None:
    wanted.refuse_the_rest()
    if wanted.template not in _TEMPLATES:
        raise Refusal(400, "kernelexec has no custom templates. Leave the template out, to use the server's packages.")
    if wanted.allow_internet_access not in (None, bool(service.settings.network)):
        state = "on" if service.settings.network else "off"
        raise Refusal(400, f"allow_internet_access cannot differ from the server's setting: the network is {state}.")
    service.pool.cell("", "python", env=wanted.env)  # Variables that would fail every cell fail now.


def _connection(service: Service, request: Request, sandbox: Lease) -> dict[str, Any]:
    tokens = access.issue_tokens(request, sandbox.id)
    return _describe(service, sandbox) | {
        "envdAccessToken": tokens[access.ACCESS_TOKEN],
        "trafficAccessToken": tokens[access.TRAFFIC_TOKEN],
    }


def _describe(service: Service, sandbox: Lease) -> dict[str, Any]:
    """Describes a sandbox. The SDK needs a number for each resource, which is 0 where none is set aside."""
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.details["template"],
        "clientID": "kernelexec",
        "envdVersion": _ENVD_VERSION,
        "state": "running",
        "metadata": sandbox.details["metadata"],
        "startedAt": datetime.fromtimestamp(sandbox.created, UTC).isoformat(),
        "endAt": datetime.fromtimestamp(sandbox.expires or 0, UTC).isoformat(),
        "cpuCount": 0,
        "memoryMB": int(service.settings.max_memory or 0),
        "diskSizeMB": 0,
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }
