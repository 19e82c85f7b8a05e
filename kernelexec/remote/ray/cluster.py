"""An executor's connection to the cluster: joining it, asking the directory, and calling hosts."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError, RayActorError, RayError

from kernelexec import background
from kernelexec.background import offload
from kernelexec.errors import KernelError, KernelExecError, OptionError, executor_is_closed
from kernelexec.models import AuditEvent
from kernelexec.remote.messages import Fault
from kernelexec.remote.ray import nodes
from kernelexec.remote.ray.directory import Directory
from kernelexec.remote.ray.messages import (
    ACTOR_OPTIONS,
    DIRECTORY_NAME,
    SILENCE_SECONDS,
    START_SECONDS,
    HostInfo,
    NodeRequest,
    NotHere,
    Placement,
    PlacementRequest,
    Setup,
    Update,
)
from kernelexec.remote.ray.options import AUTO, RayOptions, split_address
from kernelexec.remote.rpc import OnEvent

# How any HTTP/2 client opens a connection: the preface, then an empty SETTINGS frame.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS = 4

RETRY_SECONDS = 0.5

_joining = threading.Lock()
logger = logging.getLogger("kernelexec")


async def join(address: str | None, seconds: float) -> None:
    """Joins a cluster, in a thread that may be left behind, since nothing stops `ray.init` once it has begun."""
    try:
        await asyncio.wait_for(background.start_thread("ray", lambda: _join(address, seconds)), seconds + START_SECONDS)
    except TimeoutError:
        raise _unreachable(address, f"it did not take this driver within {START_SECONDS} s") from None


def require_joined() -> None:
    """Goes before each use of Ray, which would otherwise start a cluster of its own."""
    if not ray.is_initialized():
        raise KernelError("This process has left its Ray cluster: ray.shutdown() was called")


def _join(address: str | None, seconds: float) -> None:
    if address is None:
        require_joined()
        return
    if address != AUTO and not ray.is_initialized():
        _probe(address, seconds)
    with _joining:
        if not ray.is_initialized():
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:
                raise _unreachable(address, str(error)) from error
        elif address != AUTO and not _is_same(address, current := ray.get_runtime_context().gcs_address):
            raise OptionError(f"This process is a driver of the Ray cluster at {current}, so it cannot use {address}")


def _probe(address: str, seconds: float) -> None:
    """Checks that a Ray head answers.

    Given a wrong address, Ray tries for many minutes, and may then end the process.
    """
    try:
        with socket.create_connection(split_address(address), seconds) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            connection.sendall(_GREETING)
            header = connection.makefile("rb").read(4)
    except TimeoutError:
        raise _unreachable(address, f"it did not answer within cluster_timeout={seconds:g} s") from None
    except OSError as error:
        raise _unreachable(address, error.strerror or str(error)) from error
    if header[3:] != bytes([_SETTINGS]):
        raise _unreachable(address, "what listens there is not a Ray head")


def _is_same(given: str, current: str) -> bool:
    (host, port), (current_host, current_port) = split_address(given), split_address(current)
    addresses = {host}
    with contextlib.suppress(OSError):
        addresses = {str(info[4][0]) for info in socket.getaddrinfo(host, port)}
        # Ray puts the machine's own address in the place of loopback.
        if any(ipaddress.ip_address(each).is_loopback for each in addresses):
            addresses.add(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
    return port == current_port and current_host in addresses | {host}


def _unreachable(address: str | None, reason: str) -> KernelError:
    return KernelError(f"The Ray cluster at {address} cannot be reached: {reason}")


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

    async def call(
        self,
        request: NodeRequest,
        on_event: OnEvent | None,
        on_audit: Callable[[AuditEvent], object],
        *,
        is_large: bool,
    ) -> Any:
        """Starts a call and follows it to its end. That is one round trip, unless it streams, uses tools or is long."""
        update: Update = await self.ask("start", request, is_large=is_large)
        while True:
            for audited in update.audit:
                on_audit(audited)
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
        """Calls one of the host's methods, and never sends it twice."""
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
        """Returns if an unreachable node comes back, and raises if Ray finds it dead."""
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            require_joined()
            with contextlib.suppress(ActorUnavailableError):
                await self._actor.watch.remote(0)
                return

    async def _watch(self, timeout: float) -> None:
        """Notices a host's death at once, so that no cell is sent to a dead host and then reported as perhaps run."""
        while True:
            try:
                await self.ask("watch", timeout)
            except HostLost:
                return
            except KernelError:
                await asyncio.sleep(RETRY_SECONDS)


class Cluster:
    """An executor's connections to the directory and to each host that it has used."""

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
        require_joined()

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
            raise executor_is_closed()
        if info.name not in self._connections:
            self._connections[info.name] = HostConnection(
                info, self.options.cluster_timeout, lambda: self._connections.pop(info.name, None)
            )
        return self._connections[info.name]

    async def _ask(self, method: str, *arguments: object) -> Any:
        """Calls one of the directory's methods. Unlike a host, it can safely be asked again."""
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
                    await join(self._address, self.options.cluster_timeout)
                    self._directory = await self._find_directory()
            except KernelExecError as error:
                self._failure = error
                raise
            require_joined()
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
