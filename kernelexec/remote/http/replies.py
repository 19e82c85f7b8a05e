"""What a server sends, bounded and checked before anything else looks at it."""

import io
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TypeVar

import httpx

from kernelexec.kernel import messages
from kernelexec.kernel.messages import MessageDecoder
from kernelexec.remote.http import protocol
from kernelexec.remote.messages import Fault
from kernelexec.workspace.folder import MAX_FILE_BYTES
from kernelexec_kernel.wire import ProtocolError

T = TypeVar("T")

MAX_REPLY_BYTES = MAX_FILE_BYTES
MAX_JSON_BYTES = 256 * 2**20
MAX_FAULT_BYTES = 2**20


class _ReplyDecoder(MessageDecoder):
    def __init__(self, limit: int, *, scrub: bool) -> None:
        super().__init__()
        self._limit, self._scrub = limit, scrub


async def nothing(response: httpx.Response) -> None:
    """Reads a reply that says only that the work was done, or describes what the client has just had made."""
    if response.status_code == 201:
        await document(dict, response)
    elif response.status_code == 204:
        await response.aread()
    else:
        raise ProtocolError(f"the status is {response.status_code}, not 204")


async def binary(response: httpx.Response) -> bytes:
    content = io.BytesIO()
    async for chunk in _chunks(response, protocol.BINARY, MAX_REPLY_BYTES):
        content.write(chunk)
    return content.getvalue()


async def document(kind: type[T], response: httpx.Response, limit: int = MAX_JSON_BYTES) -> T:
    # The decoder reads a line with a type. It does not scrub here, since a session's id may hold a lone surrogate.
    decoder = _ReplyDecoder(limit, scrub=False)
    decoder.feed(b'{"type":"","body":')
    async for chunk in _chunks(response, "application/json", limit):
        decoder.feed(chunk.replace(b"\n", b" "))
    checked: T = messages.validate(kind, decoder.feed(b"}\n")[0]["body"])
    return checked


async def events(response: httpx.Response) -> AsyncGenerator[protocol.StreamEvent, None]:
    decoder = _ReplyDecoder(MAX_JSON_BYTES, scrub=True)
    async for chunk in _chunks(response, protocol.NDJSON, MAX_REPLY_BYTES):
        for message in decoder.feed(chunk):
            event = messages.validate(protocol.StreamEvent, message)
            messages.check_event(event)
            yield event


async def fault(response: httpx.Response) -> Fault | None:
    """Returns the error in a reply, or None if it is not in our shape and so comes from a proxy or another server."""
    try:
        return (await document(protocol.ErrorReply, response, MAX_FAULT_BYTES)).error
    except ProtocolError:
        return None


async def _chunks(response: httpx.Response, content_type: str, limit: int) -> AsyncIterator[bytes]:
    given = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    if given != content_type:
        raise ProtocolError(f"its type is {given!r:.100}, not {content_type}")
    if response.headers.get("content-encoding", "identity") != "identity":
        raise ProtocolError("it is compressed, which was not asked for")
    too_large = ProtocolError(f"it is larger than the limit of {limit >> 20:,} MB")
    if int(response.headers.get("content-length", 0)) > limit:
        raise too_large
    async for chunk in response.aiter_raw():
        if response.num_bytes_downloaded > limit:
            raise too_large
        yield chunk
