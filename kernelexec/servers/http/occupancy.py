"""Which sessions are using a kernel. The engine would let a call wait for one without end."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from kernelexec.servers.http.refusals import Refusal

MAX_WAIT_SECONDS = 5
"""Long enough for a burst of short cells, and over before a stream's first keep-alive would commit it to a 200."""


class Occupancy:
    def __init__(self, max_kernels: int | None) -> None:
        self._max_kernels = max_kernels
        self._calls: Counter[str] = Counter()
        self._vacancy = asyncio.Event()

    @property
    def sessions(self) -> list[str]:
        return list(self._calls)

    @contextlib.asynccontextmanager
    async def occupy(self, session_id: str) -> AsyncIterator[None]:
        """Calls to one session share its place."""
        if not self._has_room_for(session_id):
            await self._wait_for_room(session_id)
        self._calls[session_id] += 1
        try:
            yield
        finally:
            self._calls[session_id] -= 1
            if not self._calls[session_id]:
                del self._calls[session_id]
                self._vacancy.set()

    def _has_room_for(self, session_id: str) -> bool:
        return self._max_kernels is None or session_id in self._calls or len(self._calls) < self._max_kernels

    async def _wait_for_room(self, session_id: str) -> None:
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                while not self._has_room_for(session_id):
                    self._vacancy.clear()
                    await self._vacancy.wait()
        except TimeoutError:
            raise Refusal(429, f"All of the server's kernels are busy. Its limit is {self._max_kernels}.") from None
