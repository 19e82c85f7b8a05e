"""The directory's record of its hosts and their sessions, and the supervision of those hosts."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from kernelexec import background
from kernelexec.errors import KernelExecError, KernelStartError
from kernelexec.remote.ray import nodes
from kernelexec.remote.ray.messages import HOST_PREFIX, SILENCE_SECONDS, HostInfo, HostStatus, Setup
from kernelexec.remote.ray.nodes import ClusterNode

_REMEMBERED = 100_000
_STALE_SECONDS = 10
POLL_SECONDS = 1.0
_NODES_SECONDS = 1
_FAULT_SECONDS = 30


@dataclass(eq=False)
class HostRecord:
    """The directory's record of one host."""

    info: HostInfo
    status: HostStatus
    tickets: dict[str, int] = field(default_factory=dict)
    one_offs: set[str] = field(default_factory=set)
    arriving: int = 0
    """The host has been asked to admit this many sessions, and has yet to answer."""
    seen: int = 0
    heard_at: float = field(default_factory=time.monotonic)

    @property
    def load(self) -> int:
        return max(0, len(self.tickets) - self.status.stopped) + self.arriving

    @property
    def is_silent(self) -> bool:
        return time.monotonic() > self.heard_at + _STALE_SECONDS


class Registry:
    def __init__(self) -> None:
        self.hosts: dict[str, HostRecord] = {}
        self.host_of: dict[str, HostRecord] = {}
        self.dead_hosts: dict[str, None] = {}
        self._losses: dict[str, list[str]] = {}
        self._losses_matter_until = -math.inf

    @property
    def is_empty(self) -> bool:
        return not (self.hosts or (self._losses and time.monotonic() < self._losses_matter_until))

    def assign(self, session_id: str, host: HostRecord, ticket: int, *, is_one_off: bool = False) -> None:
        if earlier := self.host_of.get(session_id):
            del earlier.tickets[session_id]
        self.host_of[session_id], host.tickets[session_id] = host, ticket
        self._losses.pop(session_id, None)
        if is_one_off:
            host.one_offs.add(session_id)

    def update(self, host: HostRecord, status: HostStatus) -> None:
        host.status, host.heard_at = status, time.monotonic()
        for each in status.exits:
            host.seen = max(host.seen, each.number)
            if host.tickets.get(each.session_id) == each.ticket:
                self._remove(each.session_id, host, each.losses)

    def mark_dead(self, host: HostRecord) -> None:
        self.hosts.pop(host.info.name, None)
        self.dead_hosts[host.info.name] = None
        _trim(self.dead_hosts)
        for session_id in list(host.tickets):
            self._remove(session_id, host, [node_loss(host.info.setup)])

    def losses_of(self, session_id: str) -> list[str]:
        return self._losses.get(session_id, [])

    def _remove(self, session_id: str, host: HostRecord, losses: list[str]) -> None:
        del self.host_of[session_id], host.tickets[session_id]
        if losses and session_id not in host.one_offs:
            self._losses[session_id] = losses
            _trim(self._losses)
            until = time.monotonic() + host.info.setup.options["ttl"]
            self._losses_matter_until = max(self._losses_matter_until, until)
        host.one_offs.discard(session_id)


def node_loss(setup: Setup) -> str:
    if setup.options["state_dir"]:
        return "The session's node was lost. The session goes on from its last autosave, on another node."
    return "The session's node was lost, and with it the session's variables and files. The session starts afresh."


def _trim(oldest_first: dict[str, None] | dict[str, list[str]]) -> None:
    if len(oldest_first) > _REMEMBERED:
        del oldest_first[next(iter(oldest_first))]


class HostSupervisor:
    def __init__(self, registry: Registry, namespace: str) -> None:
        self._namespace = namespace
        self._registry = registry
        self._hosts: dict[tuple[str, str], HostRecord] = {}
        self._starts: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._faults: dict[tuple[str, str], tuple[KernelExecError, float]] = {}
        self._nodes: tuple[asyncio.Task[list[ClusterNode]], float] | None = None

    async def recover(self) -> None:
        """Waits for every host however long it takes: to pass one over could put its sessions in two places."""

        async def recover(name: str) -> None:
            with contextlib.suppress(ValueError, ActorDiedError):  # It has just ended.
                actor = await asyncio.to_thread(ray.get_actor, name, self._namespace)
                while True:
                    try:
                        return self._adopt(name, actor, await actor.describe.remote())
                    except ray.exceptions.ActorUnavailableError:
                        await asyncio.sleep(POLL_SECONDS)

        actors: list[Any] = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
        names = [each["name"] for each in actors if each["namespace"] == self._namespace]
        await asyncio.gather(*(recover(name) for name in names if name.startswith(HOST_PREFIX)))

    async def nodes(self) -> list[ClusterNode]:
        if not self._nodes or (self._nodes[0].done() and time.monotonic() > self._nodes[1]):
            self._nodes = background.start(asyncio.to_thread(nodes.living)), time.monotonic() + _NODES_SECONDS
        return await asyncio.shield(self._nodes[0])

    def host_on(self, node: ClusterNode, setup: Setup) -> HostRecord | None:
        return self._hosts.get((node.id, setup.key))

    def fault_of(self, node: ClusterNode, setup: Setup) -> KernelExecError | None:
        """Returns why a host lately failed to start there."""
        fault, until = self._faults.get((node.id, setup.key), (None, 0))
        return fault if time.monotonic() < until else None

    async def start(self, node: ClusterNode, setup: Setup, idle_seconds: float) -> None:
        """Afterwards the node has a host or a fault."""
        key = node.id, setup.key
        if key not in self._hosts:
            if key not in self._starts:
                self._starts[key] = background.start(self._start(node, setup, idle_seconds))
            await asyncio.shield(self._starts[key])

    async def ask(self, host: HostRecord, submit: Callable[[Any], Any]) -> Any | None:
        """Returns a host's answer, or None if it is dead or out of reach."""
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                return await submit(host.info.actor)
        except ActorDiedError:
            self._registry.mark_dead(host)
            self._hosts = {key: each for key, each in self._hosts.items() if each is not host}
        except (RayError, TimeoutError):
            await asyncio.sleep(POLL_SECONDS)
        return None

    async def refresh(self, host: HostRecord) -> bool:
        if status := await self.ask(host, lambda actor: actor.status.remote(host.seen)):
            self._registry.update(host, status)
        return status is not None

    async def _start(self, node: ClusterNode, setup: Setup, idle_seconds: float) -> None:
        actor = None
        try:
            name, actor = await nodes.start_host(node, self._namespace, setup, idle_seconds)
            description = await nodes.starting(node, actor.describe.remote)
            if isinstance(description, KernelExecError):
                raise type(description)(f"On Ray node {node}: {description}")
            self._adopt(name, actor, description)
        except (KernelExecError, RayError) as error:
            fault = error if isinstance(error, KernelExecError) else KernelStartError(f"On Ray node {node}: {error}")
            now = time.monotonic()
            self._faults = {key: each for key, each in self._faults.items() if each[1] > now}
            self._faults[node.id, setup.key] = fault, now + min(idle_seconds, _FAULT_SECONDS)
            if actor:
                await asyncio.to_thread(ray.kill, actor)
        finally:
            del self._starts[node.id, setup.key]

    def _adopt(self, name: str, actor: Any, description: Any) -> None:
        if isinstance(description, KernelExecError):
            return
        node_id, setup, sessions, status = description
        host = HostRecord(HostInfo(name, node_id, setup, actor), status)
        self._registry.hosts[name] = self._hosts[node_id, setup.key] = host
        for hosted in sessions:
            # One that has had no call may be a dead directory's last act, of which no driver heard.
            if hosted.expected_until is None or hosted.session_id not in self._registry.host_of:
                self._registry.assign(hosted.session_id, host, hosted.ticket)
        background.start(self._follow(host))

    async def _follow(self, host: HostRecord) -> None:
        while host.info.name in self._registry.hosts:
            await self.refresh(host)
            await asyncio.sleep(POLL_SECONDS)
