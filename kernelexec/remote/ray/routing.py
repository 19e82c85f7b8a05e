"""How a driver's call finds its session's host, and follows the call there."""

import asyncio
import dataclasses
from collections.abc import Callable
from typing import Any

from kernelexec import background
from kernelexec.backends.targets import OwnOptions, Target
from kernelexec.errors import KernelError, OptionError
from kernelexec.models import AuditEvent
from kernelexec.remote.ray.cluster import Cluster, HostConnection, HostLost
from kernelexec.remote.ray.messages import NodeRequest, NotHere
from kernelexec.remote.rpc import NotStarted, OnEvent, OutgoingCall

_ATTEMPTS = 10
_CONFINING = ("network", "mounts", "secrets", "allowed_modules")


class Router:
    """Finds one session's host. The directory is asked only when the remembered host no longer has the session."""

    def __init__(self, cluster: Cluster) -> None:
        self.host: HostConnection | None = None
        self.loss_was_told = False
        self.on_audit: Callable[[AuditEvent], object] = lambda event: None
        self._cluster = cluster
        self._ticket = 0

    async def inquire(self, target: Target, handler: str, *arguments: object) -> Any:
        """Makes a call that starts no kernel, and that can safely be repeated on another host if this one dies."""
        try:
            return await self.call(OutgoingCall(target), handler, *arguments, needs_room=False)
        except HostLost:
            return await self.call(OutgoingCall(target), handler, *arguments, needs_room=False)

    async def call(
        self,
        call: OutgoingCall,
        handler: str,
        *arguments: object,
        on_event: OnEvent | None = None,
        needs_room: bool = True,
        is_large: bool = False,
    ) -> Any:
        """Calls a method of `Handlers`. Raises `NotStarted` if it is interrupted while the session has no host."""
        target = dataclasses.replace(call.target, options=OwnOptions(call.options) if call.options else None)
        for _ in range(_ATTEMPTS):
            host = await self.find(target, needs_room=needs_room, stopped=call.stopped)
            request = NodeRequest(
                call.id, target, self._ticket, handler, arguments, self._cluster.options.cluster_timeout
            )
            try:
                return await host.call(request, on_event, self.on_audit, is_large=is_large)
            except NotHere:
                self.host = None
        raise KernelError(f"Session {target.session_id!r} keeps leaving its node before a call can reach it")

    async def find(
        self, target: Target, *, needs_room: bool = True, stopped: asyncio.Future[None] | None = None
    ) -> HostConnection:
        """Returns the session's host. Work that `needs_room` is kept out of one that confines code in another way."""
        if self.host and not self.host.is_dead:
            if not (needs_room and self._other_confinement(self.host)):
                return self.host
            self.host = None  # The session may have left it since.
        if stopped and stopped.done():
            raise NotStarted
        placing = background.start(
            self._cluster.place(
                target.session_id,
                is_one_off=target.is_one_off,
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
        if needs_room and (names := self._other_confinement(host)):
            raise OptionError(
                f"Session {target.session_id!r} was started by an executor with other {' and '.join(names)}. Call "
                "hibernate() or close() on it first, or give each application a namespace= (see CHANGELOG.md)."
            )
        return host

    def _other_confinement(self, host: HostConnection) -> list[str]:
        return [name for name in host.setup.differences(self._cluster.setup) if name in _CONFINING]
