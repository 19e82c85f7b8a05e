"""Hands work from a caller's thread to the engine's event loop, for both the blocking and the async API."""

import os
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from kernelexec import background
from kernelexec.backends.base import PoolBackend, SessionBackend, close_pool, open_pools
from kernelexec.backends.cell import Cell
from kernelexec.backends.execution import Execution
from kernelexec.backends.targets import Target
from kernelexec.errors import ClosedError, OptionError, executor_is_closed
from kernelexec.kernel.languages import LanguageSet
from kernelexec.models import SessionInfo
from kernelexec.models.jobs import JobInfo
from kernelexec.operations import Operation
from kernelexec.operations.sessions import Delete, Release
from kernelexec.platforms import Launcher
from kernelexec.platforms.sandbox_options import SessionOptions
from kernelexec.remote.service import Service
from kernelexec.session.pool import Pool

T = TypeVar("T")


class PoolHandle:
    """Owns a pool, which is closed at exit or when nothing refers to this any more."""

    def __init__(self, launcher: Launcher | Service, options: Mapping[str, Any]) -> None:
        if not isinstance(launcher, Launcher | Service):
            raise OptionError(f"Invalid launcher: it should be a launcher such as LocalLauncher(), not {launcher!r}")
        if isinstance(launcher, Launcher):
            self.pool: PoolBackend = Pool(launcher, launcher._options.check(**options))
        else:
            self.pool = launcher._open_pool(launcher._options.check(**options))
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
            raise executor_is_closed()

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
        own = None
        if given := {name: value for name, value in options.items() if value is not None}:
            checked = SessionOptions.check(**given)
            self.pool.check_session_options(check_session_id(session_id), checked)
            own = self.pool.given_options.give(session_id, checked)
        handle = SessionHandle(self, Target(session_id, options=own))
        self.pool.expect_code()
        return handle

    def sessions(self) -> Future[list[SessionInfo]]:
        return self.submit(lambda pool: pool.describe())

    def warm_up(self) -> Future[None]:
        return self.submit(lambda pool: pool.warm_up())

    def delete(self, session_id: str) -> Future[bool]:
        return SessionHandle(self, Target(session_id)).perform(Delete())

    def close(self) -> Future[None]:
        return close_pool(self.pool)


def check_session_id(session_id: str) -> str:
    if not isinstance(session_id, str):
        raise OptionError(f"Invalid session_id: it should be a string, not {type(session_id).__name__}")
    return session_id


class SessionHandle:
    """Names one session of a pool. Each method returns a future, for which a blocking or an async caller can wait."""

    def __init__(self, owner: PoolHandle, target: Target) -> None:
        owner.require_open()
        self.owner = owner
        self.target = target
        self.session_id = check_session_id(target.session_id)
        self._closed = False

    def start(self, cell: Cell) -> Execution:
        """Queues a cell for a caller that will follow it."""
        execution = Execution(self.target, cell)
        self._submit(lambda pool: pool.run(execution))
        return execution

    def submit_job(self, cell: Cell) -> Future[JobInfo]:
        return self._submit(lambda pool: pool.submit_cell(self.target, cell))

    def perform(self, operation: Operation[T]) -> Future[T]:
        """Checks an operation in the caller's thread, and submits it."""
        self._require_open()
        checked = operation.checked(self.owner.languages)
        return self._submit(lambda pool: pool.perform(self.target, checked))

    def submit(self, work: Callable[[SessionBackend], Awaitable[T]]) -> Future[T]:
        """Runs `work` on the engine's loop, when the session's earlier calls are done."""
        return self._submit(lambda pool: pool.call(self.target, work))

    def close(self) -> Future[None]:
        released = self.perform(Release()) if self.owner.is_open and not self._closed else background.finished(None)
        self._closed = True
        return released

    def _submit(self, work: Callable[[PoolBackend], Coroutine[Any, Any, T]]) -> Future[T]:
        self._require_open()
        return self.owner.submit(work)

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError(f"Session {self.session_id!r} was closed")
