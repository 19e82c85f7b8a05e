"""A workspace's file as a response, sent a piece at a time."""

import contextlib
import functools
from collections.abc import AsyncIterator

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from kernelexec.api.handles import SessionHandle
from kernelexec.backends import transfers
from kernelexec.errors import KernelExecError, LimitError
from kernelexec.remote.http.protocol import BINARY
from kernelexec.servers.http.connections import while_connected
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.workspace import names


class Download(Response):
    """A response that streams a file. It counts as a call until it has been sent, which bounds the memory."""

    def __init__(self, service: Service, session: SessionHandle, path: str, max_bytes: int | None = None) -> None:
        super().__init__()
        self._service = service
        self._session = session
        self._path = path
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, perform = Request(scope, receive), functools.partial(self._service.perform, self._session)
        with self._service.admit():
            size, parts = await while_connected(request, transfers.download(perform, self._path))
            self._service.allowance.check_size(self._path, size)
            if self._max_bytes is not None and size > self._max_bytes:
                raise LimitError(
                    f"The file {names.quote(self._path)} has {size:,} bytes; the limit is {self._max_bytes:,}. "
                    "Get it as a stream."
                )
            # If the file changes meanwhile, the response is left unfinished, so that the client sees a failure.
            with contextlib.suppress(Refusal, KernelExecError):
                await while_connected(request, _send_file(parts, size, send))


async def _send_file(parts: AsyncIterator[bytes], size: int, send: Send) -> None:
    headers = [(b"content-type", BINARY.encode()), (b"content-length", b"%d" % size)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    async for part in parts:
        await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body"})
