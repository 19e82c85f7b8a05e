"""Vertex AI Agent Engine's code execution sandboxes, as Google's client speaks to them."""

from typing import Any

from fastapi import FastAPI

from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.servers.http.vertex.routes import PREFIX, make_router
from kernelexec.servers.http.views import View, bearer_token

_STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


def make_view(service: Service) -> View:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.include_router(make_router(service))
    return View(
        name="vertex",
        app=app,
        claims=lambda request: request.scope["path"].startswith(f"{PREFIX}/"),
        authenticate=lambda request: service.scope_of(bearer_token(request)),
        render=_render,
    )


def _render(refusal: Refusal) -> dict[str, Any]:
    status = _STATUS_NAMES.get(refusal.status, "INVALID_ARGUMENT")
    return {"error": {"code": refusal.status, "status": status, "message": refusal.message}}
