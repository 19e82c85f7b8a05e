"""A server's replies to the remote client: only `ProtocolError`, whatever the cuts, and results that can be shown."""

import asyncio
import json
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import httpx

from fuzz import chunking, mutation, samples
from fuzz.targets import Target
from kernelexec.models import ExecutionResult, FileInfo, ResultEvent, VariableInfo
from kernelexec.remote.http import protocol, replies
from kernelexec_kernel.wire import ProtocolError

_DOCUMENT: Any = protocol.ErrorReply | protocol.SessionList | dict[str, list[FileInfo] | list[VariableInfo]]
_loop = asyncio.new_event_loop()


def check(data: bytes) -> bool:
    events = _read_both_ways(_events, protocol.NDJSON, data) or []
    for result in (event.result for event in events if isinstance(event, ResultEvent)):
        assert all(posixpath.normpath(posixpath.join("/w", file.path)).startswith("/w/") for file in result.files)
        json.dumps([result.to_dict(), result.to_anthropic("call"), repr(result)], allow_nan=False)
    document = _read_both_ways(_document, "application/json", data)
    if document:
        json.loads(data.decode(errors="replace"), strict=False)
    return bool(events or document)


async def _document(response: httpx.Response) -> object:
    return await replies.document(_DOCUMENT, response)


async def _events(response: httpx.Response) -> list[protocol.StreamEvent]:
    return [event async for event in replies.events(response)]


def _read_both_ways(read: Callable[[httpx.Response], Awaitable[Any]], content_type: str, data: bytes) -> Any:
    def attempt(chunks: list[bytes]) -> Any:
        async def body() -> AsyncIterator[bytes]:
            for chunk in chunks:
                yield chunk

        try:
            return _loop.run_until_complete(read(httpx.Response(200, headers=headers, content=body())))
        except ProtocolError:
            return None

    headers = {"content-type": content_type}
    whole = attempt([data])
    assert whole == attempt(chunking.pieces(data))
    return whole


def seeds() -> list[bytes]:
    image = {"mime_type": "image/png", "data": samples.PNG, "width": 5, "height": 3, "chart": samples.CHART}
    file = {"path": "a/b.txt", "change": "created", "size": 1, "mime_type": "text/plain", "data": "YQ=="}
    display = {"data": {"text/plain": "1"}, "metadata": {}}
    contents = {"images": [image], "files": [file], "displays": [display], "variables": [samples.CHANGE]}
    results = [ExecutionResult.from_dict(each).to_dict() for each in (contents, {"error": samples.ERROR})]
    fault = {"kind": "OptionError", "message": "No.", "reason": "missing_seeds", "missing_seeds": ["a"]}
    session = {"session_id": "s", "status": "idle", "execution_count": 1, "last_used": "2025-01-01T00:00:00Z"}
    return [
        *(mutation.to_lines({"type": "started"}, {"type": "result", "result": result}) for result in results),
        mutation.to_lines({"type": "stdout", "text": "é"}, {"type": "display", "display": display}),
        mutation.to_lines({"type": "error", "error": fault}),
        mutation.to_lines({"sessions": [session], "variables": [samples.CHANGE]}),
    ]


TARGET = Target(check, seeds, mutation.json_lines)
