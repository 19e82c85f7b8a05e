"""What the protocols share: the executor, the tokens, and the room for work."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from kernelexec import background
from kernelexec.api.base import ManagedExecutor
from kernelexec.api.handles import SessionHandle
from kernelexec.api.jobs import AsyncJob
from kernelexec.api.sessions import AsyncSession
from kernelexec.api.waiting import AsyncCaller
from kernelexec.backends.base import PoolBackend
from kernelexec.backends.targets import OwnOptions, Target
from kernelexec.background import wait
from kernelexec.errors import KernelExecError
from kernelexec.operations import Operation
from kernelexec.options import resolve_memory
from kernelexec.platforms import Mount
from kernelexec.servers.capacity import Capacity
from kernelexec.servers.http.allowance import Allowance
from kernelexec.servers.http.leases import Lease, Leases
from kernelexec.servers.http.monitoring import Metrics
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.roster import Roster
from kernelexec.servers.tokens import Tokens, scoped_session_id
from kernelexec.session.pool import Pool

MAX_WAIT_SECONDS = 5
"""This is enough for a burst of short cells, and is over before a stream's first keep-alive would commit it to a
200.
"""
_EXPIRY_CHECK_SECONDS = 1
_DRAIN_CHECK_SECONDS = 0.05
_INTERRUPT_SECONDS = 10

logger = logging.getLogger("kernelexec")


@dataclass(frozen=True)
class Settings:
    """What clients are told of the executor. None is no limit, or one that the executor does not state."""

    timeout: float | None = None
    max_output: int | None = None
    max_memory: float | None = None
    max_sessions: int | None = None
    idle_timeout: float | None = None
    ttl: float | None = None
    undo_depth: int | None = None
    network: bool | list[str] = True
    durable: bool = False
    shared_workspace: bool = False

    @classmethod
    def of(cls, pool: PoolBackend) -> Self:
        options = dict(pool.options)
        known = {field.name: options[field.name] for field in fields(cls) if field.name in options}
        if known.get("max_memory") == "auto":  # Each node has its own.
            known["max_memory"] = None
        known["durable"] = options.get("state_dir") is not None
        known["shared_workspace"] = options.get("working_directory") is not None
        if isinstance(pool, Pool):
            known["undo_depth"] = pool.factory.undo_depth
        else:
            known["max_sessions"] = None  # It bounds one machine, and the executor may have many.
        return cls(**known)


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


class Service:
    def __init__(
        self,
        executor: ManagedExecutor,
        tokens: Tokens,
        state_folder: Path | None,
        capacity: Capacity,
        shares: Mapping[str, Mount] | None = None,
    ) -> None:
        self.executor = executor
        self.pool = executor.manager._handle
        self.settings = Settings.of(self.pool.pool)
        self.state_folder = state_folder
        self.metrics = Metrics()
        self.pool.pool.auditor.listeners.append(self.metrics.count)
        max_memory = resolve_memory(dict(self.pool.pool.options).get("max_memory"))
        self.allowance = Allowance(capacity, max_memory, self.settings.network, shares or {})
        if isinstance(self.pool.pool, Pool):
            self.pool.pool.factory.vet_options = self.allowance.narrow_saved_options
        elif state_folder:  # Ray's nodes open the sessions.
            self.allowance.narrow_saved_sessions(state_folder, tokens.scopes)
        self.tokens = tokens
        self.capacity = capacity
        self.leases = Leases(state_folder, capacity.max_sessions_per_token)
        self.roster = Roster(self.pool, capacity.max_sessions_per_token)
        self.occupancy = Occupancy(self.settings.max_sessions)
        self.sweeps: list[Callable[[], None]] = []
        """A protocol adds what it does by the clock. Each is called whenever expired leases are looked for."""
        self.calls = 0
        self.is_stopping = False

    def scope_of(self, token: str | None) -> str:
        scope = self.tokens.scope_of(token) if token else None
        if scope is None:
            raise Refusal(401, "The token is missing, or is not one that this server accepts.")
        return scope

    def handle(
        self, scope: str, session_id: str, directory: Path | None = None, options: OwnOptions | None = None
    ) -> SessionHandle:
        return SessionHandle(self.pool, Target(scoped_session_id(scope, session_id), directory, options=options))

    def session(self, scope: str, session_id: str) -> AsyncSession:
        return AsyncSession(self.handle(scope, session_id))

    async def perform(self, session: SessionHandle, operation: Operation[Any]) -> Any:
        """Carries out a client's operation, if the operator allows it."""
        return await wait(session.perform(self.allowance.check(operation)))

    def count_job(self, session: SessionHandle, job_id: str) -> None:
        """Counts a job that was admitted as a call until it ends, so that limits and a shutdown take it in."""

        async def follow() -> None:
            try:
                async with self.occupancy.occupy(session.session_id):
                    await AsyncJob(AsyncCaller(session), job_id).wait()
            except (KernelExecError, Refusal):  # Whoever waits for the job is told.
                pass
            finally:
                self.calls -= 1

        self.calls += 1
        background.start(follow())

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Goes around work on a session. For a streamed response, enter it before the response begins."""
        if self.is_stopping:
            raise Refusal(503, "The server is shutting down.", reason="stopping")
        if self.calls >= self.capacity.max_calls:
            raise Refusal(429, f"The server is busy with {self.calls} calls, which is its limit.")
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1

    @contextlib.asynccontextmanager
    async def kernel_of(self, lease: Lease, session_id: str) -> AsyncIterator[AsyncSession]:
        """Goes around admitted work that needs the kernel of one of a lease's sessions."""
        async with self.occupancy.occupy(scoped_session_id(lease.scope, session_id)):
            # It may have ended during the wait, and a call would bring the session back with no lease to end it.
            if lease.has_expired or session_id not in (lease.id, *lease.extra_sessions):
                raise Refusal(404, "The sandbox or its context was not found. It has just ended.")
            yield self.session(lease.scope, session_id)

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
            busy = [self.executor.async_session(session_id) for session_id in self.occupancy.sessions]
            await asyncio.gather(*(session.interrupt() for session in busy), return_exceptions=True)
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)

    async def end(self, *leases: Lease) -> None:
        """Deletes leases and their sessions. What fails here is tried again, as for any lease that has expired."""
        for lease in leases:
            self.leases.expire(lease)  # No further call may reach a session that is being deleted.
        for lease in leases:
            for session_id in reversed(lease.session_ids):  # The others work in the folder of the first.
                await wait(self.pool.delete(session_id))
            self.leases.remove(lease)

    async def end_expired_leases(self) -> None:
        """Runs for as long as the server does."""
        while True:
            for sweep in self.sweeps:
                sweep()
            for lease in self.leases.expired():
                try:
                    await self.end(lease)
                except KernelExecError as error:
                    logger.warning("An expired sandbox could not be deleted: %s", type(error).__name__)
            await asyncio.sleep(_EXPIRY_CHECK_SECONDS)
