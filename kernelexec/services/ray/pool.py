"""A namespace's sessions on one cluster."""

import asyncio
import atexit
import copy
import uuid
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ray.exceptions import ActorDiedError, RayError

from kernelexec import background
from kernelexec.backend.cell import Cell
from kernelexec.backend.seeds import Seed
from kernelexec.backend.service import ServicePool
from kernelexec.errors import KernelError
from kernelexec.languages import PYTHON, Language, canonical
from kernelexec.models import SessionInfo
from kernelexec.models.environment import ExecutionEnvironment
from kernelexec.services.ray.cluster import Cluster
from kernelexec.services.ray.link import HostLost, Link
from kernelexec.services.ray.messages import SILENCE_SECONDS, HostInfo
from kernelexec.services.ray.options import RayOptions
from kernelexec.services.ray.route import Route
from kernelexec.services.ray.seeds import Sender
from kernelexec.services.ray.session import RaySession
from kernelexec.sessions.handles import close_all

T = TypeVar("T")

_CLOSE_SECONDS = 10

# Again, since the latest runs first: Ray has just registered its own shutdown.
atexit.register(close_all)


class _Languages:
    """Those of any one node. For any thread but the engine's."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._found = {PYTHON: Language(PYTHON, worker="")}
        self._names: list[str] = []

    def get(self, language: str) -> Language:
        name = canonical(language)
        if name not in self._found:
            found, family = background.submit(_ask_any_host(self._cluster, "language", name)).result()
            self._found[name] = Language(found, worker="", family=family)
        return self._found[name]

    def names(self) -> list[str]:
        self._names = self._names or background.submit(_ask_any_host(self._cluster, "language_names")).result()
        return list(self._names)


class RayPool(ServicePool[RaySession]):
    options: RayOptions

    def __init__(self, address: str | None, options: RayOptions) -> None:
        super().__init__()
        self.options = options
        self._cluster = Cluster(address, options)
        self._seeds = Sender(self._cluster.join)
        self.languages = _Languages(self._cluster)

    def environment(self) -> ExecutionEnvironment:
        found: ExecutionEnvironment = background.submit(_ask_any_host(self._cluster, "environment")).result()
        return found

    def _make_session(self, session_id: str, *, durable: bool) -> RaySession:
        return RaySession(self._cluster, self._seeds, session_id, durable=durable)

    def _can_remake(self, session: RaySession) -> bool:
        return True

    async def use(
        self,
        session_id: str,
        operation: Callable[[RaySession], Awaitable[T]],
        directory: Path | None = None,
        *,
        durable: bool = True,
    ) -> T:
        async def in_directory(session: RaySession) -> T:
            session.route.directory = directory
            return await operation(session)

        return await super().use(session_id, in_directory, durable=durable)

    async def offer(self, session_id: str, seeds: Mapping[str, Seed], directory: Path | None) -> bool:
        return await self.use(session_id, lambda session: session.offer_if_it_exists(seeds), directory)

    async def interrupt(self, session_id: str, only: Cell | None = None) -> bool:
        if await super().interrupt(session_id, only):
            return True
        return only is None and bool(await self._route(session_id).inquire("interrupt"))  # Another driver's cell.

    async def exists(self, session_id: str) -> bool:
        return bool(await self._route(session_id).inquire("exists"))

    async def describe(self) -> list[SessionInfo]:
        saved = await _ask_any_host(self._cluster, "saved_sessions") if self.options.state_dir else []
        live = await asyncio.gather(*map(_sessions_on, await self._cluster.hosts()))
        return list({info.session_id: info for infos in (saved, *live) for info in infos}.values())

    async def warm_up(self) -> None:
        async def warm_up(link: Link) -> None:
            try:
                if error := await link.ask("warm_up"):
                    raise error
            except HostLost:
                raise KernelError("A node was lost while it was warming up") from None

        await asyncio.gather(*map(warm_up, await self._cluster.prepare()))

    async def fork(self, source_id: str, new_id: str) -> None:
        await self.use(source_id, lambda session: session.fork(new_id))

    async def hibernate(self, session_id: str) -> list[str]:
        return list(await self.use(session_id, lambda session: session.route.ask("hibernate", needs_room=False)) or ())

    async def release(self, session_id: str) -> None:
        if self.options.state_dir:
            await super().interrupt(session_id)
            await self.use(session_id, lambda session: session.route.ask("release", needs_room=False))
        else:
            await self.use_last(session_id, lambda session: session.route.inquire("release"))

    async def delete(self, session_id: str) -> bool:
        async def delete(session: RaySession) -> bool:
            # A host deletes a one-off session with its cell.
            return not session.route.durable or bool(await session.route.inquire("delete"))

        return await self.use_last(session_id, delete)

    async def close(self) -> None:
        """Stops this driver's cells. Named sessions stay on their nodes."""
        self.is_closed = True
        if endings := [background.start(self.forget(session_id)) for session_id in self.open_sessions]:
            await asyncio.wait(endings, timeout=_CLOSE_SECONDS)
        self._cluster.close()

    def _route(self, session_id: str) -> Route:
        """For a question that does not wait for the session's turn, and so must not disturb the call that has it."""
        entry = self._entries.get(session_id)
        return copy.copy(entry.session.route) if entry else Route(self._cluster, session_id)


async def _ask_any_host(cluster: Cluster, operation: str, *arguments: object) -> Any:
    return await Route(cluster, uuid.uuid4().hex, durable=False).inquire(operation, *arguments)


async def _sessions_on(host: HostInfo) -> list[SessionInfo]:
    """Not through a link, which would keep another executor's host from ending."""
    try:
        return list(await asyncio.wait_for(host.actor.sessions.remote(), SILENCE_SECONDS))
    except ActorDiedError:
        return []
    except (RayError, TimeoutError) as error:
        raise KernelError(f"Ray node {host.node_id[:8]} did not list its sessions: {error!r}") from error
