"""Our own API. `kernelexec.protocol` lists its routes."""

from fastapi import FastAPI, Request

from kernelexec import protocol
from kernelexec.servers.http.native import contents, execution, lifecycle, status
from kernelexec.servers.http.native.calls import Calls
from kernelexec.servers.http.native.replies import fault_of
from kernelexec.servers.http.native.sessions import Sessions
from kernelexec.servers.http.service import Service
from kernelexec.servers.http.views import View, bearer_token


def make_view(service: Service) -> View:
    app = FastAPI(
        title="kernelexec",
        version="1",
        description="Stateful, sandboxed code execution.",
        openapi_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        responses={"default": {"model": protocol.ErrorReply, "description": "The request was refused."}},
    )
    sessions, calls = Sessions(service), Calls(service)
    execution.add_routes(app, service, sessions, calls)
    lifecycle.add_routes(app, sessions, calls)
    contents.add_routes(app, sessions)
    status.add_routes(app, service)

    def authenticate(request: Request) -> str:
        return "" if request.scope["path"] == "/health" else service.scope_of(bearer_token(request))

    return View(
        "native", app, lambda request: True, authenticate, lambda refusal: {"error": fault_of(refusal).model_dump()}
    )
