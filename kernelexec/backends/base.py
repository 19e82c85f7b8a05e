"""The interface between the API and a backend. Every coroutine here runs on the engine's event loop."""

import atexit
import itertools
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NoReturn, Self, TypeVar, cast

from kernelexec import background
from kernelexec.backends import one_off
from kernelexec.backends.audit import Auditor
from kernelexec.backends.cell import Cell, never_started
from kernelexec.backends.jobs import Jobs
from kernelexec.backends.seeds import Seed
from kernelexec.errors import (
    LimitError,
    OptionError,
    SessionExistsError,
    UnsupportedError,
)
from kernelexec.kernel.languages import LanguageSet
from kernelexec.models import ExecutionResult, SessionInfo
from kernelexec.models.jobs import JobInfo
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.network.secrets import Secret
from kernelexec.network.session_secrets import SessionSecrets
from kernelexec.operations import Operation
from kernelexec.operations.base import Access
from kernelexec.operations.files import ReadFile
from kernelexec.options import Arguments, CheckpointName, OnAudit
from kernelexec.platforms.sandbox_options import SessionOptions

T = TypeVar("T")

MAX_FORKS = 4096


def refuse(feature: str) -> NoReturn:
    """Raises the error for a feature that a backend lacks."""
    raise UnsupportedError(f"This executor does not support {feature}")


class Forks(Arguments):
    """The copies to make of a session. Either all of them are made, or none."""

    session_ids: list[str]
    at: CheckpointName | None = None
    reseed: bool = False

    @classmethod
    def of(cls, session_ids: Iterable[str], at: str | None, reseed: bool) -> Self:
        """Checks a caller's arguments."""
        if isinstance(session_ids, str | bytes) or not isinstance(session_ids, Iterable):
            raise OptionError("Invalid session_ids: it should be a list of ids, such as ['try-1', 'try-2']")
        forks = cls.check(session_ids=list(itertools.islice(session_ids, MAX_FORKS + 1)), at=at, reseed=reseed)
        if len(forks.session_ids) > MAX_FORKS:
            raise LimitError(f"One call can make {MAX_FORKS:,} forks. Make a checkpoint, and fork at it several times.")
        for session_id, count in Counter(forks.session_ids).most_common(1):
            if count > 1:
                raise SessionExistsError(f"The id {session_id!r} is given more than once")
        return forks


class SessionBackend(ABC):
    """One session. Its pool lets in one call at a time, apart from `interrupt` and as an operation's `access` says."""

    @abstractmethod
    async def run(self, cell: Cell) -> ExecutionResult:
        """Runs a cell."""

    @abstractmethod
    def interrupt(self, only: Cell | None = None) -> bool:
        """Stops the call in progress, or with `only` just that cell. Returns whether there was one."""

    @abstractmethod
    async def offer(self, seeds: Mapping[str, Seed]) -> None:
        """Takes seeds, which reach the kernel before its next request."""

    async def perform(self, operation: Operation[T]) -> T:
        """Calls the method that has the operation's name. A backend that lacks it does not support the operation."""
        for part in self._parts():
            if method := getattr(part, operation.method, None):
                return cast(T, await method(**dict(operation)))
        refuse(f"{operation.public_name}()")

    def _parts(self) -> Iterable[object]:
        """Returns the objects whose methods carry out operations."""
        return [self]


class PoolBackend(ABC):
    """All of a manager's sessions. Its attributes may be read from any thread."""

    options: Arguments
    languages: LanguageSet
    is_closed = False
    takes_parts = True
    """If false, a file travels whole, in one operation."""

    def __init__(self, on_audit: OnAudit | None, secrets: Mapping[str, Secret] | None = None) -> None:
        self.secrets = SessionSecrets(secrets or {})
        self.auditor = Auditor(on_audit, self.secrets.scrubber)
        self.jobs = Jobs(lambda: self.languages, self._run_job, self.interrupt)

    async def run(
        self,
        session_id: str,
        cell: Cell,
        directory: Path | None = None,
        *,
        durable: bool = True,
        work: Callable[[SessionBackend], Awaitable[ExecutionResult]] | None = None,
    ) -> ExecutionResult:
        """Runs a cell in its turn, and audits it. `work` is for a caller that has more to do in that turn."""

        async def run(session: SessionBackend) -> ExecutionResult:
            result = await (work(session) if work else session.run(cell))
            return result if durable else await self.last_result(session, result)

        cell.is_last |= not durable
        running = self.use(session_id, run, directory, durable=durable, cell=cell)
        if not self.auditor.is_on:
            return await running
        record = cell.record = self.auditor.begin_cell(
            session_id, cell.code, cell.language.name, cell.input_files, cell.context
        )
        result = await record.unless_it_fails(running)
        await record.end(result)
        return result

    async def last_result(self, session: SessionBackend, result: ExecutionResult) -> ExecutionResult:
        """Returns the result of a one-off session, with the files that would otherwise go with it."""
        if getattr(self.options, "working_directory", None) is not None:
            return result
        return await one_off.with_files(result, lambda path: session.perform(ReadFile(path=path)))

    async def submit(self, session_id: str, cell: Cell) -> JobInfo:
        """Queues a cell as a job."""
        return self.jobs.start(session_id, cell)

    async def perform(
        self, session_id: str, operation: Operation[T], directory: Path | None = None, *, durable: bool = True
    ) -> T:
        """Carries out an operation when its `access` allows, and audits it."""
        return await self.auditor.perform(
            session_id, operation, lambda each: self._perform(session_id, each, directory, durable)
        )

    async def _perform(self, session_id: str, operation: Operation[T], directory: Path | None, durable: bool) -> T:
        if operation.is_of_jobs:
            return cast(T, await getattr(self.jobs, operation.method)(session_id, **dict(operation)))
        return await self.use(
            session_id, lambda session: session.perform(operation), directory, durable=durable, access=operation.access
        )

    async def _run_job(self, session_id: str, cell: Cell, begin: Callable[[], bool]) -> ExecutionResult:
        async def run(session: SessionBackend) -> ExecutionResult:
            return await session.run(cell) if begin() else never_started(session_id)

        return await self.run(session_id, cell, work=run)

    def check_session_options(self, session_id: str, options: SessionOptions) -> SessionOptions:
        """Returns a session's options in their normal form, or raises if it is already clear that they cannot hold."""
        refuse("options for one session")

    async def shut_down(self) -> None:
        """Closes the pool, and delivers its last audit events."""
        await self.close()
        self.jobs.close()
        await self.auditor.close()

    @abstractmethod
    async def use(
        self,
        session_id: str,
        work: Callable[[SessionBackend], Awaitable[T]],
        directory: Path | None = None,
        *,
        durable: bool = True,
        cell: Cell | None = None,
        access: Access = "in_turn",
    ) -> T:
        """Runs `work` when the session's earlier calls allow. The session is created on first use.

        `directory` is its working directory, and a session that is not `durable` is never saved. `cell` is the one
        that `work` will run, if any, which helps to choose a new session's kernel.
        """

    @abstractmethod
    async def interrupt(self, session_id: str, only: Cell | None = None) -> bool:
        """Stops the session's call in progress, or with `only` just that cell. Returns whether there was one."""

    @abstractmethod
    async def exists(self, session_id: str) -> bool:
        """Tells whether the session is live or saved."""

    @abstractmethod
    async def describe(self) -> list[SessionInfo]:
        """Lists the live and saved sessions."""

    @abstractmethod
    async def delete(self, session_id: str) -> bool:
        """Ends a session and removes its saved state. Returns whether it existed."""

    @abstractmethod
    async def close(self) -> None:
        """Releases all that this pool holds."""

    async def offer(self, session_id: str, seeds: Mapping[str, Seed], directory: Path | None) -> bool:
        """Gives seeds to the session if it exists, and tells whether it does. No later call may overtake this one."""
        exists = await self.exists(session_id)
        if exists:
            await self.use(session_id, lambda session: session.offer(seeds), directory)
        return exists

    def environment(self) -> ExecutionEnvironment:
        """Says what cells will find, as far as that is known without starting a session. It may block."""
        return ExecutionEnvironment()

    async def release(self, session_id: str) -> None:
        """Closes a session, which hibernates it if the backend can and deletes it otherwise."""
        await self.delete(session_id)

    async def warm_up(self) -> None:
        """Returns once new sessions start at full speed."""
        refuse("warm_up()")

    async def fork(self, source_id: str, forks: Forks) -> None:
        """Copies a session."""
        refuse("fork()")

    async def hibernate(self, session_id: str) -> list[str]:
        """Saves a session and ends its kernel. Returns notices of what could not be saved."""
        refuse("hibernate()")


open_pools: set[PoolBackend] = set()
os.register_at_fork(after_in_child=open_pools.clear)


def close_pool(pool: PoolBackend) -> Future[None]:
    """Starts closing a pool, from any thread. One that is already closed is left alone."""
    if pool not in open_pools:
        return background.finished(None)
    pool.is_closed = True
    closed = background.submit(pool.shut_down())
    closed.add_done_callback(lambda _: open_pools.discard(pool))
    return closed


@atexit.register
def close_all() -> None:
    """Closes every pool of this process, and waits for them."""
    for closed in [close_pool(pool) for pool in list(open_pools)]:
        closed.result()
