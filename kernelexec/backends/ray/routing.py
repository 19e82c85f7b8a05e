"""How a driver's call finds its session's host, and follows the call there."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError, RayError

from kernelexec import background
from kernelexec.backends.ray.cluster import Cluster
from kernelexec.backends.ray.joining import require_joined
from kernelexec.backends.ray.messages import SILENCE_SECONDS, HostInfo, NotHere, Request, ToolCall, Update
from kernelexec.backends.rpc import Fault, NotStarted, PendingCall
from kernelexec.background import offload
from kernelexec.errors import KernelError
from kernelexec.models import Event

RETRY_SECONDS = 0.5

OnEvent = Callable[[Event | ToolCall], None]
_ATTEMPTS = 10


class HostLost(KernelError):
    """A host has died. Whatever was asked of it may have been done, wholly or in part."""


class HostConnection:
    """A driver's connection to one host."""

    def __init__(self, info: HostInfo, timeout: float, on_death: Callable[[], object]) -> None:
        self.name = info.name
        self.setup = info.setup
        self.is_dead = False
        self._actor = info.actor
        self._node = info.node_id[:8]
        self._on_death = on_death
        self._watching = background.start(self._watch(timeout))

    async def call(self, request: Request, on_event: OnEvent | None, *, is_large: bool) -> Any:
        """Starts a call and follows it to its end. That is one round trip, unless it streams, uses tools or is long."""
        update: Update = await self.ask("start", request, is_large=is_large)
        while True:
            if on_event:
                for event in update.events:
                    on_event(event)
            if isinstance(update.value, Fault):
                raise update.value.to_error()
            if isinstance(update.value, NotHere):
                raise update.value
            if update.is_done:
                return update.value
            update = await self.ask("follow", request.call_id)

    async def ask(self, method: str, *arguments: object, is_large: bool = False) -> Any:
        """Never sends anything twice."""
        require_joined()
        submit = getattr(self._actor, method).remote
        try:
            # Large arguments are copied into the object store, which may have to make room first.
            reply = await offload(submit, *arguments) if is_large else submit(*arguments)
            async with asyncio.timeout(SILENCE_SECONDS):
                try:
                    return await reply
                except ActorUnavailableError:
                    await self._wait_until_reachable()
                    raise
        except ActorDiedError:
            self.is_dead = True
            self._on_death()
            raise HostLost("The session's node was lost during the call, which is not sent again") from None
        except TimeoutError:
            problem = f"did not answer for {SILENCE_SECONDS} s"
        except RayError as error:
            problem = f"could not be asked ({error})"
        raise KernelError(f"Ray node {self._node} {problem}. The call may have taken effect, and is not sent again.")

    def close(self) -> None:
        self._watching.cancel()

    async def _wait_until_reachable(self) -> None:
        """A dying node is first only out of reach. Returns if it comes back, and raises if it is dead."""
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            require_joined()
            with contextlib.suppress(ActorUnavailableError):
                await self._actor.watch.remote(0)
                return

    async def _watch(self, timeout: float) -> None:
        """So that a cell is not sent to a host that died while idle, and then reported as perhaps run."""
        while True:
            try:
                await self.ask("watch", timeout)
            except HostLost:
                return
            except KernelError:
                await asyncio.sleep(RETRY_SECONDS)


class Router:
    """The way to one session. The directory is asked only when the remembered host no longer has it."""

    def __init__(self, cluster: Cluster, session_id: str, *, durable: bool = True) -> None:
        self.session_id = session_id
        self.durable = durable
        self.directory: Path | None = None
        self.host: HostConnection | None = None
        self.loss_was_told = False
        self._cluster = cluster
        self._ticket = 0

    async def inquire(self, handler: str, *arguments: object) -> Any:
        """Makes a call that starts no kernel, and that can safely be repeated on another host if this one dies."""
        try:
            return await self.call(handler, *arguments, needs_room=False)
        except HostLost:
            return await self.call(handler, *arguments, needs_room=False)

    async def call(
        self,
        handler: str,
        *arguments: object,
        pending: PendingCall | None = None,
        on_event: OnEvent | None = None,
        needs_room: bool = True,
        is_large: bool = False,
    ) -> Any:
        """Calls a method of `host.Handlers`. Raises `NotStarted` if it is interrupted while the session has no host."""
        pending, timeout = pending or PendingCall(None), self._cluster.options.cluster_timeout
        for _ in range(_ATTEMPTS):
            host = await self.find(needs_room=needs_room, stopped=pending.stopped)
            request = Request(
                pending.id, self.session_id, self._ticket, handler, arguments, self.directory, self.durable, timeout
            )
            try:
                return await host.call(request, on_event, is_large=is_large)
            except NotHere:
                self.host = None
        raise KernelError(f"Session {self.session_id!r} keeps leaving its node before a call can reach it")

    async def find(self, *, needs_room: bool = True, stopped: asyncio.Future[None] | None = None) -> HostConnection:
        if self.host and not self.host.is_dead:
            return self.host
        if stopped and stopped.done():
            raise NotStarted
        placing = background.start(
            self._cluster.place(
                self.session_id,
                durable=self.durable,
                needs_room=needs_room,
                dead_host=self.host.name if self.host else None,
                loss_was_told=self.loss_was_told,
            )
        )
        if stopped:
            either: list[asyncio.Future[Any]] = [placing, stopped]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if placing.cancel() or (stopped.done() and not placing.exception()):
                raise NotStarted
        host, self._ticket = await placing
        self.host, self.loss_was_told = host, False
        return host
