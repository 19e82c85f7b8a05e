"""How a host serves a driver's calls: the calls in progress, and a handler for each."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from kernelexec import background
from kernelexec.backends.cell import Cell
from kernelexec.backends.execution import Execution
from kernelexec.backends.seeds import Offers
from kernelexec.background import offload
from kernelexec.models import AuditEvent, Event, ExecutionResult, SessionInfo
from kernelexec.models.jobs import ToolCall
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.operations.jobs import Submit
from kernelexec.operations.sessions import Fork
from kernelexec.remote.messages import EncodedOperation
from kernelexec.remote.ray import state_archive
from kernelexec.remote.ray.hosted import HostedSessions, HostPool
from kernelexec.remote.ray.messages import NodeRequest, Update, poll_seconds
from kernelexec.remote.ray.seeds import SeedCache
from kernelexec.session.forks import ForkSource
from kernelexec.session.session import LocalSession
from kernelexec.workspace import remove_tree


class HostCall:
    """A request in progress on a host, which its driver follows by asking for updates."""

    def __init__(
        self, request: NodeRequest, forget: Callable[[], object], take_audit: Callable[[], list[AuditEvent]]
    ) -> None:
        self.request = request
        self.target = request.target
        self.execution: Execution | None = None
        self.changed = background.Signal()
        self._forget = forget
        self._take_audit = take_audit
        self._audit: list[AuditEvent] = []
        self._events_sent = self._calls_sent = 0
        self._outcome: tuple[object] | None = None
        self._lease: asyncio.TimerHandle | None = None

    def finish(self, value: object) -> None:
        self._outcome = (value,)
        self._audit += self._take_audit()
        self.changed.notify()

    async def update(self) -> Update:
        if self._lease:
            self._lease.cancel()
        await self.changed.wait_for(lambda: self._outcome or any(self._unsent()), poll_seconds(self.request.timeout))
        events, calls = self._unsent()
        self._events_sent += len(events)
        self._calls_sent = calls[-1].number if calls else self._calls_sent
        if self._outcome:
            self._forget()
            return Update([*events, *calls], True, *self._outcome, audit=self._audit)
        self._await_driver()
        return Update([*events, *calls], audit=self._take_audit())

    def _unsent(self) -> tuple[list[Event], list[ToolCall]]:
        if self.execution is None:
            return [], []
        return self.execution.events[self._events_sent :], self.execution.relay.calls_after(self._calls_sent)

    def _await_driver(self, *, was_silent: bool = False) -> None:
        self._lease = background.get_loop().call_later(self.request.timeout, self._lose_driver, was_silent)

    def _lose_driver(self, was_silent: bool) -> None:
        """Stops the cell of a silent driver. The outcome is kept a while longer, in case it was only stalled."""
        if self._outcome and was_silent:
            self._forget()
            return
        if self.execution:
            self.execution.cancel(abandon=True)
        self._await_driver(was_silent=True)


class Handlers:
    """Serves a driver's requests about one session. `Request.handler` names one of the public methods."""

    def __init__(self, pool: HostPool, sessions: HostedSessions) -> None:
        self._pool = pool
        self._sessions = sessions
        self._seeds = SeedCache()

    async def run(self, call: HostCall, request: Submit, offers: Offers, streams: bool) -> ExecutionResult:
        cell = Cell.from_request(request, self._pool.languages, seeds=await self._seeds.unpack(offers), streams=streams)
        execution = call.execution = Execution(call.target, cell, request.tools)
        with execution.watched_by(call.changed.notify):
            background.start(self._pool.run(execution))
            await execution.wait_until()
        return execution.result()

    async def perform(self, call: HostCall, encoded: EncodedOperation) -> object:
        return await encoded.dispatch(functools.partial(self._pool.perform, call.target))

    async def offer(self, call: HostCall, offers: Offers) -> bool:
        return await self._pool.offer_seeds(call.target, await self._seeds.unpack(offers))

    async def fork(self, call: HostCall, fork: Fork, tickets: list[int]) -> bool:
        """Returns False, with nothing done, if any of the forks has lost its place here."""
        if not self._sessions.expects(fork.session_ids, tickets):
            return False
        with self._sessions.entered(fork.session_ids, tickets):
            await self._pool.perform(call.target, fork)
        return True

    async def export(self, call: HostCall, at: str | None) -> list[Any]:
        """Returns a state of the session as the pieces of an archive, for `fork_from`."""

        async def pack(session: LocalSession) -> list[Any]:
            folder = self._pool.factory.scratch.new_folder("state")
            try:
                async with ForkSource.of(session, at, can_branch=False) as source:
                    await offload(source.export, folder)
                return await offload(state_archive.pack, folder)
            finally:
                await offload(remove_tree, folder)

        return await self._pool.use(call.target, pack, access="barrier")

    async def fork_from(self, call: HostCall, pieces: list[Any], fork: Fork, tickets: list[int]) -> bool:
        """Is like `fork`, for a session that is on another node."""
        if not self._sessions.expects(fork.session_ids, tickets):
            return False
        with self._sessions.entered(fork.session_ids, tickets):
            folder = self._pool.factory.scratch.new_folder("state")
            try:
                await offload(state_archive.unpack, pieces, folder)
                async with self._pool.reserving(fork.session_ids, reseed=fork.reseed) as make:
                    await make(await offload(ForkSource.read, folder))
            finally:
                await offload(remove_tree, folder)
        return True

    async def saved_sessions(self, call: HostCall) -> list[SessionInfo]:
        return [info for info in await self._pool.describe() if info.status == "saved"]

    async def language(self, call: HostCall, name: str) -> tuple[str, str]:
        language = await offload(self._pool.languages.get, name)
        return language.name, language.family

    async def language_names(self, call: HostCall) -> list[str]:
        return await offload(self._pool.languages.names)

    async def environment(self, call: HostCall) -> ExecutionEnvironment:
        return await offload(self._pool.environment)
