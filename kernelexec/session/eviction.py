"""Decides which sessions give up their kernels, and hibernates them."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field

from kernelexec.backends.audit import Auditor
from kernelexec.backends.turns import Queue, Turn
from kernelexec.errors import ClosedError, KernelExecError, executor_is_closed
from kernelexec.session.factory import SessionFactory
from kernelexec.session.files import SessionFiles
from kernelexec.session.session import LocalSession
from kernelexec.state.bucket import TakenOverError
from kernelexec.system import machine

LOOK_SECONDS = 0.25
_RETRY_SECONDS = 60
# A session that was used more lately than this would most likely wake again at once.
_LEAST_IDLE_SECONDS = 2
_REMEMBERED_LOSSES = 10_000
_TAKEN_OVER = "Another host took the session over while this one was out of touch. It goes on from that host's state."

logger = logging.getLogger("kernelexec")


@dataclass(eq=False)
class PoolEntry(Queue):
    """A session's place in its pool."""

    session: LocalSession | None = None
    """This is None before the first call, and while the session is only in the `state_dir`."""
    options_turn: Turn = field(default_factory=Turn)
    """Options are taken as their requests arrive, so they keep their order even where they need no `turn`."""
    last_used: float = field(default_factory=time.time)
    failed_to_save_at: float = 0

    @property
    def has_kernel(self) -> bool:
        return self.session is not None and self.session.runtime.kernel is not None

    @property
    def is_idle(self) -> bool:
        return not (self.callers or (self.session and self.session.processes.is_awaited))

    def evictable_at(self, idle_seconds: float | None) -> float:
        """Returns when it will have been idle for so long, and is not waiting to try a failed save again."""
        return max(
            self.last_used + (math.inf if idle_seconds is None else idle_seconds),
            self.failed_to_save_at + _RETRY_SECONDS,
        )


class Evictor:
    """Evicts sessions from a pool's `entries`. `turn` waits for one's turn, and raises if it or the pool is closed."""

    def __init__(
        self,
        entries: Mapping[str, PoolEntry],
        factory: SessionFactory,
        auditor: Auditor,
        turn: Callable[[PoolEntry], contextlib.AbstractAsyncContextManager[None]],
    ) -> None:
        self.room = asyncio.Event()
        """Set this when a kernel has ended, or a session may have become idle."""
        self.losses: dict[str, str] = {}
        self._entries = entries
        self._factory = factory
        self._auditor = auditor
        self._turn = turn
        self._closed = asyncio.Event()

    async def make_room(self, files: SessionFiles) -> None:
        """Evicts the session that has been idle longest. If all are busy, waits for one to finish."""
        limit, unsaveable = self._factory.options.max_sessions, set[PoolEntry]()
        while self._factory.live_kernels >= limit:
            if self._closed.is_set():
                raise executor_is_closed()
            if not any(entry.session and entry.session.files is files for entry in self._entries.values()):
                raise ClosedError("The session was closed")
            # A session that cannot be saved goes only when no other can.
            if oldest := min(self._idle(), key=lambda entry: (entry in unsaveable, entry.last_used), default=None):
                await self.evict(oldest, f"to make room for others (max_sessions={limit})", force=oldest in unsaveable)
                unsaveable.add(oldest)
            else:
                self.room.clear()
                await _wait_briefly(self.room)  # The end of a wait for a command sets nothing.

    async def watch_memory(self) -> None:
        """Evicts idle sessions while the machine is short of memory. It runs for as long as any has a kernel."""
        while not await _wait_briefly(self._closed):
            if not (self._factory.live_kernels or any(entry.callers for entry in self._entries.values())):
                return
            while machine.is_short_of_memory() and not self._closed.is_set():
                due = [entry for entry in self._idle() if entry.evictable_at(_LEAST_IDLE_SECONDS) < time.time()]
                if not due:
                    break
                await self.evict(min(due, key=lambda entry: entry.last_used), "because the machine was short of memory")

    async def evict(self, entry: PoolEntry, reason: str, *, force: bool = False) -> None:
        """Hibernates a session unasked. One that cannot be saved stays live without `force`."""
        with contextlib.suppress(ClosedError):
            async with self._turn(entry):
                if not (session := entry.session):
                    return
                is_saved = await save_if_possible(session)
                if not (is_saved or force):
                    entry.failed_to_save_at = time.time()
                    return
                self._auditor.emit_change(entry.session_id, "evicted", reason)
                if not (is_saved or session.is_in_folder):  # That says so when it is opened.
                    session.report.add(*await session.runtime.finish())
                    await session.runtime.lose_kernel(f"The session was evicted {reason}, and could not be saved.")
                await self.put_away(entry)

    async def put_away(self, entry: PoolEntry) -> None:
        """Ends a session's kernel, with no wait for a bucket. One in a folder is closed, for any process to wake."""
        if entry.session:
            await (self.close_session(entry) if entry.session.is_in_folder else entry.session.put_away())

    async def hibernate(self, entry: PoolEntry) -> list[str]:
        """Saves a session in its turn, and leaves it to its `state_dir`. Returns notices of what was left out."""
        if not (session := entry.session):
            return []
        left_behind = await session.save()
        async with self.unless_taken_over(entry):
            if session.uploader:
                await session.uploader.upload()  # If the bucket fails, the session stays live.
            await self.put_away(entry)
            await self._release(entry)
        return left_behind

    async def give_up(self, entry: PoolEntry, reason: str) -> None:
        """Evicts a session, and leaves one that has a bucket to that. If it fails, this host keeps the session."""
        await self.evict(entry, reason)
        try:
            async with self._turn(entry), self.unless_taken_over(entry):
                if not entry.has_kernel:
                    await self._release(entry)
        except (ClosedError, TakenOverError):
            pass
        except KernelExecError as error:
            entry.failed_to_save_at = time.time()
            logger.warning("Session %r stays on this host. %s", entry.session_id, error)

    @contextlib.asynccontextmanager
    async def unless_taken_over(self, entry: PoolEntry) -> AsyncIterator[None]:
        """Goes around work in a session's turn. If another host turns out to have the session, this copy is closed."""
        try:
            yield
        except TakenOverError:
            if entry.session and not entry.session.has_cell:
                self.remember_loss(entry.session_id, _TAKEN_OVER)
                await self.close_session(entry)
            raise

    def remember_loss(self, session_id: str, text: str) -> None:
        """Keeps the news of a session that has left the pool, for the first result of the next with its id."""
        self.losses[session_id] = text
        if len(self.losses) > _REMEMBERED_LOSSES:
            del self.losses[next(iter(self.losses))]

    async def close_session(self, entry: PoolEntry, *, delete: bool = False) -> None:
        session, entry.session = entry.session, None
        if session:
            await self._factory.spares.cancel(session.files.layout)
            await session.close(delete=delete)

    def close(self) -> None:
        self._closed.set()

    async def _release(self, entry: PoolEntry) -> None:
        if entry.session and entry.session.uploader:
            await entry.session.uploader.release()
            await self.close_session(entry)

    def _idle(self) -> list[PoolEntry]:
        return [entry for entry in self._entries.values() if entry.has_kernel and entry.is_idle]


async def _wait_briefly(event: asyncio.Event) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), LOOK_SECONDS)
    return event.is_set()


async def save_if_possible(session: LocalSession) -> bool:
    try:
        await session.save()
    except KernelExecError as error:
        # Nobody is waiting to be told now. The session's next result says which cell it came back to.
        logger.warning("Only the last save of session %r is on disk. %s", session.session_id, error)
        return False
    return True
