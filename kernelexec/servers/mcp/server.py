"""An executor's tools in the protocol's terms."""

import asyncio
import base64
import contextlib
import io
import itertools
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from typing import Any, TypeAlias

import PIL.Image
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.session import ServerSession

from kernelexec.adapters.tool import CodeTool, ToolReply
from kernelexec.api.base import BaseCodeExecutor
from kernelexec.errors import KernelExecError
from kernelexec.models import Image
from kernelexec.models.presenting.text import MAX_CHARS, cut
from kernelexec.servers.mcp.calls import CALLS
from kernelexec.servers.mcp.places import find_place, session_id_schema

_Context: TypeAlias = ServerRequestContext[Any, Any]
_INTERVAL_SECONDS = 1
_MAX_CHARS = 200
_ROOM = 900_000
"""Images may take this many characters of base64, which leaves enough for the longest text."""


def build_server(executor: BaseCodeExecutor, instructions: str = "", **options: Any) -> Server[Any]:
    """Returns an MCP server for an executor. `instructions` and `options` are those of its `CodeTool`."""
    # The SDK's high-level server derives schemas from signatures, and drops arguments that it does not know.
    tools = _McpTools(CodeTool(executor, instructions=instructions, **options))
    return Server("kernelexec", version=version("kernelexec"), on_list_tools=tools.list, on_call_tool=tools.call)


class _McpTools:
    def __init__(self, code: CodeTool) -> None:
        self._executor = code.executor
        self._code = code

    async def list(self, context: _Context, _page: object) -> types.ListToolsResult:
        tools = [
            types.Tool(name=self._code.name, description=self._code.description, input_schema=self._code.parameters)
        ]
        for name, call in CALLS.items():
            text = " ".join((call.__doc__ or "").split())
            hints = types.ToolAnnotations(read_only_hint=call.read_only, open_world_hint=False)
            tools.append(types.Tool(name=name, description=text, input_schema=call.parameters(), annotations=hints))
        for tool in tools:
            tool.input_schema["properties"]["session_id"] = session_id_schema(context.request)
        return types.ListToolsResult(tools=tools)

    async def call(self, context: _Context, request: types.CallToolRequestParams) -> types.CallToolResult:
        if request.name not in (names := [self._code.name, *CALLS]):
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {request.name!r:.200}. Use {', '.join(names)}")
        # Models send null for an argument that they mean to leave out.
        arguments = {name: value for name, value in (request.arguments or {}).items() if value is not None}
        note = ""
        try:
            place = find_place(context.request, arguments.pop("session_id", None))
            if request.name == self._code.name:
                async with _reporting_progress(context.session) as report:
                    reply = await self._code.arun(arguments, place.session_id, on_stdout=report, on_stderr=report)
                return await _to_result(context, reply._with_note(place.note), failed=reply.is_error)
            call = CALLS[request.name].read(arguments)
            note = place.note
            reply = await call.serve(self._executor.async_session(place.session_id))
            result = await _to_result(context, reply)
        except KernelExecError as error:
            result = await _to_result(context, ToolReply(cut(f"Error: {error}", MAX_CHARS)), failed=True)
        if note:  # In a block of its own, so that it is not taken for the end of a file.
            result.content.append(types.TextContent(text=f"Note: {note}"))
        return result


async def _to_result(context: _Context, reply: ToolReply, *, failed: bool = False) -> types.CallToolResult:
    shown = reply.images
    if shown and context.request is not None:
        shown = await asyncio.to_thread(_fit_one_event, shown)
    images = [types.ImageContent(data=image.data, mime_type=image.mime_type) for image in shown]
    # Clients pass the flag on, and Anthropic's API refuses an error that holds an image. The text tells of the failure.
    return types.CallToolResult(content=[types.TextContent(text=reply.text), *images], is_error=failed and not images)


@contextlib.asynccontextmanager
async def _reporting_progress(client: ServerSession) -> AsyncIterator[Callable[[str], None]]:
    """Reports the seconds gone by and the last line of output. Yields the function that takes the output."""
    tail = ""

    def note(text: str) -> None:
        nonlocal tail
        tail = (tail + text)[-_MAX_CHARS:]

    async def report() -> None:
        for seconds in itertools.count(_INTERVAL_SECONDS, _INTERVAL_SECONDS):
            await asyncio.sleep(_INTERVAL_SECONDS)
            lines = tail.strip().splitlines()
            await client.report_progress(seconds, message=lines[-1] if lines else "Running")

    reporter = asyncio.create_task(report())
    try:
        yield note
    finally:
        reporter.cancel()


def _fit_one_event(images: list[Image]) -> list[Image]:
    """Returns the images, with the largest made into smaller JPEGs if they do not all fit."""
    fitted, room = list(images), _ROOM
    for done, index in enumerate(sorted(range(len(images)), key=lambda index: len(images[index].data))):
        fitted[index] = _shrink(images[index], room // (len(images) - done))
        room -= len(fitted[index].data)
    return fitted


def _shrink(image: Image, room: int) -> Image:
    if len(image.data) <= room:
        return image
    with PIL.Image.open(io.BytesIO(image.to_bytes()), formats=("PNG", "JPEG")) as source:
        picture = source.convert("RGB")
    while True:
        content = io.BytesIO()
        picture.save(content, "JPEG", quality=85)
        data = base64.b64encode(content.getvalue()).decode()
        if len(data) <= room:
            return Image(mime_type="image/jpeg", data=data, width=picture.width, height=picture.height)
        picture.thumbnail((max(picture.size) * 3 // 4,) * 2)
