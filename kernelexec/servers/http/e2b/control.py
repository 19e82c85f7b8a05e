"""The API that creates, finds, pauses, forks and kills sandboxes."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from kernelexec.errors import StateError
from kernelexec.operations.state import Configure
from kernelexec.servers.http.e2b import access, clients, lifecycle, sandboxes, snapshots
from kernelexec.servers.http.leases import MAX_LEASE_SECONDS, Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

MAX_FORKS = 100
_ALL_TRAFFIC = "0.0.0.0/0"

_TEMPLATES = (clients.INTERPRETER_TEMPLATE, "base")
_ENVD_VERSION = "0.6.4"  # The SDK decides by this which calls and settings it may use.

Seconds = Annotated[int, Field(ge=0, lt=2**63)]


class _Partial(BaseModel):
    """Settings of which only some are served."""

    model_config = ConfigDict(extra="allow")

    def refuse_the_rest(self) -> None:
        if unserved := [name for name, value in (self.model_extra or {}).items() if value]:
            raise Refusal(400, f"kernelexec does not serve these settings of a sandbox: {', '.join(unserved)[:300]}")


class _Timed(_Partial):
    timeout: Seconds = lifecycle.DEFAULT_TIMEOUT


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


class _AutoResume(_Partial):
    enabled: bool


class _SandboxRequest(_Timed):
    template: str = Field(_TEMPLATES[0], alias="templateID")
    metadata: dict[str, str] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict, alias="envVars")
    allow_internet_access: bool | None = None
    network: _Network | None = None
    secure: bool = True
    pauses: bool = Field(False, alias="autoPause")
    keeps_memory: bool = Field(True, alias="autoPauseMemory")
    resumes: _AutoResume = Field(_AutoResume(enabled=False), alias="autoResume")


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
        clients.refuse_if_code_would_stray(request, wanted.template)
        if not wanted.secure:
            raise Refusal(400, "kernelexec does not serve secure=False: every call to a sandbox needs its token.")
        Configure.check(options={"env": wanted.env})
        for earlier in service.leases.of(request.state.scope, access.KIND) if idempotency_key else ():
            if earlier.details["idempotency_key"] == idempotency_key:
                return _connection(service, request, earlier)
        details = wanted.model_dump(include={"template", "metadata", "env"})
        details |= {"network": _network(service, request, wanted), "auto_pause": _auto_pause(wanted)}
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
        wanted.refuse_the_rest()
        if not wanted.memory:
            raise Refusal(400, "kernelexec does not serve a reboot on resuming. Restart the code context instead.")
        sandbox = access.owned(service, request, sandbox_id)
        lifecycle.resume(service, sandbox, wanted.timeout)
        return _connection(service, request, sandbox)

    @router.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
    async def set_timeout(request: Request, sandbox_id: str, wanted: _Timeout) -> None:
        sandbox = sandboxes.running(service, request, sandbox_id)
        lifecycle.set_timeout(sandbox, wanted.timeout)
        service.leases.save(sandbox)

    @router.post("/sandboxes/{sandbox_id}/pause", status_code=204)
    async def pause(request: Request, sandbox_id: str, wanted: _PauseRequest | None = None) -> None:
        wanted = wanted or _PauseRequest()
        wanted.refuse_the_rest()
        sandbox = sandboxes.running(service, request, sandbox_id)
        try:
            await lifecycle.pause(service, sandbox, keep_memory=wanted.memory)
        except StateError as error:  # Not its usual 409, which the SDK takes for a sandbox that is paused already.
            raise Refusal(500, Refusal.of(error, sandbox.scope).message) from None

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


def _auto_pause(wanted: _SandboxRequest) -> dict[str, Any] | None:
    wanted.resumes.refuse_the_rest()
    if wanted.resumes.enabled and not (wanted.pauses and wanted.keeps_memory):
        raise Refusal(400, "auto_resume needs a sandbox that pauses at its timeout, and keeps its memory.")
    if not wanted.pauses:
        return None
    resumes_for = max(wanted.timeout, lifecycle.DEFAULT_TIMEOUT) if wanted.resumes.enabled else None
    return lifecycle.AutoPause(keeps_memory=wanted.keeps_memory, resumes_for=resumes_for).model_dump()


def _network(service: Service, request: Request, wanted: _SandboxRequest) -> bool | list[str] | None:
    """Returns the sandbox's own `network`, or None for the server's. It can only narrow what the server allows."""
    network = wanted.network or _Network.model_validate({})
    network.refuse_the_rest()
    if network.is_public:
        raise Refusal(400, "kernelexec does not serve public traffic: nothing outside can connect to a sandbox.")
    if set(network.denied) - {_ALL_TRAFFIC}:
        raise Refusal(400, f"deny_out can only be all traffic, {_ALL_TRAFFIC}. List the exceptions in allow_out.")
    # Clients of the first API send True when their caller has said nothing. There it means the server's setting.
    if wanted.allow_internet_access and not service.settings.network and request.scope["path"] != "/sandboxes":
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
    auto_pause, network = lifecycle.auto_pause_of(sandbox), sandbox.details.get("network")
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.details["template"],
        "clientID": "kernelexec",
        "domain": clients.DOMAIN,
        "envdVersion": _ENVD_VERSION,
        "state": _state(sandbox),
        "metadata": sandbox.details["metadata"],
        "startedAt": datetime.fromtimestamp(sandbox.created, UTC).isoformat(),
        "endAt": datetime.fromtimestamp(lifecycle.end_of(sandbox), UTC).isoformat(),
        "lifecycle": {
            "onTimeout": "pause" if auto_pause else "kill",
            "autoResume": bool(auto_pause and auto_pause.resumes_for),
        },
        "allowInternetAccess": bool(service.settings.network if network is None else network),
        "cpuCount": 0,
        "memoryMB": int(service.settings.max_memory or 0),
        "diskSizeMB": 0,
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }
