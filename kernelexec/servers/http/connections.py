"""Guards against a client that sends too much, stalls or leaves."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable
from http import HTTPStatus
from typing import TypeVar

from fastapi import Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.listening import STALL_SECONDS

T = TypeVar("T")

MAX_BODY_BYTES = 150 * 2**20
"""This has room for 100 MB of files in base64."""
CHUNK_BYTES = 2**20
_UPLOAD = re.compile(r"/v1/sessions/[^/]+/files/content")
_LINGER_SECONDS = 1


class Stalled(OSError):
    """The client has stopped reading."""


def unless_stalled(send: Send) -> Send:
    async def send_piece(message: Message) -> None:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)
        except TimeoutError:
            raise Stalled from None

    async def send_in_pieces(message: Message) -> None:
        """Sends a large body in pieces. Uvicorn would copy it into its buffer whole, and wait only before the next."""
        body, start = message.get("body", b""), 0
        while len(body) - start > CHUNK_BYTES:
            await send_piece({**message, "body": body[start : start + CHUNK_BYTES], "more_body": True})
            start += CHUNK_BYTES
        await send_piece({**message, "body": body[start:]} if start else message)

    return send_in_pieces


class Exchange:
    """One request's `receive` and `send`, with its body bounded in time and, unless it is streamed, in size."""

    def __init__(self, request: Request, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = unless_stalled(send)
        self._received = 0
        self._is_streamed = is_streamed(request.scope)
        self._is_complete = False
        self._is_held_back = "expect" in request.headers  # Such a client sends no body until it is asked.

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout(None if self._is_complete else STALL_SECONDS):
                message = await self._next_piece()
        except TimeoutError:
            raise Refusal(408, f"Nothing of the body came for {STALL_SECONDS} seconds.") from None
        if self._received > MAX_BODY_BYTES and not self._is_streamed:
            raise too_large()
        return message

    async def send(self, message: Message) -> None:
        """Discards the rest of a body before refusing it, since some clients lose a reply that comes as they write."""
        if message.get("status", 0) >= HTTPStatus.BAD_REQUEST:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while not (self._is_complete or self._is_held_back):
                        await self._next_piece()
        await self._send(message)

    async def _next_piece(self) -> Message:
        message = await self._receive()
        self._received += len(message.get("body", b""))
        self._is_complete, self._is_held_back = not message.get("more_body"), False
        return message


class AppResponse(Response):
    """A response that an application sends, so that it can hold a place or a kernel until its last byte."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def is_streamed(scope: Scope) -> bool:
    """Tells whether a request is an upload that its route passes on in parts, under a limit of its own."""
    return bool(scope["method"] == "PUT" and _UPLOAD.fullmatch(scope["path"]))


def too_large() -> Refusal:
    return Refusal(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MB.", "LimitError")


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels `work`, which interrupts its cell, if the client leaves. The request's body must have been read."""

    async def departure() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(departure())
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise Refusal(499, "The client has gone.")
        return task.result()
    finally:
        task.cancel()
        watch.cancel()
