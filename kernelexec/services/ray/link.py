"""A driver's line to one host."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError, RayError

from kernelexec import background
from kernelexec.background import offload
from kernelexec.errors import KernelError
from kernelexec.models import Event
from kernelexec.services.ray.joining import require_joined
from kernelexec.services.ray.messages import SILENCE_SECONDS, HostInfo, Request, ToolCall, Update

RETRY_SECONDS = 0.5

OnNews = Callable[[Event | ToolCall], None]


class HostLost(Exception):
    """Whatever was asked may have been done, wholly or in part."""


class Link:
    def __init__(self, info: HostInfo, patience: float, on_death: Callable[[], object]) -> None:
        self.name = info.name
        self.setup = info.setup
        self.is_dead = False
        self._actor = info.actor
        self._node = info.node_id[:8]
        self._on_death = on_death
        self._watching = background.start(self._watch(patience))

    async def call(self, request: Request, on_news: OnNews | None, *, is_large: bool) -> Any:
        """One round trip, unless the call streams, uses tools or takes long."""
        update: Update = await self.ask("start", request, is_large=is_large)
        while True:
            if on_news:
                for item in update.news:
                    on_news(item)
            if update.error:
                raise update.error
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
                    await self._await_verdict()
                    raise
        except ActorDiedError:
            self.is_dead = True
            self._on_death()
            raise HostLost from None
        except TimeoutError:
            problem = f"did not answer for {SILENCE_SECONDS} s"
        except RayError as error:
            problem = f"could not be asked ({error})"
        raise KernelError(f"Ray node {self._node} {problem}. The call may have taken effect, and is not sent again.")

    def close(self) -> None:
        self._watching.cancel()

    async def _await_verdict(self) -> None:
        """A dying node is first only out of reach. Returns if it comes back, and raises if it is dead."""
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            require_joined()
            with contextlib.suppress(ActorUnavailableError):
                await self._actor.watch.remote(0)
                return

    async def _watch(self, patience: float) -> None:
        """So that a cell is not sent to a host that died while idle, and then reported as perhaps run."""
        while True:
            try:
                await self.ask("watch", patience)
            except HostLost:
                return
            except KernelError:
                await asyncio.sleep(RETRY_SECONDS)
