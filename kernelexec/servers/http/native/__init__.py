"""Our own API. `kernelexec.remote.http.protocol` lists its routes."""

from fastapi import FastAPI, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from kernelexec.remote.http import protocol
from kernelexec.servers.http.native import execution, operations, sessions, status, values
from kernelexec.servers.http.native.keys import Calls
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
    app.add_middleware(_assume_json)
    known, calls = Sessions(service), Calls(service)
    execution.add_routes(app, service, known, calls)
    sessions.add_routes(app, service, known, calls)
    operations.add_routes(app, service, known, calls)
    values.add_routes(app, service, known)
    status.add_routes(app, service)

    def authenticate(request: Request) -> str:
        return "" if request.scope["path"] == "/health" else service.scope_of(bearer_token(request))

    return View(
        "native", app, lambda request: True, authenticate, lambda refusal: {"error": fault_of(refusal).model_dump()}
    )


def _assume_json(app: ASGIApp) -> ASGIApp:
    """Treats every body as JSON, since `curl -d` calls its JSON a form. No route here goes by the type of its body."""

    async def relabel(scope: Scope, receive: Receive, send: Send) -> None:
        others = [header for header in scope["headers"] if header[0] != b"content-type"]
        scope["headers"] = [*others, (b"content-type", b"application/json")]
        await app(scope, receive, send)

    return relabel
