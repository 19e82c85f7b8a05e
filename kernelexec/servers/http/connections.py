"""Guards against a client that sends too much, stalls or leaves."""

import asyncio
import contextlib
from collections.abc import Awaitable
from http import HTTPStatus
from typing import TypeVar

from fastapi import Request
from starlette.types import Message, Receive, Scope, Send

from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.listening import STALL_SECONDS

T = TypeVar("T")

MAX_BODY_BYTES = 150 * 2**20
"""Room for 100 MB of files in base64."""
CHUNK_BYTES = 2**20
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
        """Uvicorn would copy a large body into its buffer whole, and wait only before the next."""
        body, start = message.get("body", b""), 0
        while len(body) - start > CHUNK_BYTES:
            await send_piece({**message, "body": body[start : start + CHUNK_BYTES], "more_body": True})
            start += CHUNK_BYTES
        await send_piece({**message, "body": body[start:]} if start else message)

    return send_in_pieces


def bounded(receive: Receive) -> Receive:
    received, complete = 0, False

    async def receive_piece() -> Message:
        nonlocal received, complete
        try:
            async with asyncio.timeout(None if complete else STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise Refusal(408, f"Nothing of the body came for {STALL_SECONDS} seconds.") from None
        received += len(message.get("body", b""))
        complete = not message.get("more_body")
        if received > MAX_BODY_BYTES:
            raise too_large()
        return message

    return receive_piece


def lingering(scope: Scope, receive: Receive, send: Send) -> tuple[Receive, Send]:
    """Discards the rest of a body before refusing it, since some clients lose a reply that comes as they write."""
    is_read = "expect" in Request(scope).headers  # Such a client has sent no body yet.

    async def receive_piece() -> Message:
        nonlocal is_read
        message = await receive()
        is_read = not message.get("more_body")
        return message

    async def send_piece(message: Message) -> None:
        if message.get("status", 0) >= HTTPStatus.BAD_REQUEST:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while not is_read:
                        await receive_piece()
        await send(message)

    return receive_piece, send_piece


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
