"""A workspace's file as a response, sent a piece at a time."""

import asyncio
import contextlib
from typing import BinaryIO

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from kernelexec.api.handles import SessionHandle
from kernelexec.backends.http.protocol import BINARY
from kernelexec.servers import local
from kernelexec.servers.http.connections import CHUNK_BYTES, while_connected
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.workspace.folder import MAX_FILE_BYTES


class Download(Response):
    """A response that streams a file. It counts as a call until it has been sent, which bounds the open files."""

    def __init__(self, service: Service, session: SessionHandle, path: str) -> None:
        super().__init__()
        self._service = service
        self._session = session
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self._service.admit():
            file, size = await while_connected(request, local.open_file(self._session, self._path, MAX_FILE_BYTES))
            with file, contextlib.suppress(Refusal):  # The client has gone.
                await while_connected(request, _send_file(file, size, send))


async def _send_file(file: BinaryIO, size: int, send: Send) -> None:
    """Sends a file. If a cell shortens it meanwhile, the response is left unfinished, so the client sees a failure."""
    headers = [(b"content-type", BINARY.encode()), (b"content-length", b"%d" % size)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    while size and (piece := await asyncio.to_thread(file.read, min(size, CHUNK_BYTES))):
        size -= len(piece)
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    if not size:
        await send({"type": "http.response.body"})
