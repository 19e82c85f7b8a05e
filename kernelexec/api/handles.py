"""Hands work from a caller's thread to the engine's event loop, for both the blocking and the async API."""

import functools
import os
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from kernelexec import background
from kernelexec.backends.base import Forks, PoolBackend, SessionBackend, close_pool, open_pools
from kernelexec.backends.cell import Cell
from kernelexec.backends.seeds import Seed
from kernelexec.errors import ClosedError, OptionError
from kernelexec.kernel.languages import LanguageSet
from kernelexec.models import ExecutionResult, SessionInfo
from kernelexec.models.jobs import JobInfo
from kernelexec.operations import Operation
from kernelexec.operations.state import Configure, Restart
from kernelexec.platforms import Launcher
from kernelexec.platforms.sandbox_options import SessionOptions
from kernelexec.remote.service import Service
from kernelexec.session.pool import Pool

T = TypeVar("T")


@dataclass(eq=False)
class _PendingOptions:
    """The options that one handle was given."""

    options: SessionOptions
    is_applied: bool = False


@dataclass(eq=False)
class _SharedOptions:
    """The options that go ahead of the calls of all of one session's handles."""

    applied: SessionOptions = field(default_factory=SessionOptions)
    pending: list[_PendingOptions] = field(default_factory=list)
    """The session has yet to take or refuse these."""


class PoolHandle:
    """Owns a pool, which is closed at exit or when nothing refers to this any more."""

    def __init__(self, launcher: Launcher | Service, options: Mapping[str, Any]) -> None:
        if not isinstance(launcher, Launcher | Service):
            raise OptionError(f"Invalid launcher: it should be a launcher such as LocalLauncher(), not {launcher!r}")
        if isinstance(launcher, Launcher):
            self.pool: PoolBackend = Pool(launcher, launcher._options.check(**options))
        else:
            self.pool = launcher._open_pool(launcher._options.check(**options))
        self.shared_options: weakref.WeakValueDictionary[str, _SharedOptions] = weakref.WeakValueDictionary()
        """These go ahead of each call, in case the session has been made anew, while a handle has them."""
        self.unapplied: dict[str, _SharedOptions] = {}
        """This keeps those that have pending options."""
        self._process = os.getpid()
        open_pools.add(self.pool)
        weakref.finalize(self, close_pool, self.pool).atexit = False

    @property
    def is_open(self) -> bool:
        return not self.pool.is_closed and self._process == os.getpid()

    def require_open(self) -> None:
        if self._process != os.getpid():
            raise ClosedError("The executor or session manager belongs to the process that this one was forked from")
        if self.pool.is_closed:
            raise ClosedError("The executor or session manager is closed")

    def submit(self, work: Callable[[PoolBackend], Coroutine[Any, Any, T]]) -> Future[T]:
        self.require_open()
        future = background.submit(work(self.pool))
        future.add_done_callback(lambda _: self)  # Keeps the pool from being closed under the call.
        return future

    @property
    def languages(self) -> LanguageSet:
        return self.pool.languages

    def cell(self, code: str, language: str, /, **options: Any) -> Cell:
        """Checks the arguments of a call to run code."""
        return Cell.check(code, self.languages.get(language), **options)

    def session(self, session_id: str, **options: Any) -> "SessionHandle":
        """Returns a handle, after checking the session's own options."""
        handle = SessionHandle(self, session_id)
        if given := {name: value for name, value in options.items() if value is not None}:
            checked = self.pool.check_session_options(session_id, SessionOptions.check(**given))
            shared = handle.shared_options = self.shared_options.setdefault(session_id, _SharedOptions())
            handle.own_options = _PendingOptions(checked)
            shared.pending.append(handle.own_options)
            self.unapplied[session_id] = shared
        return handle

    def forget_options(self, session_id: str) -> None:
        self.unapplied.pop(session_id, None)
        self.shared_options.pop(session_id, None)

    def sessions(self) -> Future[list[SessionInfo]]:
        return self.submit(lambda pool: pool.describe())

    def warm_up(self) -> Future[None]:
        return self.submit(lambda pool: pool.warm_up())

    def delete(self, session_id: str) -> Future[bool]:
        async def delete(pool: PoolBackend) -> bool:
            self.forget_options(check_session_id(session_id))
            existed = await pool.delete(session_id)
            if existed:
                await pool.auditor.emit_change_and_wait(session_id, "deleted")
            return existed

        return self.submit(delete)

    def close(self) -> Future[None]:
        return close_pool(self.pool)


def check_session_id(session_id: str) -> str:
    if not isinstance(session_id, str):
        raise OptionError(f"Invalid session_id: it should be a string, not {type(session_id).__name__}")
    return session_id


class SessionHandle:
    """Names one session of a pool. Each method returns a future, for which a blocking or an async caller can wait."""

    def __init__(
        self, owner: PoolHandle, session_id: str, directory: Path | None = None, *, durable: bool = True
    ) -> None:
        owner.require_open()
        self.owner = owner
        self.session_id = check_session_id(session_id)
        self.shared_options: _SharedOptions | None = None
        self.own_options: _PendingOptions | None = None
        self._directory = directory
        self._durable = durable
        self._closed = False

    def submit(self, work: Callable[[SessionBackend], Awaitable[T]]) -> Future[T]:
        """Runs `work` on the engine's loop, when the session's earlier calls are done."""
        return self._configured(lambda pool: pool.use(self.session_id, work, self._directory, durable=self._durable))

    def run(
        self, cell: Cell, work: Callable[[SessionBackend], Awaitable[ExecutionResult]] | None = None
    ) -> Future[ExecutionResult]:
        """Runs a cell. `work` is for a caller that has more to do in the cell's turn, and has to run the cell."""
        return self._configured(
            lambda pool: pool.run(self.session_id, cell, self._directory, durable=self._durable, work=work)
        )

    def submit_job(self, cell: Cell) -> Future[JobInfo]:
        return self._configured(lambda pool: pool.submit(self.session_id, cell))

    def perform(self, operation: Operation[T]) -> Future[T]:
        """Checks an operation in the caller's thread, and submits it."""
        self._require_open()
        checked = operation.checked(self.owner.languages)

        async def perform(pool: PoolBackend) -> T:
            if operation.stops_cell:
                await pool.interrupt(self.session_id)
            if operation.access != "at_once":
                await self._configure(pool, before_restart=isinstance(operation, Restart))
            return await pool.perform(self.session_id, checked, self._directory, durable=self._durable)

        return self.owner.submit(perform)

    def _configured(self, work: Callable[[PoolBackend], Awaitable[T]]) -> Future[T]:
        self._require_open()

        async def configured(pool: PoolBackend) -> T:
            await self._configure(pool)
            return await work(pool)

        return self.owner.submit(configured)

    async def _configure(self, pool: PoolBackend, *, before_restart: bool = False) -> None:
        """Sends the session's options. Once they have been refused, only the handle that was given them sends them."""
        shared = self.owner.shared_options.get(self.session_id) or self.shared_options
        if shared is None:
            return
        pending, own = list(shared.pending), self.own_options
        if own and not own.is_applied and own not in pending:
            pending.insert(0, own)
        options = functools.reduce(SessionOptions.updated, (each.options for each in pending), shared.applied)
        try:
            operation = Configure(options=options, before_restart=before_restart)
            await pool.perform(self.session_id, operation, self._directory, durable=self._durable)
        except OptionError:
            self._end_pending(shared, pending)
            raise
        for each in pending:
            shared.applied, each.is_applied = shared.applied.updated(each.options), True
        self._end_pending(shared, pending)

    def _end_pending(self, shared: _SharedOptions, sent: list[_PendingOptions]) -> None:
        for each in sent:
            if each in shared.pending:
                shared.pending.remove(each)
        if not shared.pending and self.owner.unapplied.get(self.session_id) is shared:
            self.owner.unapplied.pop(self.session_id, None)

    def abandon(self, cell: Cell, result: Future[ExecutionResult]) -> None:
        """Stops `cell` if it is running, and keeps it from running if it is waiting."""
        cell.abandoned = cell.stop_requested = True
        background.get_loop().call_soon_threadsafe(cell.abandon)
        if not result.done():
            background.submit(self.owner.pool.interrupt(self.session_id, cell))

    def interrupt(self) -> Future[bool]:
        return self.owner.submit(lambda pool: pool.interrupt(self.session_id))

    def fork(self, session_ids: Iterable[str], at: str | None, reseed: bool) -> "Future[list[SessionHandle]]":
        self._require_open()
        forks = Forks.of(session_ids, at, reseed)
        handles = [SessionHandle(self.owner, session_id) for session_id in forks.session_ids]

        async def copy(pool: PoolBackend) -> list[SessionHandle]:
            await pool.fork(self.session_id, forks)
            for session_id in forks.session_ids:
                await pool.auditor.emit_change_and_wait(session_id, "forked", self.session_id)
            return handles

        return self._configured(copy)

    def hibernate(self) -> Future[list[str]]:
        self._require_open()

        async def hibernate(pool: PoolBackend) -> list[str]:
            notices = await pool.hibernate(self.session_id)
            await pool.auditor.emit_change_and_wait(self.session_id, "hibernated")
            return notices

        return self.owner.submit(hibernate)

    def offer(self, seeds: Mapping[str, Seed]) -> Future[bool]:
        """Gives seeds to the session if it exists, and tells whether it does."""
        return self.owner.submit(lambda pool: pool.offer(self.session_id, seeds, self._directory))

    def close(self) -> Future[Any]:
        already_closed, self._closed = self._closed or not self.owner.is_open, True
        if already_closed:
            return background.finished(None)
        if not self._durable:
            return self.owner.delete(self.session_id)

        async def release(pool: PoolBackend) -> None:
            self.owner.forget_options(self.session_id)
            await pool.release(self.session_id)
            await pool.auditor.emit_change_and_wait(self.session_id, "closed")

        return self.owner.submit(release)

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError(f"Session {self.session_id!r} was closed")
