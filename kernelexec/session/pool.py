"""All of a manager's sessions: whose turn it is, and when they expire."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import Any, TypeVar

from kernelexec import background
from kernelexec.backends.base import PoolBackend
from kernelexec.backends.cell import Cell
from kernelexec.backends.execution import Execution
from kernelexec.backends.report import Report
from kernelexec.backends.targets import RefusedOptionsError, Target
from kernelexec.errors import OptionError, SessionExistsError, StateError, executor_is_closed
from kernelexec.models import AuditEvent, ExecutionResult, SessionInfo, Verification
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.operations.base import Access, Operation
from kernelexec.options import Options
from kernelexec.platforms import Launcher
from kernelexec.platforms.sandbox_options import KeptOptions, SessionOptions
from kernelexec.session import checks, reruns
from kernelexec.session.cells import Ran
from kernelexec.session.eviction import LOOK_SECONDS, Evictor, PoolEntry, save_if_possible
from kernelexec.session.factory import SessionFactory
from kernelexec.session.forks import ForkSource, make_forks
from kernelexec.session.link import PoolLink
from kernelexec.session.session import LocalSession
from kernelexec.session.state_dirs import StateDir

T = TypeVar("T")

_SWEEP_SECONDS = 3600


class Pool(PoolBackend):
    """Sessions whose kernels this process starts."""

    options: Options

    def __init__(self, launcher: Launcher, options: Options) -> None:
        super().__init__(options.on_audit, options.secrets)
        self.options = options
        self.factory = SessionFactory(
            launcher,
            options,
            lambda files: self._evictor.make_room(files),
            lambda: self._evictor.room.set(),
            self._hand_over,
        )
        self.languages = self.factory.provisioner.languages
        self._entries: dict[str, PoolEntry] = {}
        self._evictor: Evictor = Evictor(self._entries, self.factory, self.auditor, self._turn)
        self._deletions: dict[str, asyncio.Task[bool]] = {}
        self._pending: set[asyncio.Task[Any]] = set()
        self._warming: list[asyncio.Task[None]] = []
        self._first_warming: Future[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._swept_at = -math.inf
        self._watching_memory: asyncio.Task[None] | None = None

    async def use(
        self,
        target: Target,
        work: Callable[[LocalSession], Awaitable[T]],
        *,
        cell: Cell | None = None,
        access: Access = "in_turn",
    ) -> T:
        entry = self._entry(target.session_id)
        async with self._turn(entry, is_use=True, access=access):
            return await work(await self._open(entry, target, cell, access))

    async def use_if_it_exists(self, target: Target, work: Callable[[LocalSession], Awaitable[None]]) -> bool:
        is_open, entry = self.has(target.session_id), self._entry(target.session_id)
        async with self._turn(entry, is_use=True):
            if exists := is_open or await self._is_saved(target.session_id):
                await work(await self._open(entry, target, None, "in_turn"))
        return exists

    async def _open(self, entry: PoolEntry, target: Target, cell: Cell | None, access: Access) -> LocalSession:
        """Returns the session whose turn the caller has, ready for a call."""
        if entry.session is None:
            report = self._first_report(target.session_id)
            losses = report.texts
            try:
                entry.session = await self.factory.open(self._link(entry), report, target, cell)
            except BaseException:
                if losses:  # They are for the call that does open it.
                    self._evictor.remember_loss(target.session_id, " ".join(losses))
                raise
        elif entry.session.uploader:
            async with self._evictor.unless_taken_over(entry):
                await entry.session.uploader.confirm()
        if target.directory:
            entry.session.require_directory(target.directory)
        await entry.session.states.finish_restore()
        entry.session.is_stopping &= access == "beside_cell"
        return entry.session

    async def _perform_on_session(self, target: Target, operation: Operation[T]) -> T:
        if operation.access != "at_once":
            return await super()._perform_on_session(target, operation)
        entry = self._entries.get(target.session_id)
        if not (entry and entry.session):
            return operation.result_without_session(target.session_id)
        if operation.counts_as_use:
            entry.last_used = time.time()
        return await entry.session.perform(operation)

    async def _take_options(self, target: Target, *, before_restart: bool = False) -> None:
        with self.given_options.delivering(target) as options:
            if options is not None:
                await self.configure(target, options, before_restart)

    async def configure(self, target: Target, options: SessionOptions, before_restart: bool) -> None:
        """Waits for the session's turn only if there is something to change."""

        async def configure(session: LocalSession) -> None:
            try:
                await session.configure(options, before_restart)
            except OptionError as error:
                raise RefusedOptionsError(str(error)) from None

        entry = self._entry(target.session_id)
        with self._calling(entry, is_use=True):
            async with entry.options_turn.take():
                self._require_open(entry)
                if not (entry.session and entry.session.settings.has(options)):
                    await self.use(target, configure, access="beside_cell")
                    await self._update_secrets(self.secrets.heirs(target.session_id))
                    entry.require_open()  # Or the request would go on in a new session, which lacks the options.

    async def _update_secrets(self, session_ids: Iterable[str]) -> None:
        """Puts forks' inherited secrets in force without waiting for their turns, since a cell may be using one."""
        await asyncio.gather(
            *(session.runtime.update_secrets() for session in filter(None, map(self.find, session_ids)))
        )

    def _session_options(self, session_id: str) -> KeptOptions:
        session = self.find(session_id)
        return session.settings.session_options if session else KeptOptions()

    def check_session_options(self, session_id: str, options: SessionOptions) -> None:
        self.factory.provisioner.for_session(self._session_options(session_id).updated(options), None)

    def environment(self) -> ExecutionEnvironment:
        return self.factory.provisioner.environment

    def find(self, session_id: str) -> LocalSession | None:
        entry = self._entries.get(session_id)
        return entry.session if entry else None

    async def interrupt(self, target: Target) -> bool:
        session = self.find(target.session_id)
        return session is not None and session.interrupt()

    def has(self, session_id: str) -> bool:
        return session_id in self._entries or self.jobs.has_any(session_id)

    async def exists(self, target: Target) -> bool:
        return self.has(target.session_id) or await self._is_saved(target.session_id)

    async def _is_saved(self, session_id: str) -> bool:
        return bool(self.factory.state_dir and await self.factory.state_dir.has(session_id))

    async def describe(self) -> list[SessionInfo]:
        saved = await self.factory.state_dir.sessions() if self.factory.state_dir else []
        return [info for info in saved if info.session_id not in self._entries] + [
            SessionInfo(
                session_id=session_id,
                status="busy" if entry.callers else "idle" if entry.has_kernel else "stopped",
                execution_count=entry.session.runtime.history.execution_count if entry.session else 0,
                last_used=datetime.fromtimestamp(entry.last_used, UTC),
            )
            for session_id, entry in self._entries.items()
        ]

    def expect_code(self) -> None:
        # Nobody reads the outcome. If it is an error, the first session meets that too.
        self._first_warming = self._first_warming or background.submit(self.warm_up())

    async def warm_up(self) -> None:
        self._require_open()
        warming = self._track(self.factory.warm_up())
        self._warming.append(warming)
        await asyncio.wait([warming])
        self._warming.remove(warming)
        self._require_open()
        warming.result()

    async def fork(self, target: Target, session_ids: list[str], at: str | None, reseed: bool) -> None:
        async def copy(session: LocalSession) -> None:
            async with ForkSource.of(session, at, can_branch=session.settings.provisioner.can_branch) as source:
                await make(source)

        if target.session_id in session_ids:
            raise SessionExistsError(f"There is already a session {target.session_id!r}")
        async with self.reserving(session_ids, reseed=reseed) as make:
            await self.use(target, copy, access="barrier")

    async def rerun(self, target: Target, edits: dict[int, str], repeat_effects: bool) -> list[ExecutionResult]:
        async def rerun(session: LocalSession) -> list[ExecutionResult]:
            async def run(cell: Cell) -> Ran:
                execution, ran = Execution(target, cell), list[Ran]()

                async def run_again() -> ExecutionResult:
                    ran.append(await session.run_again(execution))
                    return ran[0].result

                await self._audited(execution, run_again())
                return ran[0]

            return await reruns.rerun(session, edits, repeat_effects, run)

        return await self.use(target, rerun, access="barrier")

    async def verify(
        self, target: Target, variable: str | None, file: str | None, cell: int | None, repeat_effects: bool
    ) -> Verification:
        async def verify(session: LocalSession) -> Verification:
            found = await session.scripts.find(variable, file, cell)
            return await checks.verify(self.factory, session, found, repeat_effects, self._runner(target))

        return await self.use(target, verify, access="barrier")

    async def peek(self, target: Target, code: str, language: str) -> ExecutionResult:
        async def peek(session: LocalSession) -> ExecutionResult:
            cell = Cell.check(code, session.runtime.language(language))
            return await checks.peek(self.factory, session, cell, self._runner(target))

        return await self.use(target, peek, access="barrier")

    def _runner(self, target: Target) -> checks.RunCell:
        """Returns what runs cells in a session's guest. They are audited as the session's own."""

        async def run(guest: LocalSession, cell: Cell) -> ExecutionResult:
            await guest.cells.settled()
            result = await self._audited(execution := Execution(target, cell), guest.run(execution))
            await guest.cells.settled()
            return result

        return run

    @contextlib.asynccontextmanager
    async def reserving(
        self, session_ids: list[str], *, reseed: bool
    ) -> AsyncIterator[Callable[[ForkSource], Awaitable[None]]]:
        """Takes the forks' ids, or raises `SessionExistsError`. Yields the function that makes the forks."""
        for session_id in session_ids:
            if self.has(session_id):
                raise SessionExistsError(f"There is already a session {session_id!r}")
        entries = [self._entry(session_id) for session_id in session_ids]

        async def make(source: ForkSource) -> None:
            for session_id in session_ids:  # Only now, or a later call could overtake this one while it waits.
                if await self._is_saved(session_id):
                    raise SessionExistsError(f"There is already a session {session_id!r}")
            if source.session:
                for session_id in session_ids:
                    self.secrets.copy(source.session.session_id, session_id)
            try:
                made = await make_forks(self.factory, source, list(map(self._link, entries)), reseed=reseed)
            except BaseException:
                for session_id in session_ids:
                    self.secrets.forget(session_id)
                raise
            for entry in entries:
                entry.session = made[entry.session_id]
            await self._update_secrets(made)  # An ancestor's may have changed meanwhile.

        async with contextlib.AsyncExitStack() as held:
            for entry in entries:
                await held.enter_async_context(self._turn(entry, is_use=True))
            yield make

    async def release(self, target: Target) -> None:
        if self.factory.state_dir is None:
            await self.delete(target)
        else:
            self.jobs.cancel_all(target.session_id)
            await self.interrupt(target)
            await self.hibernate(target)
            self.secrets.forget(target.session_id)

    async def hibernate(self, target: Target) -> list[str]:
        if entry := self._entries.get(target.session_id):
            async with self._turn(entry):
                return await self._evictor.hibernate(entry)
        return []

    async def delete(self, target: Target) -> bool:
        return await self._delete(target.session_id, self.factory.state_dir)

    async def _delete(self, session_id: str, state_dir: StateDir | None) -> bool:
        """Deletes the session that is open here, and then any with its id in a `state_dir`."""
        self.jobs.forget(session_id)
        if entry := self._entries.pop(session_id, None):
            entry.closed = True

        async def delete(earlier: asyncio.Task[bool] | None) -> bool:
            if earlier:
                await asyncio.wait([earlier])
            try:
                if entry:
                    await self._end(entry, delete=True)
            finally:
                self.secrets.delete(session_id)
            return bool(state_dir and await state_dir.delete(session_id)) or entry is not None

        deletion = self._deletions[session_id] = self._track(delete(self._deletions.get(session_id)))
        try:
            return await deletion
        finally:
            if self._deletions.get(session_id) is deletion:
                del self._deletions[session_id]

    async def close(self) -> None:
        self.is_closed = True
        self._closing = self._closing or background.start(self._close())
        await self._closing

    def _entry(self, session_id: str) -> PoolEntry:
        self._require_open()
        if time.monotonic() > self._swept_at + _SWEEP_SECONDS:
            self._swept_at = time.monotonic()
            self._track(self.factory.sweep())
        if self._watching_memory is None or self._watching_memory.done():
            self._watching_memory = self._track(self._evictor.watch_memory())
        if session_id not in self._entries:
            self._entries[session_id] = PoolEntry(session_id)
        return self._entries[session_id]

    def _link(self, entry: PoolEntry) -> PoolLink:
        in_turn = functools.partial(self._between_calls, entry)
        return PoolLink(entry.session_id, entry.turn, in_turn, self._emit, self.secrets)

    def _emit(self, event: AuditEvent) -> asyncio.Future[None] | None:
        """Audits something that happens in a kernel, which no call has asked for."""
        return self.auditor.emit(event) if self.auditor.is_on else None

    def _first_report(self, session_id: str) -> Report:
        report = Report()
        if loss := self._evictor.losses.pop(session_id, None):
            report.lost(loss)
        return report

    @contextlib.asynccontextmanager
    async def _turn(self, entry: PoolEntry, *, is_use: bool = False, access: Access = "in_turn") -> AsyncIterator[None]:
        with self._calling(entry, is_use=is_use):
            async with entry.turn.take(access):
                if entry.session:
                    await entry.session.cells.settled()
                elif not entry.closed and (deletion := self._deletions.get(entry.session_id)):
                    await asyncio.wait([deletion])  # Of an earlier session with this id.
                self._require_open(entry)
                yield

    @contextlib.contextmanager
    def _calling(self, entry: PoolEntry, *, is_use: bool) -> Iterator[None]:
        """Keeps an entry from being evicted or dropped during the block."""
        try:
            with entry.calling():
                yield
        finally:
            self._evictor.room.set()
            if is_use:
                entry.last_used = time.time()
                if entry.session:
                    entry.session.note_use()
            if not (entry.session or entry.callers or entry.closed):
                entry.closed = True
                del self._entries[entry.session_id]
            self._set_timer(entry)

    async def _between_calls(self, entry: PoolEntry, work: Callable[[], Awaitable[None]]) -> None:
        async with self._turn(entry):
            await work()

    def _require_open(self, entry: PoolEntry | None = None) -> None:
        if self.is_closed:
            raise executor_is_closed()
        if entry:
            entry.require_open()

    def _set_timer(self, entry: PoolEntry) -> None:
        entry.cancel_timer()
        if entry.session and not (entry.closed or entry.callers):
            idle_timeout = self.options.idle_timeout if entry.has_kernel or entry.session.is_durable else None
            due = min(entry.last_used + self.options.ttl, entry.evictable_at(idle_timeout))
            entry.set_timer(due - time.time(), lambda: self._track(self._age(entry)))

    async def _age(self, entry: PoolEntry) -> None:
        if entry.closed or entry.callers:
            return
        unused, idle_timeout = time.time() - entry.last_used, self.options.idle_timeout
        if unused >= self.options.ttl:
            text = f"The session expired after {self.options.ttl:g} s without use, and has started afresh."
            self._evictor.remember_loss(entry.session_id, text)
            self.auditor.emit_change(entry.session_id, "expired")
            with contextlib.suppress(StateError):  # A sweep finds it later.
                await self._delete(entry.session_id, None)  # Not a copy that another host may be using by now.
        elif idle_timeout and unused >= idle_timeout and not entry.is_idle:
            entry.set_timer(LOOK_SECONDS, lambda: self._track(self._age(entry)))
        elif idle_timeout and unused >= idle_timeout:
            await self._evictor.give_up(entry, f"after {idle_timeout:g} s without use")
        else:
            self._set_timer(entry)

    def _hand_over(self, session_id: str) -> None:
        """Gives up a session that another host asks for. That host asks again while the session is busy."""
        if (entry := self._entries.get(session_id)) and entry.session and entry.is_idle:
            self._track(self._evictor.give_up(entry, "for another host"))

    async def _end(self, entry: PoolEntry, *, delete: bool) -> None:
        self._set_timer(entry)
        self._evictor.room.set()
        if entry.session:
            entry.session.interrupt()
        async with entry.turn.take():
            if entry.session:
                await entry.session.cells.settled()
                if entry.session.is_durable and not delete:
                    await save_if_possible(entry.session)
            await self._evictor.close_session(entry, delete=delete)

    def _track(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts work that closing has to wait for."""
        return background.start(work, self._pending)

    def _note_closed(self, session_id: str, _: object) -> None:
        self.auditor.emit_change(session_id, "closed", "with its executor")

    async def _close(self) -> None:
        self._evictor.close()
        for warming in self._warming:
            warming.cancel()
        while self._entries:
            entry = self._entries.popitem()[1]
            entry.closed = True
            self._track(self._end(entry, delete=False)).add_done_callback(
                functools.partial(self._note_closed, entry.session_id)
            )
        await asyncio.gather(*self._pending, return_exceptions=True)
        await self.factory.close()
