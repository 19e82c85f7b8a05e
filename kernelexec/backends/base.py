"""The interface between the API and a backend. Every coroutine here runs on the engine's event loop."""

import atexit
import contextlib
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import NoReturn, TypeVar, cast

from kernelexec import background
from kernelexec.backends import one_off
from kernelexec.backends.audit import Auditor
from kernelexec.backends.cell import Cell
from kernelexec.backends.execution import Execution
from kernelexec.backends.jobs import Jobs
from kernelexec.backends.seeds import OfferedSeeds, Seed, SeedOffer
from kernelexec.backends.targets import GivenOptions, Target
from kernelexec.errors import KernelExecError, UnsupportedError
from kernelexec.kernel.languages import LanguageSet
from kernelexec.models import ExecutionResult, SessionInfo
from kernelexec.models.jobs import JobInfo
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.network.secrets import Secret
from kernelexec.network.session_secrets import SessionSecrets
from kernelexec.operations import Operation
from kernelexec.operations.base import Access
from kernelexec.operations.files import ReadFile
from kernelexec.operations.sessions import Delete, OfferSeeds
from kernelexec.options import Arguments, OnAudit
from kernelexec.platforms.sandbox_options import SessionOptions

T = TypeVar("T")


def refuse(feature: str) -> NoReturn:
    """Raises the error for a feature that a backend lacks."""
    raise UnsupportedError(f"This executor does not support {feature}")


async def _call_method(parts: Iterable[object], operation: Operation[T], *arguments: object) -> T:
    """Calls the method that has the operation's name. A backend that lacks it does not support the operation."""
    for part in parts:
        if method := getattr(part, operation.method, None):
            return cast(T, await method(*arguments, **dict(operation)))
    refuse(f"{operation.public_name}()")


class SessionBackend(ABC):
    """One session. Its pool lets in one call at a time, apart from `interrupt` and as an operation's `access` says."""

    @functools.cached_property
    def offered_seeds(self) -> OfferedSeeds:
        return OfferedSeeds()

    @abstractmethod
    async def run(self, execution: Execution) -> ExecutionResult:
        """Runs a cell."""

    @abstractmethod
    def interrupt(self) -> bool:
        """Stops the call in progress. Returns whether there was one."""

    async def perform(self, operation: Operation[T]) -> T:
        return await _call_method(self._parts(), operation)

    def _parts(self) -> Iterable[object]:
        """Returns the objects whose methods carry out operations."""
        return [self]


class PoolBackend(ABC):
    """All of a manager's sessions. Its attributes may be read from any thread.

    Every request for a session comes in through `run`, `submit_cell`, `perform` or `call`. A pool that has its
    sessions in hand also has a method for each operation whose `performer` it is.
    """

    options: Arguments
    languages: LanguageSet
    is_closed = False
    takes_parts = True
    """If false, a file travels whole, in one operation."""

    def __init__(self, on_audit: OnAudit | None, secrets: Mapping[str, Secret] | None = None) -> None:
        self.secrets = SessionSecrets(secrets or {})
        self.given_options = GivenOptions()
        self.auditor = Auditor(on_audit, self.secrets.scrubber)
        self.jobs = Jobs(lambda: self.languages, self.run)

    async def run(self, execution: Execution) -> None:
        """Runs a cell in its turn, and audits it. What comes of it, even an error, is the execution's outcome."""
        try:
            try:
                result = await self._audited(execution, self._run(execution))
            finally:
                if execution.target.is_one_off:
                    with contextlib.suppress(KernelExecError):  # The pool is closing, and ends the session itself.
                        await self.perform(execution.target, Delete())
        except BaseException as error:
            execution.finish(error)
        else:
            execution.finish(result)

    async def submit_cell(self, target: Target, cell: Cell) -> JobInfo:
        """Queues a cell of this process's as a job."""
        await self._take_options(target)
        return self.jobs.start(target, cell)

    async def perform(self, target: Target, operation: Operation[T]) -> T:
        """Carries out an operation when its `access` allows, and audits it."""
        if operation.ends_session:
            self.given_options.forget(target.session_id)
        return await self.auditor.perform(target.session_id, operation, functools.partial(self._perform, target))

    async def call(
        self, target: Target, work: Callable[[SessionBackend], Awaitable[T]], *, cell: Cell | None = None
    ) -> T:
        """Runs `work` in the session's turn, once the session has its options."""
        await self._take_options(target)
        return await self.use(target, work, cell=cell)

    async def _audited(self, execution: Execution, run: Awaitable[ExecutionResult]) -> ExecutionResult:
        if not self.auditor.is_on:
            return await run
        cell = execution.cell
        record = execution.record = self.auditor.begin_cell(
            execution.target.session_id, cell.code, cell.language.name, cell.input_files, cell.context
        )
        result = await record.unless_it_fails(run)
        await record.end(result)
        return result

    async def _run(self, execution: Execution) -> ExecutionResult:
        async def run(session: SessionBackend) -> ExecutionResult:
            if execution.is_cancelled:
                return execution.never_started()
            execution.seeds = session.offered_seeds.accept(execution.cell.seeds)
            with execution.running(session.interrupt):
                result = await session.run(execution)
            return await self._with_last_files(session, result) if execution.target.is_one_off else result

        return await self.call(execution.target, run, cell=execution.cell)

    async def _with_last_files(self, session: SessionBackend, result: ExecutionResult) -> ExecutionResult:
        """Returns the result of a one-off session, with the files that would otherwise go with it."""
        if getattr(self.options, "working_directory", None) is not None:
            return result
        return await one_off.with_files(result, lambda path: session.perform(ReadFile(path=path)))

    async def _perform(self, target: Target, operation: Operation[T]) -> T:
        if operation.stops_cell:
            await self.interrupt(target)
        if operation.takes_options:
            await self._take_options(target, before_restart=operation.stops_cell)
        if operation.performer == "session":
            return await self._perform_on_session(target, operation)
        return await _call_method([self.jobs if operation.performer == "jobs" else self], operation, target)

    async def _perform_on_session(self, target: Target, operation: Operation[T]) -> T:
        return await self.use(target, lambda session: session.perform(operation), access=operation.access)

    async def _take_options(self, target: Target, *, before_restart: bool = False) -> None:  # noqa: B027
        """Gives a session the options that come with a request, as soon as that arrives."""

    def check_session_options(self, session_id: str, options: SessionOptions) -> None:
        """Raises if it is already clear that a session's own options cannot hold."""
        refuse("options for one session")

    @abstractmethod
    async def use(
        self,
        target: Target,
        work: Callable[[SessionBackend], Awaitable[T]],
        *,
        cell: Cell | None = None,
        access: Access = "in_turn",
    ) -> T:
        """Runs `work` when the session's earlier calls allow. The session is created on first use.

        `cell` is the one that `work` will run, if any, which helps to choose a new session's kernel.
        """

    @abstractmethod
    async def interrupt(self, target: Target) -> bool:
        """Stops the call that a session has in progress from this pool. Returns whether there was one."""

    async def offer_seeds(self, target: Target, seeds: Mapping[str, Seed | SeedOffer]) -> bool:
        async def offer(session: SessionBackend) -> None:
            await session.perform(OfferSeeds(seeds=session.offered_seeds.accept(seeds)))

        return await self.use_if_it_exists(target, offer)

    async def use_if_it_exists(self, target: Target, work: Callable[[SessionBackend], Awaitable[None]]) -> bool:
        """Does as `use`, and returns True, if there is such a session. No later call may overtake this one."""
        exists = self.has(target.session_id)
        if exists:
            await self.use(target, work)
        return exists

    async def exists(self, target: Target) -> bool:
        return self.has(target.session_id)

    @abstractmethod
    def has(self, session_id: str) -> bool:
        """Tells at once whether this pool has a session open."""

    @abstractmethod
    async def describe(self) -> list[SessionInfo]:
        """Lists the live and saved sessions."""

    def environment(self) -> ExecutionEnvironment:
        """Says what cells will find, as far as that is known without starting a session. It may block."""
        return ExecutionEnvironment()

    def expect_code(self) -> None:  # noqa: B027
        """Hears, on any thread, that cells will come. A model thinks for seconds before its first, so there is time."""

    async def warm_up(self) -> None:
        """Returns once new sessions start at full speed."""
        refuse("warm_up()")

    @abstractmethod
    async def close(self) -> None:
        """Releases all that this pool holds."""

    async def shut_down(self) -> None:
        """Closes the pool, and delivers its last audit events."""
        await self.close()
        self.jobs.close()
        await self.auditor.close()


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
