"""Open WebUI's terminal protocol, "Open Terminal": tools for its model, and the routes of its file pane.

Open WebUI passes on any request of any user, with the token, to any path below the URL that it was given. So that URL
has a prefix, below which there is nothing but the user's own chats. Its requests for any other path are refused.
"""

from typing import Any

from fastapi import APIRouter, FastAPI, Request

from kernelexec.servers.http.open_webui import files, tools
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.servers.http.views import View, bearer_token

PREFIX = "/open-webui"
TEXT_ONLY_PREFIX = f"{PREFIX}/text-only"
"""Open WebUI sends a tool's pictures to any model, even one that refuses them. Below this, only the user gets them."""


def make_view(service: Service) -> View:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for prefix in (PREFIX, TEXT_ONLY_PREFIX):
        app.include_router(tools.make_router(service, model_sees_images=prefix == PREFIX), prefix=prefix)
        app.include_router(files.make_router(service), prefix=prefix)
        app.include_router(_connection, prefix=prefix)

    def authenticate(request: Request) -> str:
        if not _is_below_prefix(request):
            raise Refusal(404, f"In Open WebUI, this server's URL has to end with {PREFIX}.")
        return service.scope_of(bearer_token(request))

    return View(
        name="open-webui",
        app=app,
        claims=lambda request: _is_below_prefix(request) or _is_from_open_webui(request),
        authenticate=authenticate,
        render=lambda refusal: {"detail": refusal.message},
    )


def _is_below_prefix(request: Request) -> bool:
    return bool(request.scope["path"].startswith(f"{PREFIX}/"))


def _is_from_open_webui(request: Request) -> bool:
    """Its users cannot change either header."""
    return "x-user-id" in request.headers and "aiohttp/" in request.headers.get("user-agent", "")


_connection = APIRouter()


@_connection.get("/api/config")
async def _features() -> dict[str, Any]:
    return {"features": {"terminal": False}}  # There is no shell for the user to type in.


@_connection.get("/api/v1/policies")
async def _list_policies() -> list[str]:
    """An answer makes us an "orchestrator", for which Open WebUI can hold back an upload until its chat has an id."""
    return []


@_connection.put("/api/v1/policies/{policy}")
async def _refuse_policy() -> None:
    raise Refusal(400, "kernelexec takes its limits from its own flags. Under Orchestrator, clear Policy ID.")
