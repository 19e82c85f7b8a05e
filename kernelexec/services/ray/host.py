"""The actor that runs a node's sessions: one Ray worker with the ordinary engine, and so with one warm template."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import ray

from kernelexec import background
from kernelexec.errors import KernelError, KernelExecError
from kernelexec.launchers.sandbox_options import SandboxOptions
from kernelexec.models import SessionInfo
from kernelexec.services.ray.calls import Call
from kernelexec.services.ray.messages import Request, Setup, Survey, ToolAnswer, Update, for_the_driver, heartbeat
from kernelexec.services.ray.operations import Operations
from kernelexec.services.ray.tenants import Engine, Tenant, Tenants
from kernelexec.services.ray.tools import StandIn

T = TypeVar("T")
P = ParamSpec("P")

_CHECK_SECONDS = 1
# Long enough for the driver that had a host started to begin watching it.
_LEAST_LINGER_SECONDS = 5


def _on_the_engines_loop(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def hand_over(*args: P.args, **kwargs: P.kwargs) -> T:
        return await background.wait(background.submit(method(*args, **kwargs)))

    return hand_over


class Host:
    """It ends once it has had no session, and no open executor watching it, for `linger` seconds."""

    def __init__(self, setup: Setup, declared_megabytes: float, linger: float) -> None:
        self._setup = setup
        self._linger = max(linger, _LEAST_LINGER_SECONDS)
        self._needed_at = time.monotonic()
        self._watchers = 0
        self._calls: dict[str, Call] = {}
        self._context = ray.get_runtime_context()
        self._actor, self._node_id = self._context.current_actor, self._context.get_node_id()
        self._fault: KernelExecError | None = None
        try:
            tools = {description["name"]: StandIn(description) for description in setup.tools}
            self._engine = Engine(SandboxOptions.check(**setup.options).model_copy(update={"tools": tools}))
        except KernelExecError as error:
            self._fault = error
        else:
            self._tenants = Tenants(self._engine, declared_megabytes)
            self._operations = Operations(self._engine, self._tenants)
        background.submit(self._retire_when_unneeded())

    # For the directory.

    @_on_the_engines_loop
    async def introduce(self) -> tuple[str, Setup, list[Tenant], Survey] | KernelExecError:
        return self._fault or (self._node_id, self._setup, self._tenants.all(), self._tenants.survey(0))

    @_on_the_engines_loop
    async def survey(self, seen: int) -> Survey:
        return self._tenants.survey(seen)

    @_on_the_engines_loop
    async def admit(self, session_id: str, losses: list[str], needs_room: bool, seen: int) -> tuple[int | None, Survey]:
        """The session's ticket, or None if there is no room."""
        refuses = self._engine.is_closed or (needs_room and not self._tenants.survey(seen).room)
        self._needed_at = time.monotonic()
        return None if refuses else self._tenants.admit(session_id, losses), self._tenants.survey(seen)

    # For drivers.

    @_on_the_engines_loop
    async def start(self, request: Request) -> Update:
        call = self._calls[request.call_id] = Call(request, lambda: self._calls.pop(request.call_id, None))
        background.start(self._serve(call))
        return await call.update()

    @_on_the_engines_loop
    async def follow(self, call_id: str) -> Update:
        if call := self._calls.get(call_id):
            return await call.update()
        reason = "This process was silent for longer than cluster_timeout, so the session's node stopped its call"
        return Update([], is_done=True, error=KernelError(reason))

    @_on_the_engines_loop
    async def stop(self, call_id: str, abandoned: bool) -> bool:
        """Whether the call is known here."""
        if call := self._calls.get(call_id):
            call.stop(abandoned=abandoned)
        return call is not None

    @_on_the_engines_loop
    async def answer(self, call_id: str, answer: ToolAnswer) -> None:
        if call := self._calls.get(call_id):
            call.answer(answer)

    @_on_the_engines_loop
    async def sessions(self) -> list[SessionInfo]:
        return [info for info in await self._engine.describe() if info.status != "saved"]

    @_on_the_engines_loop
    async def warm_up(self) -> Exception | None:
        try:
            await self._engine.warm_up()
        except Exception as error:
            return for_the_driver(error)
        return None

    @_on_the_engines_loop
    async def watch(self, patience: float) -> None:
        """An open executor always has one of these pending, whose failure tells it at once of this host's death."""
        self._watchers += 1
        await asyncio.sleep(heartbeat(patience))
        self._watchers -= 1
        self._needed_at = time.monotonic()

    async def _serve(self, call: Call) -> None:
        request = call.request
        try:
            tenant = self._tenants.enter(request.session_id, request.ticket)
            try:
                call.finish(await getattr(self._operations, request.operation)(call, *request.arguments))
            finally:
                self._tenants.leave(tenant)
        except Exception as error:
            call.finish(error=for_the_driver(error))

    async def _retire_when_unneeded(self) -> None:
        while time.monotonic() < self._needed_at + self._linger:
            await asyncio.sleep(_CHECK_SECONDS)
            if not self._fault:
                self._tenants.sweep()
                if self._watchers or self._calls or self._tenants.all():
                    self._needed_at = time.monotonic()
        try:
            if not self._fault:
                await self._engine.close()
        finally:
            await background.offload(ray.kill, self._actor)
