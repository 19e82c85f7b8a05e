"""The REST methods. A resource's name is its path."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from kernelexec.servers.http.connections import while_connected
from kernelexec.servers.http.leases import Lease
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.servers.http.vertex import execution, resources
from kernelexec.servers.http.vertex.messages import EngineDeletion, ExecuteCodeRequest, NewEngine, NewSandbox
from kernelexec.servers.http.vertex.resources import ENGINE, SANDBOX, Resource

PREFIX = "/v1beta1"

_ENGINES = "/projects/{project}/locations/{location}/reasoningEngines"
_ENGINE = _ENGINES + "/{engine}"
_SANDBOXES = _ENGINE + "/sandboxEnvironments"
_SANDBOX = _SANDBOXES + "/{sandbox}"

PageSize = Annotated[int, Query(alias="pageSize", ge=0)]
PageToken = Annotated[str, Query(alias="pageToken")]
Filter = Annotated[str, Query(alias="filter")]


def make_router(service: Service) -> APIRouter:
    router = APIRouter(prefix=PREFIX)

    def find(request: Request, kind: str) -> Lease:
        return resources.find(service.leases, kind, request.state.scope, _name(request, kind))

    def sandboxes_of(engine: Lease) -> list[Lease]:
        return resources.members(service.leases, SANDBOX, engine.scope, f"{engine.details['name']}/sandboxEnvironments")

    @router.post(_ENGINES)
    async def create_engine(request: Request) -> Resource:
        wanted = await NewEngine.read(request)
        if wanted.spec:
            raise Refusal(400, "An engine here only holds sandboxes. Create it without an agent or a spec.")
        fields = wanted.model_dump(by_alias=True, exclude_none=True)
        engine = resources.new_lease(ENGINE, request.state.scope, _collection(request), fields)
        service.leases.save(engine)
        return resources.creation(engine)

    @router.get(_ENGINES)
    async def list_engines(request: Request, size: PageSize = 0, token: PageToken = "", only: Filter = "") -> Resource:
        engines = resources.members(service.leases, ENGINE, request.state.scope, _collection(request))
        return resources.page("reasoningEngines", engines, size, token, only)

    @router.delete(_ENGINE)
    async def delete_engine(request: Request, force: bool = False) -> Resource:
        force |= (await EngineDeletion.read(request)).force
        engine = find(request, ENGINE)
        if (sandboxes := sandboxes_of(engine)) and not force:
            raise Refusal(400, "The engine still has sandboxes. Delete them first, or delete it with force.")
        await service.end(*sandboxes, engine)
        return resources.deletion(engine.details["name"])

    @router.post(_SANDBOXES)
    async def create_sandbox(request: Request) -> Resource:
        wanted = await NewSandbox.read(request)
        engine = find(request, ENGINE)
        service.pool.languages.get(wanted.language)
        fields = wanted.model_dump(by_alias=True, exclude_none=True, exclude={"ttl", "expire_time"})
        sandbox = resources.new_lease(SANDBOX, engine.scope, _collection(request), fields)
        sandbox.details["language"] = wanted.language
        sandbox.expire_in(lifetime := wanted.lifetime())
        if not wanted.expire_time:
            sandbox.details["ttl"] = lifetime
        service.leases.save(sandbox)
        return resources.creation(sandbox)

    @router.get(_SANDBOXES)
    async def list_sandboxes(
        request: Request, size: PageSize = 0, token: PageToken = "", only: Filter = ""
    ) -> Resource:
        return resources.page("sandboxEnvironments", sandboxes_of(find(request, ENGINE)), size, token, only)

    @router.delete(_SANDBOX)
    async def delete_sandbox(request: Request) -> Resource:
        sandbox = find(request, SANDBOX)
        await service.end(sandbox)
        return resources.deletion(sandbox.details["name"])

    @router.get(_ENGINE)
    @router.get(_SANDBOX)
    async def get(request: Request) -> Resource:
        return resources.describe(find(request, _kind(request)))

    @router.get(_ENGINE + "/operations/{operation}")
    @router.get(_SANDBOX + "/operations/{operation}")
    async def get_operation(request: Request, operation: str) -> Resource:
        if operation == resources.CREATION:
            return resources.creation(find(request, _kind(request)))
        if operation == resources.DELETION:
            try:
                find(request, _kind(request))
            except Refusal:
                return resources.deletion(_name(request, _kind(request)))
        raise Refusal(404, "The operation was not found.")

    @router.post(_SANDBOX + ":execute")
    @router.post(_SANDBOX + "/:execute")
    async def execute(request: Request) -> Response:
        sandbox = find(request, SANDBOX)
        with service.admit():
            if ttl := sandbox.details.get("ttl"):
                sandbox.expire_in(ttl)
                service.leases.save(sandbox)
            inputs = execution.Inputs.of((await ExecuteCodeRequest.read(request)).inputs)
            async with service.kernel_of(sandbox, sandbox.id) as session:
                work = execution.execute(session, inputs, sandbox.details["language"], service.capacity.max_timeout)
                return JSONResponse({"outputs": await while_connected(request, work)})

    @router.api_route("/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    async def refuse(request: Request, rest: str) -> None:
        served = "creates, gets, lists and deletes engines and sandboxes, and executes code"
        raise Refusal(404, f"kernelexec does not serve {request.method} {rest[:300]}. It {served}.")

    return router


def _kind(request: Request) -> str:
    return SANDBOX if "sandbox" in request.path_params else ENGINE


def _name(request: Request, kind: str) -> str:
    return (_SANDBOX if kind == SANDBOX else _ENGINE).format_map(request.path_params).removeprefix("/")


def _collection(request: Request) -> str:
    return str(request.scope["path"]).removeprefix(f"{PREFIX}/")
