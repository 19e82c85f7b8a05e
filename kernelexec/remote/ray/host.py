"""The actor that runs a node's sessions: one Ray worker with the ordinary pool, and so with one warm template."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import ray

from kernelexec import background
from kernelexec.backends.execution import Execution
from kernelexec.errors import KernelError, KernelExecError
from kernelexec.models import SessionInfo
from kernelexec.models.jobs import ToolAnswer
from kernelexec.platforms.sandbox_options import SandboxOptions
from kernelexec.remote.messages import Fault
from kernelexec.remote.ray.handlers import Handlers, HostCall
from kernelexec.remote.ray.hosted import HostedSession, HostedSessions, HostPool
from kernelexec.remote.ray.messages import (
    HostStatus,
    NodeRequest,
    NotHere,
    Setup,
    Update,
    as_fault,
    poll_seconds,
)

T = TypeVar("T")
P = ParamSpec("P")

_CHECK_SECONDS = 1
# Long enough for the driver that had a host started to begin watching it.
_LEAST_IDLE_SECONDS = 5


def _on_engine_loop(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def hand_over(*args: P.args, **kwargs: P.kwargs) -> T:
        return await background.wait(background.submit(method(*args, **kwargs)))

    return hand_over


class Host:
    """Runs one node's sessions. It exits after `idle_seconds` with no session and no open executor watching it."""

    def __init__(self, setup: Setup, declared_megabytes: float, idle_seconds: float) -> None:
        self._setup = setup
        self._idle_seconds = max(idle_seconds, _LEAST_IDLE_SECONDS)
        self._needed_at = time.monotonic()
        self._watchers = 0
        self._calls: dict[str, HostCall] = {}
        self._context = ray.get_runtime_context()
        self._actor, self._node_id = self._context.current_actor, self._context.get_node_id()
        self._fault: KernelExecError | None = None
        try:
            self._pool = HostPool(SandboxOptions.check(**setup.options))
        except KernelExecError as error:
            self._fault = error
        else:
            self._sessions = HostedSessions(self._pool, declared_megabytes, setup.options["max_memory"])
            self._handlers = Handlers(self._pool, self._sessions)
        background.submit(self._exit_when_idle())

    # For the directory.

    @_on_engine_loop
    async def describe(self) -> tuple[str, Setup, list[HostedSession], HostStatus] | KernelExecError:
        return self._fault or (self._node_id, self._setup, self._sessions.all(), self._sessions.status(0))

    @_on_engine_loop
    async def status(self, seen: int) -> HostStatus:
        return self._sessions.status(seen)

    @_on_engine_loop
    async def admit(
        self, session_id: str, losses: list[str], needs_room: bool, seen: int
    ) -> tuple[int | None, HostStatus]:
        """Returns the session's ticket, or None if there is no room, with the host's status."""
        refuses = self._pool.is_closed or (needs_room and not self._sessions.status(seen).room)
        self._needed_at = time.monotonic()
        return None if refuses else self._sessions.admit(session_id, losses), self._sessions.status(seen)

    # For drivers.

    @_on_engine_loop
    async def start(self, request: NodeRequest) -> Update:
        call = self._calls[request.call_id] = HostCall(
            request,
            lambda: self._calls.pop(request.call_id, None),
            lambda: self._pool.take_audit(request.target.session_id),
        )
        background.start(self._serve(call))
        return await call.update()

    @_on_engine_loop
    async def follow(self, call_id: str) -> Update:
        if call := self._calls.get(call_id):
            return await call.update()
        reason = "This process was silent for longer than cluster_timeout, so the session's node stopped its call"
        return Update([], is_done=True, value=as_fault(KernelError(reason)))

    @_on_engine_loop
    async def stop(self, call_id: str, abandoned: bool) -> bool:
        """Stops a cell, and returns whether it is known here yet."""
        execution = self._execution(call_id)
        if execution:
            execution.cancel(abandon=abandoned)
        return execution is not None

    @_on_engine_loop
    async def answer(self, call_id: str, answer: ToolAnswer) -> None:
        if execution := self._execution(call_id):
            execution.relay.answer(answer)

    @_on_engine_loop
    async def sessions(self) -> list[SessionInfo]:
        return [info for info in await self._pool.describe() if info.status != "saved"]

    @_on_engine_loop
    async def warm_up(self) -> Fault | None:
        try:
            await self._pool.warm_up()
        except Exception as error:
            return as_fault(error)
        return None

    @_on_engine_loop
    async def watch(self, timeout: float) -> None:
        """Waits a while.

        An open executor always has this call pending, and learns of the host's death when it fails.
        """
        self._watchers += 1
        await asyncio.sleep(poll_seconds(timeout))
        self._watchers -= 1
        self._needed_at = time.monotonic()

    def _execution(self, call_id: str) -> Execution | None:
        return self._calls[call_id].execution if call_id in self._calls else None

    async def _serve(self, call: HostCall) -> None:
        request = call.request
        try:
            hosted = self._sessions.enter(request.target.session_id, request.ticket)
            try:
                call.finish(await getattr(self._handlers, request.handler)(call, *request.arguments))
            finally:
                self._sessions.leave(hosted)
        except NotHere:
            call.finish(NotHere())
        except Exception as error:
            call.finish(as_fault(error))

    async def _exit_when_idle(self) -> None:
        while time.monotonic() < self._needed_at + self._idle_seconds:
            await asyncio.sleep(_CHECK_SECONDS)
            if not self._fault:
                self._sessions.sweep()
                if self._watchers or self._calls or self._sessions.all():
                    self._needed_at = time.monotonic()
        try:
            if not self._fault:
                await self._pool.shut_down()
        finally:
            await background.offload(ray.kill, self._actor)
