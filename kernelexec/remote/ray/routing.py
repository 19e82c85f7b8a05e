"""How a driver's call finds its session's host, and follows the call there."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelexec import background
from kernelexec.errors import KernelError
from kernelexec.models import AuditEvent
from kernelexec.remote.ray.cluster import Cluster, HostConnection, HostLost, OnEvent
from kernelexec.remote.ray.messages import NotHere, Request
from kernelexec.remote.rpc import NotStarted, PendingCall

_ATTEMPTS = 10


class Router:
    """Finds one session's host. The directory is asked only when the remembered host no longer has the session."""

    def __init__(self, cluster: Cluster, session_id: str, *, durable: bool = True) -> None:
        self.session_id = session_id
        self.durable = durable
        self.directory: Path | None = None
        self.host: HostConnection | None = None
        self.loss_was_told = False
        self.on_audit: Callable[[AuditEvent], object] = lambda event: None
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
        """Calls a method of `Handlers`. Raises `NotStarted` if it is interrupted while the session has no host."""
        pending, timeout = pending or PendingCall(None), self._cluster.options.cluster_timeout
        for _ in range(_ATTEMPTS):
            host = await self.find(needs_room=needs_room, stopped=pending.stopped)
            request = Request(
                pending.id, self.session_id, self._ticket, handler, arguments, self.directory, self.durable, timeout
            )
            try:
                return await host.call(request, on_event, self.on_audit, is_large=is_large)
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
