"""All of a manager's sessions: whose turn it is, how many have a kernel, and when they are put away."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TypeVar

from kernelexec import background
from kernelexec.client.kernel import Kernel
from kernelexec.errors import ClosedError, KernelStartError
from kernelexec.launchers import Launcher
from kernelexec.launchers.scratch import Scratch, remove_abandoned
from kernelexec.launchers.site import Site
from kernelexec.launchers.spares import Spares
from kernelexec.models import SessionInfo
from kernelexec.options import Options
from kernelexec.packages.installer import Wheelhouse
from kernelexec.sessions.core import SessionCore
from kernelexec.sessions.files import SessionFiles, make_directory

T = TypeVar("T")

_REMEMBERED_EXPIRIES = 10_000


@dataclass(eq=False)
class _Entry:
    session: SessionCore
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    callers: int = 0
    last_used: float = field(default_factory=time.time)
    timer: asyncio.TimerHandle | None = None
    closed: bool = False


class Pool:
    """Lives on the engine's loop. Only its constructor and `is_closed` may be used from other threads."""

    def __init__(self, launcher: Launcher, options: Options) -> None:
        self.options = options
        self.is_closed = False
        self._scratch = Scratch()
        self.provisioner = launcher._provision(options, self._scratch)
        self.wheelhouse = Wheelhouse(self.provisioner.packages, self._scratch.new_folder)
        self._spares = Spares(self.provisioner, self._scratch, options.working_directory)
        self._entries: dict[str, _Entry] = {}
        self._with_kernel: set[SessionCore] = set()
        self._expired: dict[str, None] = {}
        self._room = asyncio.Event()
        self._pending: set[asyncio.Task[None]] = set()
        self._closing: asyncio.Task[None] | None = None
        self._swept = False
        if options.working_directory:
            make_directory(options.working_directory)

    async def use(self, session_id: str, operation: Callable[[SessionCore], Awaitable[T]]) -> T:
        """Runs `operation` when the session's earlier calls are done. The session is made on first use."""
        entry = self._entries.get(session_id) or self._add(session_id)
        try:
            return await self._in_turn(entry, operation)
        finally:
            entry.last_used = time.time()
            self._set_timer(entry)

    def find(self, session_id: str) -> SessionCore | None:
        entry = self._entries.get(session_id)
        return entry.session if entry else None

    def describe(self) -> list[SessionInfo]:
        return [
            SessionInfo(
                session_id=session_id,
                status="busy" if entry.callers else "idle" if entry.session.kernel else "stopped",
                execution_count=entry.session.execution_count,
                last_used=datetime.fromtimestamp(entry.last_used, UTC),
            )
            for session_id, entry in self._entries.items()
        ]

    async def warm_up(self) -> None:
        self._require_open()
        await self._track(self._spares.fill())

    async def delete(self, session_id: str) -> bool:
        entry = self._entries.pop(session_id, None)
        if entry:
            await self._track(self._end(entry))
        return entry is not None

    async def close(self) -> None:
        self.is_closed = True
        self._closing = self._closing or background.start(self._close())
        await self._closing

    async def acquire_kernel(self, session: SessionCore) -> Kernel:
        await self._make_room(session)
        self._with_kernel.add(session)
        try:
            if not self._swept:
                self._swept = True
                self._track(background.offload(remove_abandoned, self._scratch.parent))
            if session.files or session.directory != self.options.working_directory:
                site = session.workspace().site
                make_directory(site.workspace)  # A cell may have removed it.
                return await self.provisioner.start(site)
            spare = await self._spares.take()
        except BaseException as error:
            self.release_kernel(session)
            if isinstance(error, OSError):
                raise KernelStartError(f"The kernel could not be started: {error}") from error
            raise
        session.files = SessionFiles(spare.site)
        return spare.kernel

    def release_kernel(self, session: SessionCore) -> None:
        self._with_kernel.discard(session)
        self._room.set()

    def open_files(self, session: SessionCore) -> SessionFiles:
        if session.directory:
            make_directory(session.directory)
        return SessionFiles(Site.create(self._scratch.new_folder("session"), session.directory))

    def _add(self, session_id: str) -> _Entry:
        self._require_open()
        entry = self._entries[session_id] = _Entry(SessionCore(session_id, self))
        if session_id in self._expired:
            del self._expired[session_id]
            unused = f"{self.options.ttl:g} s"
            entry.session.report_loss(f"The session expired after {unused} without use, and has started afresh.")
        return entry

    async def _in_turn(self, entry: _Entry, operation: Callable[[SessionCore], Awaitable[T]]) -> T:
        entry.callers += 1
        try:
            async with entry.turn:
                self._require_open(entry)
                return await operation(entry.session)
        finally:
            entry.callers -= 1
            self._room.set()

    def _require_open(self, entry: _Entry | None = None) -> None:
        if self.is_closed:
            raise ClosedError("The executor or session manager is closed")
        if entry and entry.closed:
            raise ClosedError(f"Session {entry.session.session_id!r} was closed")

    async def _make_room(self, session: SessionCore) -> None:
        """Evicts the session that has been idle longest. If all are busy, waits for one to finish."""
        limit = self.options.max_sessions
        while len(self._with_kernel) >= limit:
            self._require_open()
            if self.find(session.session_id) is not session:
                raise ClosedError(f"Session {session.session_id!r} was closed")
            idle = [entry for entry in self._entries.values() if entry.session.kernel and not entry.callers]
            if idle:
                oldest = min(idle, key=lambda entry: entry.last_used)
                await self._put_away(oldest, f"to make room for others (max_sessions={limit})")
            else:
                self._room.clear()
                await self._room.wait()

    async def _put_away(self, entry: _Entry, reason: str) -> None:
        with contextlib.suppress(ClosedError):
            await self._in_turn(entry, lambda session: session.put_away(reason))

    def _set_timer(self, entry: _Entry) -> None:
        if entry.timer:
            entry.timer.cancel()
        if not entry.closed:
            idle_timeout = self.options.idle_timeout if entry.session.kernel else None
            due = entry.last_used + min(self.options.ttl, idle_timeout or self.options.ttl)
            entry.timer = background.get_loop().call_later(due - time.time(), lambda: self._track(self._age(entry)))

    async def _age(self, entry: _Entry) -> None:
        if entry.closed:
            return
        if entry.callers:
            # Not all callers count as use, and those that do not will not set the timer again.
            async with entry.turn:
                pass
        unused = time.time() - entry.last_used
        if not entry.callers and unused >= self.options.ttl:
            self._expired[entry.session.session_id] = None
            if len(self._expired) > _REMEMBERED_EXPIRIES:
                del self._expired[next(iter(self._expired))]
            await self.delete(entry.session.session_id)
        elif not entry.callers and self.options.idle_timeout and unused >= self.options.idle_timeout:
            await self._put_away(entry, f"after {self.options.idle_timeout:g} s without use")
        self._set_timer(entry)

    async def _end(self, entry: _Entry) -> None:
        entry.closed = True
        self._set_timer(entry)
        self._room.set()
        entry.session.interrupt()
        async with entry.turn:
            await entry.session.close()

    def _track(self, work: Awaitable[None]) -> asyncio.Task[None]:
        """Starts work that closing has to wait for."""

        async def run() -> None:
            await work

        task = background.start(run())
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)
        return task

    async def _close(self) -> None:
        while self._entries:
            self._track(self._end(self._entries.popitem()[1]))
        await asyncio.gather(*self._pending, return_exceptions=True)
        await self._spares.close()
        await self.provisioner.close()
        await background.offload(self._scratch.remove)
