"""The API that creates, finds, pauses, forks and kills sandboxes."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from kernelexec.operations.state import Configure
from kernelexec.servers.http.e2b import access, sandboxes, snapshots
from kernelexec.servers.http.leases import MAX_LEASE_SECONDS, Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

DEFAULT_TIMEOUT = 300
MAX_FORKS = 100
_ALL_TRAFFIC = "0.0.0.0/0"

_TEMPLATES = ("code-interpreter-v1", "base")
_ENVD_VERSION = "0.6.4"  # The SDK decides by this which calls and settings it may use.

Seconds = Annotated[int, Field(ge=0, lt=2**63)]


class _Partial(BaseModel):
    """Settings of which only some are served."""

    model_config = ConfigDict(extra="allow")

    def refuse_the_rest(self) -> None:
        if unserved := [name for name, value in (self.model_extra or {}).items() if value]:
            raise Refusal(400, f"kernelexec does not serve these settings of a sandbox: {', '.join(unserved)[:300]}")


class _Timed(_Partial):
    timeout: Seconds = DEFAULT_TIMEOUT


class _Network(_Partial):
    is_public: bool | None = Field(None, alias="allowPublicTraffic")
    allowed: list[str] = Field(default_factory=list, alias="allowOut")
    denied: list[str] = Field(default_factory=list, alias="denyOut")


class _PauseRequest(_Partial):
    memory: bool = True


class _Resume(_Timed, _PauseRequest):
    pass


class _ForkRequest(_Timed):
    count: int = Field(1, gt=0, le=MAX_FORKS)


class _SandboxRequest(_Timed):
    template: str = Field(_TEMPLATES[0], alias="templateID")
    metadata: dict[str, str] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict, alias="envVars")
    allow_internet_access: bool | None = None
    network: _Network | None = None


class _Timeout(BaseModel):
    timeout: Seconds


class _SandboxQuery(BaseModel):
    metadata: str = ""
    state: str = "running,paused"
    template: str | None = None
    started_after: AwareDatetime | None = Field(None, alias="startedAfter")
    order: Literal["asc", "desc"] = "desc"
    limit: int = Field(sandboxes.MAX_PAGE_SIZE, gt=0)
    last_seen: float | None = Field(None, alias="nextToken")

    def select(self, leases: list[Lease]) -> list[Lease]:
        # The SDK quotes each name and value before it encodes them as a query.
        metadata = {unquote(name): unquote(value) for name, value in parse_qsl(self.metadata, keep_blank_values=True)}
        direction = 1 if self.order == "asc" else -1
        selected = (
            each
            for each in leases
            if _state(each) in self.state.split(",")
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
        request: Request, wanted: _SandboxRequest, idempotency_key: Annotated[str | None, Header()] = None
    ) -> dict[str, Any]:
        wanted.refuse_the_rest()
        Configure.check(options={"env": wanted.env})
        for earlier in service.leases.of(request.state.scope, access.KIND) if idempotency_key else ():
            if earlier.details["idempotency_key"] == idempotency_key:
                return _connection(service, request, earlier)
        details = wanted.model_dump(include={"template", "metadata", "env"}) | {"network": _network(service, wanted)}
        sandbox = sandboxes.new_lease(request, details | {"idempotency_key": idempotency_key}, wanted.timeout)
        if wanted.template not in _TEMPLATES:
            await _start_from_snapshot(service, sandbox, wanted)
        with service.admit():
            try:
                service.leases.save(sandbox)
                await sandboxes.configure(service, sandbox, sandbox.id)
            except BaseException:
                await service.end(sandbox)
                raise
        return _connection(service, request, sandbox)

    @router.post("/sandboxes/{sandbox_id}/connect")
    @router.post("/v2/sandboxes/{sandbox_id}/connect")
    async def connect(request: Request, sandbox_id: str, wanted: _Resume) -> dict[str, Any]:
        _check_pause(wanted)
        sandbox = access.owned(service, request, sandbox_id)
        before = 0 if sandbox.details.pop("paused", False) else sandbox.expires or 0
        sandbox.expire_in(wanted.timeout)
        sandbox.expires = max(before, sandbox.expires or 0)  # Connecting never shortens its life.
        service.leases.save(sandbox)
        return _connection(service, request, sandbox)

    @router.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
    async def set_timeout(request: Request, sandbox_id: str, wanted: _Timeout) -> None:
        sandbox = sandboxes.running(service, request, sandbox_id)
        sandbox.expire_in(wanted.timeout)
        service.leases.save(sandbox)

    @router.post("/sandboxes/{sandbox_id}/pause", status_code=204)
    async def pause(request: Request, sandbox_id: str, wanted: _PauseRequest | None = None) -> None:
        _check_pause(wanted or _PauseRequest())
        sandbox = sandboxes.running(service, request, sandbox_id)
        if not service.settings.durable:
            raise Refusal(400, "kernelexec does not serve pause unless it is started with --state-dir.")
        with service.admit():
            for session_id in (*sandbox.extra_sessions, sandbox.id):
                await service.session(sandbox.scope, session_id).hibernate()
        sandboxes.running(service, request, sandbox_id).details["paused"] = True
        sandbox.expire_in(MAX_LEASE_SECONDS)
        service.leases.save(sandbox)

    @router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
    async def fork(request: Request, sandbox_id: str, wanted: _ForkRequest) -> list[dict[str, Any]]:
        wanted.refuse_the_rest()
        parent = sandboxes.running(service, request, sandbox_id)
        details = parent.details | {"idempotency_key": None}
        forks = [sandboxes.new_lease(request, details, wanted.timeout) for _ in range(wanted.count)]
        await sandboxes.fork(service, parent, forks, wanted.timeout)
        return [{"sandbox": _connection(service, request, each)} for each in forks]

    @router.delete("/sandboxes/{sandbox_id}", status_code=204)
    async def kill(request: Request, sandbox_id: str) -> None:
        await service.end(access.owned(service, request, sandbox_id))

    @router.get("/sandboxes/{sandbox_id}")
    async def get_info(request: Request, sandbox_id: str) -> dict[str, Any]:
        return _describe(service, access.owned(service, request, sandbox_id))

    @router.get("/v2/sandboxes")
    async def list_all(
        request: Request, response: Response, listing: Annotated[_SandboxQuery, Query()]
    ) -> list[dict[str, Any]]:
        remaining = listing.select(service.leases.of(request.state.scope, access.KIND))
        return [_describe(service, sandbox) for sandbox in sandboxes.first_page(remaining, listing.limit, response)]

    return router


async def _start_from_snapshot(service: Service, sandbox: Lease, wanted: _SandboxRequest) -> None:
    snapshot = snapshots.find(service, sandbox.scope, wanted.template)
    if snapshot is None:
        advice = "Leave the template out, to use the server's packages."
        raise Refusal(
            400, f"There is no snapshot {wanted.template[:200]}, and kernelexec has no custom templates. {advice}"
        )
    sandbox.details["env"] = snapshot.details["env"] | wanted.env
    if sandbox.details["network"] is None and snapshot.details["network"] is not None:
        sandbox.details["network"] = service.settings.network  # Or the fork would keep the snapshot's own.
    await sandboxes.fork(service, snapshot, [sandbox], wanted.timeout)
    # A branch has a running kernel, which takes other options only when it wakes.
    if any(sandbox.details[name] != snapshot.details[name] for name in ("env", "network")):
        await service.session(sandbox.scope, sandbox.id).hibernate()
    snapshot.expire_in(MAX_LEASE_SECONDS)
    service.leases.save(snapshot)


def _check_pause(wanted: _PauseRequest) -> None:
    wanted.refuse_the_rest()
    if not wanted.memory:
        raise Refusal(400, "kernelexec does not serve a pause without memory. Restart the code context instead.")


def _network(service: Service, wanted: _SandboxRequest) -> bool | list[str] | None:
    """Returns the sandbox's own `network`, or None for the server's. It can only narrow what the server allows."""
    network = wanted.network or _Network.model_validate({})
    network.refuse_the_rest()
    if network.is_public:
        raise Refusal(400, "kernelexec does not serve public traffic: nothing outside can connect to a sandbox.")
    if set(network.denied) - {_ALL_TRAFFIC}:
        raise Refusal(400, f"deny_out can only be all traffic, {_ALL_TRAFFIC}. List the exceptions in allow_out.")
    if wanted.allow_internet_access and not service.settings.network:
        raise Refusal(400, "allow_internet_access cannot differ from the server's setting: the network is off.")
    own = _ALL_TRAFFIC in network.allowed or network.allowed or False
    service.allowance.check(Configure.check(options={"network": own}))
    is_narrowed = network.denied or wanted.allow_internet_access is False
    return own if is_narrowed else None


def _state(sandbox: Lease) -> str:
    return "paused" if access.is_paused(sandbox) else "running"


def _connection(service: Service, request: Request, sandbox: Lease) -> dict[str, Any]:
    tokens = access.issue_tokens(request, sandbox.id)
    sandbox.memory.update(tokens)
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
        "state": _state(sandbox),
        "metadata": sandbox.details["metadata"],
        "startedAt": datetime.fromtimestamp(sandbox.created, UTC).isoformat(),
        "endAt": datetime.fromtimestamp(sandbox.expires or 0, UTC).isoformat(),
        "cpuCount": 0,
        "memoryMB": int(service.settings.max_memory or 0),
        "diskSizeMB": 0,
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }
