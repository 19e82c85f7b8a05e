"""Tells a client that its cell is still running, which also keeps many clients from timing out."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable

from mcp.server.session import ServerSession

_INTERVAL_SECONDS = 1
_MAX_CHARS = 200


@contextlib.asynccontextmanager
async def reporting(client: ServerSession) -> AsyncIterator[Callable[[str], None]]:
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
