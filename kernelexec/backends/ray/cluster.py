"""An executor's connection to the cluster: the directory, and a host to each host that it has used."""

import asyncio
import logging
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from kernelexec.backends.ray import joining, nodes
from kernelexec.backends.ray.directory import Directory
from kernelexec.backends.ray.messages import (
    ACTOR_OPTIONS,
    DIRECTORY_NAME,
    START_SECONDS,
    HostInfo,
    Placement,
    PlacementRequest,
    Setup,
)
from kernelexec.backends.ray.options import RayOptions
from kernelexec.backends.ray.routing import RETRY_SECONDS, HostConnection
from kernelexec.backends.rpc import Fault
from kernelexec.errors import ClosedError, KernelError, KernelExecError

logger = logging.getLogger("kernelexec")


class Cluster:
    def __init__(self, address: str | None, options: RayOptions) -> None:
        self.options = options
        self.setup = Setup.of(options)
        self._address = address
        self._directory: Any = None
        self._connecting = asyncio.Lock()
        self._failure: KernelExecError | None = None
        self._connections: dict[str, HostConnection] = {}
        self._warned: set[str] = set()
        self._is_closed = False

    async def join(self) -> None:
        """Goes before any use of Ray that does not come through here."""
        if self._directory is None:
            await self._ask("version")
        joining.require_joined()

    async def place(self, session_id: str, **details: Any) -> tuple[HostConnection, int]:
        placement: Placement = await self._ask("place", self._placement_request(session_id, **details))
        for warning in set(placement.warnings) - self._warned:
            self._warned.add(warning)
            logger.warning("A node is left without sessions. %s", warning)
        return self._connection_to(placement.host), placement.ticket

    async def prepare(self) -> list[HostConnection]:
        return [self._connection_to(info) for info in await self._ask("prepare", self._placement_request(""))]

    async def hosts(self) -> list[HostInfo]:
        hosts: list[HostInfo] = await self._ask("hosts")
        return hosts

    def close(self) -> None:
        self._is_closed = True
        for host in self._connections.values():
            host.close()

    def _placement_request(self, session_id: str, **details: Any) -> PlacementRequest:
        return PlacementRequest(
            session_id, self.setup, self.options.node_resource, self.options.cluster_timeout, **details
        )

    def _connection_to(self, info: HostInfo) -> HostConnection:
        if self._is_closed:
            raise ClosedError("The executor or session manager is closed")
        if info.name not in self._connections:
            self._connections[info.name] = HostConnection(
                info, self.options.cluster_timeout, lambda: self._connections.pop(info.name, None)
            )
        return self._connections[info.name]

    async def _ask(self, method: str, *arguments: object) -> Any:
        """Unlike a host, the directory can safely be asked again."""
        seconds = 2 * (self.options.cluster_timeout + START_SECONDS)
        try:
            async with asyncio.timeout(seconds):
                while True:
                    directory = None
                    try:
                        directory = await self._connect()
                        reply = await getattr(directory, method).remote(*arguments)
                        break
                    except RayActorError:
                        if self._directory is directory:
                            self._directory = None
                        await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            raise KernelError(f"The Ray cluster's session directory did not answer within {seconds:g} s") from None
        except RayError as error:
            raise KernelError(f"The Ray cluster's session directory could not be asked: {error}") from error
        if isinstance(reply, Fault):
            raise reply.to_error()
        return reply

    async def _connect(self) -> Any:
        earlier = self._failure
        async with self._connecting:
            if self._failure and self._failure is not earlier:  # Or each waiting call would wait as long again.
                raise self._failure
            try:
                if self._directory is None:
                    await joining.join(self._address, self.options.cluster_timeout)
                    self._directory = await self._find_directory()
            except KernelExecError as error:
                self._failure = error
                raise
            joining.require_joined()
            return self._directory

    async def _find_directory(self) -> Any:
        namespace = self.options.namespace
        try:
            directory = await asyncio.to_thread(ray.get_actor, DIRECTORY_NAME, namespace)
        except ValueError:
            # On the head, whose loss is the cluster's end anyway.
            head = max(await asyncio.to_thread(nodes.living), key=lambda node: node.is_head)
            await nodes.require_kernelexec(head)
            options = ACTOR_OPTIONS | head.pinned | {"max_restarts": -1, "get_if_exists": True}
            actor: Any = ray.remote(Directory).options(name=DIRECTORY_NAME, namespace=namespace, **options)
            directory = await asyncio.to_thread(actor.remote, namespace, self.options.cluster_timeout)
        advice = "Use that version, or another namespace= until its sessions have ended."
        nodes.require_version(await directory.version.remote(), f"The Ray namespace {namespace!r}", advice)
        return directory
