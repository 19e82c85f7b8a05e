"""The model's tools, which Open WebUI reads from an OpenAPI document."""

import asyncio
import functools
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request, Response
from fastapi.responses import JSONResponse

from kernelexec.adapters.tool import NEW_SESSION, CodeTool, ToolReply
from kernelexec.errors import WorkspaceError
from kernelexec.models import Image
from kernelexec.operations.files import GetFileInfo
from kernelexec.operations.sessions import Exists
from kernelexec.servers.http.connections import while_connected
from kernelexec.servers.http.open_webui import pages
from kernelexec.servers.http.open_webui.chats import ROOT, Chat, in_pane, in_session
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service

_RUN = "run_code"  # Open WebUI has an `execute_code` of its own.
_DISPLAY = "display_file"  # Open WebUI knows this name, and adds the arguments `inline` and `page`.
_INSTRUCTIONS = (
    f"An attached file {ROOT}/NAME is NAME in the working directory. The user sees each chart in the chat at once. "
    f"To hand over a file, save it and call {_DISPLAY} with inline=true. Links to files do not work."
)
_DISPLAY_DESCRIPTION = "Shows the user a file from the working directory, with a button to download it."
_DISPLAY_PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string", "description": "Relative to the working directory."}},
    "required": ["path"],
}
# Open WebUI takes a reply as a page for the user and a result for the model only if it can parse it as JSON, and its
# type also mentions HTML.
_PAGE_AND_RESULT = {"Content-Type": 'application/json; embed="text/html"', "Content-Disposition": "inline"}


def make_router(service: Service, *, model_sees_images: bool) -> APIRouter:
    router = APIRouter()

    @functools.cache
    def code_tool() -> CodeTool:
        """This blocks at first, while the executor finds out what is installed."""
        longest = service.capacity.max_timeout
        return CodeTool(service.executor, name=_RUN, instructions=_INSTRUCTIONS, max_timeout=longest)

    @router.get("/openapi.json")
    async def describe() -> dict[str, Any]:
        code = await asyncio.to_thread(code_tool)
        paths = _operation(_RUN, code.description, code.parameters)
        paths |= _operation(_DISPLAY, _DISPLAY_DESCRIPTION, _DISPLAY_PARAMETERS)
        return {"openapi": "3.1.0", "info": {"title": "kernelexec", "version": "1"}, "paths": paths}

    @router.post(f"/{_RUN}")
    async def run(request: Request, arguments: Annotated[dict[str, Any], Body()]) -> Response:
        chat = Chat.of(service, request)
        with service.admit():
            code = await asyncio.to_thread(code_tool)
            await chat.reserve()
            async with service.occupancy.occupy(chat.handle.session_id):
                # A chat outlives a session that expires, and a copy of a chat has none.
                note = "" if await service.perform(chat.handle, Exists()) else NEW_SESSION
                reply = await while_connected(request, code.arun(arguments, chat.handle.session_id))
        told = reply if model_sees_images else code._without_images(reply)
        return _respond(told._with_note(note), reply.images)

    @router.post(f"/{_DISPLAY}")
    async def display(request: Request, path: Annotated[str, Body(embed=True)]) -> dict[str, Any]:
        chat = Chat.of(service, request)
        # Open WebUI would show a refusal as a file. Only `exists` keeps it from that.
        try:
            with service.admit():
                status = await service.perform(chat.handle, GetFileInfo.check(path=in_session(path)))
        except WorkspaceError as error:
            return {"exists": False, "error": Refusal.of(error, chat.scope).message}
        if status.kind != "file":
            return {"exists": False, "error": "That is not a file. To hand over a folder, make a zip file of it."}
        return {"exists": True, "path": in_pane(path), "size": status.size}

    return router


def _operation(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    body = {"required": True, "content": {"application/json": {"schema": parameters}}}
    return {f"/{name}": {"post": {"operationId": name, "description": description, "requestBody": body}}}


def _respond(told: ToolReply, charts: list[Image]) -> Response:
    """Returns what the model is told, and the charts that the user is shown."""
    # Without the line break, Open WebUI would take output that is a data URL for a picture, and nobody has checked it.
    text = f"{told.text.rstrip()}\n"
    result: dict[str, Any] = {"error" if told.is_error else "output": text}
    if told.images:  # Open WebUI takes these out and attaches them, but for the model alone.
        result["images"] = [image.to_data_url() for image in told.images]
    if not charts:
        return JSONResponse(result)
    return JSONResponse([pages.of_charts(charts), result], headers=_PAGE_AND_RESULT)
