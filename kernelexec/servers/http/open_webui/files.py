"""The file pane, and a chat's uploads and downloads."""

import contextlib
import functools
import posixpath
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.datastructures import UploadFile

from kernelexec.backends import transfers
from kernelexec.errors import LimitError, WorkspaceFileNotFoundError
from kernelexec.models.files import DirectoryEntry
from kernelexec.operations import Operation
from kernelexec.operations.files import PART_BYTES, DeleteFile, ListDirectory, MakeDirectory, MoveFile
from kernelexec.remote.http.protocol import BINARY
from kernelexec.servers.http.downloads import Download
from kernelexec.servers.http.open_webui import pages
from kernelexec.servers.http.open_webui.chats import CHAT_HEADER, ROOT, Chat, in_pane, in_session
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.workspace import names

MAX_PREVIEW_BYTES = 10 * 2**20

_Field = Annotated[str, Body(embed=True)]


def make_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/files")

    async def perform(request: Request, operation: Operation[Any]) -> Any:
        chat = Chat.of(service, request)
        with service.admit():
            if operation.creates_session:
                await chat.reserve()
            return await service.perform(chat.handle, operation)

    async def read_for_preview(request: Request, path: str) -> bytes:
        size, parts = await transfers.download(functools.partial(perform, request), in_session(path))
        service.allowance.check_size(path, size)
        if size > MAX_PREVIEW_BYTES:
            raise LimitError(f"A preview can take {MAX_PREVIEW_BYTES >> 20} MB. Download {names.quote(path)} instead.")
        return b"".join([part async for part in parts])

    @router.get("/cwd")
    async def locate() -> dict[str, Any]:
        # With a `home`, Open WebUI would take an AGENTS.md there, which any cell can write, for the user's own words.
        return {"cwd": ROOT, "root": {"path": ROOT, "label": "Files"}}

    @router.get("/list")
    async def list_directory(request: Request, directory: str) -> dict[str, Any]:
        if not request.headers.get(CHAT_HEADER):  # The pane of a chat that has not begun.
            return {"entries": [], "writable": False}
        try:
            entries = await perform(request, ListDirectory.check(path=in_session(directory)))
        except WorkspaceFileNotFoundError:
            if in_pane(directory) != ROOT:
                raise
            entries = []  # The chat has no session yet.
        return {"entries": [_describe(entry) for entry in entries], "writable": True}

    @router.get("/view")
    async def download(request: Request, path: str) -> Response:
        """Gives bytes of no type, whatever the file's name, so that no browser runs them."""
        return Download(service, Chat.of(service, request).handle, in_session(path))

    @router.get("/read")
    async def read(request: Request, path: str) -> Response:
        content = await read_for_preview(request, path)
        with contextlib.suppress(UnicodeDecodeError):
            if b"\0" not in content:
                return JSONResponse({"path": in_pane(path), "content": content.decode()})
        return Response(content, media_type=BINARY)

    @router.get("/serve/{path:path}")
    async def preview_page(request: Request, path: str) -> Response:
        content = await read_for_preview(request, f"/{path}")
        return HTMLResponse(pages.around(content.decode("utf-8-sig", "replace")))

    @router.post("/upload")
    async def upload(request: Request, directory: str) -> dict[str, Any]:
        chat = Chat.of(service, request)
        with service.admit():
            async with request.form(max_files=1) as form:
                if not (isinstance(file := form.get("file"), UploadFile) and file.filename):
                    raise Refusal(400, "The form needs a file, with a name, in a part named 'file'.")
                path = posixpath.join(directory, file.filename)
                await chat.reserve()
                in_chat = functools.partial(service.perform, chat.handle)
                await transfers.upload(in_chat, in_session(path), _parts_of(file), file.size)
        return {"path": in_pane(path), "size": file.size}

    @router.post("/mkdir")
    async def make_directory(request: Request, path: _Field) -> dict[str, str]:
        await perform(request, MakeDirectory.check(path=in_session(path)))
        return {"path": in_pane(path)}

    @router.post("/move")
    async def move(request: Request, source: _Field, destination: _Field) -> dict[str, str]:
        await perform(request, MoveFile.check(path=in_session(source), new_path=in_session(destination)))
        return {"source": in_pane(source), "destination": in_pane(destination)}

    @router.delete("/delete")
    async def delete(request: Request, path: str) -> dict[str, str]:
        await perform(request, DeleteFile.check(path=in_session(path), recursive=True))
        return {"path": in_pane(path)}

    return router


def _describe(entry: DirectoryEntry) -> dict[str, Any]:
    kind = "directory" if entry.kind == "directory" else "file"
    return {"name": entry.path, "type": kind, "size": entry.size, "modified": entry.modified.timestamp()}


async def _parts_of(file: UploadFile) -> AsyncIterator[bytes]:
    while part := await file.read(PART_BYTES):
        yield part
