"""Snapshots. Each is a hibernated fork of a sandbox, from which new sandboxes are forked in turn."""

import secrets
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from kernelexec.servers.http.e2b import sandboxes
from kernelexec.servers.http.leases import MAX_LEASE_SECONDS, Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

KIND = "e2b-snapshot"
_DEFAULT_TAG = ":default"


class _NewSnapshot(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str | None = Field(None, pattern=r"^[\w.-]{1,100}(:[\w.-]{1,100})?$")
    memory: bool = True


class _SnapshotQuery(BaseModel):
    sandbox_id: str | None = Field(None, alias="sandboxID")
    name: str | None = None
    limit: int = Field(sandboxes.MAX_PAGE_SIZE, gt=0)
    last_seen: float = Field(0, alias="nextToken")


def find(service: Service, scope: str, name: str) -> Lease | None:
    """Returns the newest snapshot with this id or name."""
    return next((each for each in reversed(service.leases.of(scope, KIND)) if _is_named(each, name)), None)


def make_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/sandboxes/{sandbox_id}/snapshots", status_code=201)
    async def create(request: Request, sandbox_id: str, wanted: _NewSnapshot) -> dict[str, Any]:
        sandbox = sandboxes.running(service, request, sandbox_id)
        details = {name: sandbox.details.get(name) for name in ("env", "network")} | {"source": sandbox.id}
        snapshot = Lease(kind=KIND, id=secrets.token_hex(10), scope=sandbox.scope, details=details)
        await sandboxes.fork(service, sandbox, [snapshot], MAX_LEASE_SECONDS)
        try:
            async with service.kernel_of(snapshot, snapshot.id) as session:
                if not wanted.memory:
                    await session.restart()
                await session.hibernate()
        except BaseException:
            await service.end(snapshot)
            raise
        # It takes its name only now that it is whole.
        replaced = find(service, snapshot.scope, wanted.name) if wanted.name else None
        snapshot.details["name"] = _tagged(wanted.name or snapshot.id)
        service.leases.save(snapshot)
        await service.end(*filter(None, [replaced]))
        return _describe(snapshot)

    @router.get("/snapshots")
    async def list_all(
        request: Request, response: Response, listing: Annotated[_SnapshotQuery, Query()]
    ) -> list[dict[str, Any]]:
        remaining = [
            each
            for each in service.leases.of(request.state.scope, KIND)
            if "name" in each.details
            and listing.sandbox_id in (None, each.details["source"])
            and listing.name in (None, each.details["name"], each.details["name"].partition(":")[0])
            and each.created > listing.last_seen
        ]
        return list(map(_describe, sandboxes.first_page(remaining, listing.limit, response)))

    @router.delete("/templates/{name:path}", status_code=204)
    async def delete(request: Request, name: str) -> None:
        if not (snapshot := find(service, request.state.scope, name)):
            raise Refusal(404, f"There is no snapshot {name[:200]}.")
        await service.end(snapshot)

    return router


def _tagged(name: str) -> str:
    return name if ":" in name else name + _DEFAULT_TAG


def _is_named(snapshot: Lease, name: str) -> bool:
    return bool(snapshot.details.get("name") == _tagged(name))


def _describe(snapshot: Lease) -> dict[str, Any]:
    name = snapshot.details["name"]
    return {"snapshotID": name, "names": [] if name == _tagged(snapshot.id) else [name]}
