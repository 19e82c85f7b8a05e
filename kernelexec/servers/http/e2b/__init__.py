"""E2B's code interpreter, as its Python SDK speaks to it.

E2B has an API that manages sandboxes, and a server in each. Here both are on one port.
"""

import contextlib
import re
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from kernelexec.errors import KernelExecError
from kernelexec.servers.http.e2b import (
    access,
    commands,
    contexts,
    control,
    directories,
    execution,
    files,
    lifecycle,
    metrics,
    snapshots,
)
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.servers.http.views import View

_API_PATH = re.compile(r"/(v\d+/)?(sandboxes|templates|snapshots|volumes|secrets)(/|$)")


def make_view(service: Service) -> View:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for module in (control, snapshots, metrics, execution, contexts, files, directories, commands):
        app.include_router(module.make_router(service))
    app.add_api_route("/health", _health)
    app.add_api_route("/{path:path}", _refuse, methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    app.add_middleware(_CountingCalls, service)
    service.sweeps.append(partial(lifecycle.pause_timed_out, service))

    def authenticate(request: Request) -> str:
        if _is_for_api(request):
            return service.scope_of(request.headers.get(access.API_KEY))
        sandbox = access.admit(service, request)
        try:
            lifecycle.resume_for_call(service, sandbox)
        except KernelExecError as error:
            raise Refusal.of(error, sandbox.scope) from None
        return access.addressed(service, request).scope

    return View(
        name="e2b",
        app=app,
        claims=lambda request: _is_for_api(request) or access.is_for_sandbox(request),
        authenticate=authenticate,
        render=lambda refusal: {"code": refusal.status, "message": refusal.message},
    )


class _CountingCalls:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._leases = service.leases

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sandbox = self._leases.get(access.KIND, scope["state"].get("sandbox_id", ""))
        with lifecycle.in_use(sandbox) if sandbox else contextlib.nullcontext():
            await self._app(scope, receive, send)


def _is_for_api(request: Request) -> bool:
    return _API_PATH.match(request.scope["path"]) is not None


async def _health() -> Response:
    return Response(status_code=204)


async def _refuse(request: Request, path: str) -> Response:
    # Not 404, which the SDK would report as a missing sandbox or file.
    raise Refusal(400, f"kernelexec does not serve this call of E2B's: {request.method} /{path[:300]}")
