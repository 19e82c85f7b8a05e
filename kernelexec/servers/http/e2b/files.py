"""Reading and writing a sandbox's files."""

import asyncio
import posixpath
import zlib
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import UploadFile

from kernelexec.operations.files import AddFileAttributes
from kernelexec.servers.http.connections import MAX_BODY_BYTES
from kernelexec.servers.http.downloads import Download
from kernelexec.servers.http.e2b import access
from kernelexec.servers.http.e2b.directories import ATTRIBUTE_PREFIX
from kernelexec.servers.http.e2b.paths import in_code, in_session
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.workspace import names

_METADATA = "x-metadata-"
_GZIP = 16 + zlib.MAX_WBITS


def make_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/files")

    @router.get("")
    async def read(request: Request, path: str) -> Response:
        sandbox = access.addressed(service, request)
        return Download(service, service.handle(sandbox.scope, sandbox.id), in_session(path))

    @router.post("")
    async def write(request: Request, path: str | None = None) -> list[dict[str, Any]]:
        metadata = {
            name.removeprefix(_METADATA): value for name, value in request.headers.items() if name.startswith(_METADATA)
        }
        attributes = {ATTRIBUTE_PREFIX + name: value for name, value in metadata.items()}
        with service.admit():
            uploads = await _uploads(request, _file_path(path) if path else None)
            for target, content in uploads:
                service.allowance.check_size(target, len(content))
                sandbox = access.addressed(service, request)
                await service.session(sandbox.scope, sandbox.id).write_file(target, content)
                if attributes:
                    adding = AddFileAttributes.check(path=target, attributes=attributes)
                    await service.perform(service.handle(sandbox.scope, sandbox.id), adding)
        paths = [await in_code(service, target) for target, _ in uploads]
        given = {"metadata": metadata} if metadata else {}  # Older clients fail on a key that they do not know.
        return [{"name": posixpath.basename(each), "type": "file", "path": each, **given} for each in paths]

    return router


def _file_path(path: str) -> str:
    inside = in_session(path)
    relative = "/".join(names.split(inside, names.ANY_ROOT))
    return f"/{relative}" if inside.startswith("/") else relative


async def _uploads(request: Request, path: str | None) -> list[tuple[str, bytes]]:
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with request.form() as form:
            parts = [part for part in form.getlist("file") if isinstance(part, UploadFile)]
            if not parts or (path and len(parts) > 1):
                raise Refusal(400, "The form needs a part named 'file' for each file, and just one if there is a path.")
            return [(path or _file_path(part.filename or ""), await part.read()) for part in parts]
    if path is None:
        raise Refusal(400, "An upload that is not a form needs a path.")
    body = await request.body()
    is_compressed = request.headers.get("content-encoding", "").lower() == "gzip"
    return [(path, await asyncio.to_thread(_decompress, body) if is_compressed else body)]


def _decompress(body: bytes) -> bytes:
    inflater = zlib.decompressobj(_GZIP)
    try:
        content = inflater.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error:
        content = b""
    if len(content) > MAX_BODY_BYTES:
        raise Refusal(413, f"Unpacked, the file is larger than the limit of {MAX_BODY_BYTES >> 20} MB.")
    if not inflater.eof or inflater.unused_data:
        raise Refusal(400, "The body is not one whole gzip stream.")
    return content
