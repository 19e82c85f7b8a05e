"""The way to one session. The directory is asked only when the remembered host no longer has it."""

import asyncio
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelexec import background
from kernelexec.errors import KernelError
from kernelexec.services.ray.cluster import Cluster
from kernelexec.services.ray.link import HostLost, Link, OnNews
from kernelexec.services.ray.messages import NotHere, Request

_ATTEMPTS = 10


class Withdrawn(Exception):
    """The call was stopped before it was sent."""


class Route:
    def __init__(self, cluster: Cluster, session_id: str, *, durable: bool = True) -> None:
        self.session_id = session_id
        self.durable = durable
        self.directory: Path | None = None
        self.link: Link | None = None
        self.loss_was_told = False
        self._cluster = cluster
        self._ticket = 0

    async def ask(self, operation: str, *arguments: object, needs_room: bool = True, is_large: bool = False) -> Any:
        try:
            return await self.call(operation, lambda: arguments, needs_room=needs_room, is_large=is_large)
        except HostLost:
            raise KernelError("The session's node was lost during the call, which is not sent again") from None

    async def inquire(self, operation: str, *arguments: object) -> Any:
        """For what starts no kernel, and can be asked again of the next host."""
        try:
            return await self.call(operation, lambda: arguments, needs_room=False)
        except HostLost:
            return await self.ask(operation, *arguments, needs_room=False)

    async def call(
        self,
        operation: str,
        arguments: Callable[[], tuple[object, ...]],
        *,
        call_id: str | None = None,
        on_news: OnNews | None = None,
        stopped: asyncio.Future[None] | None = None,
        needs_room: bool = True,
        is_large: bool = False,
    ) -> Any:
        """Raises `Withdrawn` if it is `stopped` while the session has no host."""
        call_id, patience = call_id or secrets.token_hex(12), self._cluster.options.cluster_timeout
        for _ in range(_ATTEMPTS):
            link = await self.find(needs_room=needs_room, stopped=stopped)
            request = Request(
                call_id, self.session_id, self._ticket, operation, arguments(), self.directory, self.durable, patience
            )
            try:
                return await link.call(request, on_news, is_large=is_large)
            except NotHere:
                self.link = None
        raise KernelError(f"Session {self.session_id!r} keeps leaving its node before a call can reach it")

    async def find(self, *, needs_room: bool = True, stopped: asyncio.Future[None] | None = None) -> Link:
        if self.link and not self.link.is_dead:
            return self.link
        if stopped and stopped.done():
            raise Withdrawn
        placing = background.start(
            self._cluster.place(
                self.session_id,
                durable=self.durable,
                needs_room=needs_room,
                dead_host=self.link.name if self.link else None,
                loss_was_told=self.loss_was_told,
            )
        )
        if stopped:
            either: list[asyncio.Future[Any]] = [placing, stopped]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if placing.cancel():
                raise Withdrawn
        link, self._ticket = await placing
        self.link, self.loss_was_told = link, False
        return link
