"""What the protocols share: the executor, the tokens, and the room for work."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeVar

from fastapi import Request

from kernelexec.background import wait
from kernelexec.errors import KernelExecError
from kernelexec.executors.managed import ManagedExecutor
from kernelexec.servers.capacity import Capacity
from kernelexec.servers.http.leases import Lease, Leases
from kernelexec.servers.http.monitoring import Metrics
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.tokens import Tokens, scoped_session_id
from kernelexec.sessions import AsyncSession

T = TypeVar("T")

_EXPIRY_CHECK_SECONDS = 1
_DRAIN_CHECK_SECONDS = 0.05
_INTERRUPT_SECONDS = 10

logger = logging.getLogger("kernelexec")


class Service:
    def __init__(self, executor: ManagedExecutor, tokens: Tokens, state_dir: Path | None, capacity: Capacity) -> None:
        self.executor = executor
        self.pool = executor.manager._handle
        self.metrics = Metrics()
        self.tokens = tokens
        self.capacity = capacity
        self.leases = Leases(state_dir, capacity.max_sessions_per_token)
        self.calls = 0
        self.is_stopping = False

    def scope_of(self, token: str | None) -> str:
        scope = self.tokens.scope_of(token) if token else None
        if scope is None:
            raise Refusal(401, "The token is missing, or is not one that this server accepts.")
        return scope

    def session(self, scope: str, session_id: str) -> AsyncSession:
        return self.executor.async_session(scoped_session_id(scope, session_id))

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Goes around work on a session. For a streamed response, enter it before the response begins."""
        if self.is_stopping:
            raise Refusal(503, "The server is shutting down.")
        if self.calls >= self.capacity.max_calls:
            raise Refusal(429, f"The server is busy with {self.calls} calls, which is its limit.")
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1

    async def drain(self, hurry: Callable[[], bool]) -> None:
        """Refuses new work, lets running cells finish within the grace, and interrupts the rest."""
        self.is_stopping = True
        logger.info("Stopping, with %d calls in progress", self.calls)
        deadline = time.monotonic() + self.capacity.grace
        while self.calls and time.monotonic() < deadline and not hurry():
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)
        deadline = time.monotonic() + _INTERRUPT_SECONDS
        # Again and again, since a cell that was waiting starts when the one before it ends.
        while self.calls and time.monotonic() < deadline:
            for info in await wait(self.pool.sessions()):
                if info.status == "busy":
                    await self.executor.async_session(info.session_id).interrupt()
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)

    async def end(self, lease: Lease) -> None:
        """Deletes a lease and its sessions."""
        for session_id in lease.session_ids:
            await wait(self.pool.delete(session_id))
        self.leases.remove(lease)

    async def end_expired_leases(self) -> None:
        """Runs for as long as the server does."""
        while True:
            for lease in self.leases.expired():
                try:
                    await self.end(lease)
                except KernelExecError as error:
                    logger.warning("An expired sandbox could not be deleted: %s", type(error).__name__)
            await asyncio.sleep(_EXPIRY_CHECK_SECONDS)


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
