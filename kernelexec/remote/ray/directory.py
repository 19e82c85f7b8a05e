"""The one named actor, on the head node, that gives each session one host."""

import asyncio
import contextlib
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator

import ray

from kernelexec import background
from kernelexec.errors import KernelError, KernelExecError, LimitError
from kernelexec.remote.messages import Fault
from kernelexec.remote.ray import hosted
from kernelexec.remote.ray.messages import SILENCE_SECONDS, HostInfo, Placement, PlacementRequest
from kernelexec.remote.ray.nodes import VERSION, ClusterNode
from kernelexec.remote.ray.registry import POLL_SECONDS, HostRecord, HostSupervisor, Registry, node_loss

_LEAST_IDLE_SECONDS = 5


class Directory:
    """Places sessions on hosts. It exits after `idle_seconds` with no host, no request and no loss to report.

    Errors are returned rather than raised, since Ray would wrap them in a class of its own.
    """

    def __init__(self, namespace: str, idle_seconds: float) -> None:
        self._idle_seconds = max(idle_seconds, _LEAST_IDLE_SECONDS)
        self._registry = Registry()
        self._supervisor = HostSupervisor(self._registry, namespace)
        self._placing: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._awaiting_a_host: Counter[str] = Counter()
        self._requests = 0
        self._needed_at = time.monotonic()
        self._actor = ray.get_runtime_context().current_actor
        self._recovery = background.start(self._supervisor.recover())
        background.start(self._exit_when_idle())

    async def version(self) -> str:
        """Returns kernelexec's version.

        Every release has this method, so that a driver can tell whether to call the others.
        """
        self._needed_at = time.monotonic()
        return VERSION

    async def hosts(self) -> list[HostInfo]:
        async with self._serving():
            return [host.info for host in self._registry.hosts.values()]

    async def place(self, request: PlacementRequest) -> Placement | Fault:
        async with self._serving(), self._placing.setdefault(request.session_id, asyncio.Lock()):
            try:
                host = await self._find(request.session_id) or await self._assign(request)
            except KernelExecError as error:
                return Fault.of(error)
            ticket = host.tickets[request.session_id]
            return Placement(
                host.info, ticket, [str(fault) for fault in self._faults(await self._nodes(request), request)]
            )

    async def prepare(self, request: PlacementRequest) -> list[HostInfo] | Fault:
        """Starts a host on every node that could be given a session."""
        async with self._serving():
            nodes = await self._nodes(request)
            await asyncio.gather(*(self._supervisor.start(node, request.setup, request.timeout) for node in nodes))
            hosts = [host.info for node in nodes if (host := self._supervisor.host_on(node, request.setup))]
            return hosts or Fault.of(next(iter(self._faults(nodes, request)), None) or _no_node(request))

    async def _find(self, session_id: str) -> HostRecord | None:
        deadline = time.monotonic() + SILENCE_SECONDS
        while (host := self._registry.host_of.get(session_id)) and not await self._supervisor.refresh(host):
            if session_id in self._registry.host_of and time.monotonic() > deadline:
                raise KernelError(
                    f"The session's node has not answered for {SILENCE_SECONDS} s, but Ray has it as alive"
                )
        return self._registry.host_of.get(session_id)

    async def _assign(self, request: PlacementRequest) -> HostRecord:
        timeout = request.timeout
        while True:
            nodes = await self._nodes(request)
            faults = self._faults(nodes, request)
            if faults and len(faults) == len(nodes):
                raise faults[0]
            host = self._registry.hosts.get(request.beside or "")
            if host and await self._admit(host, request):
                return host
            if node := self._choose(nodes, request):
                if (host := self._supervisor.host_on(node, request.setup)) is None:
                    await self._start_host(node, request)
                    host = self._supervisor.host_on(node, request.setup)
                    if host is None:
                        continue
            else:
                host = None
            began = time.monotonic()
            if host and await self._admit(host, request):
                return host
            if timeout <= 0:
                raise _no_room(request, len(nodes) - len(faults)) if nodes else _no_node(request)
            await asyncio.sleep(min(timeout, POLL_SECONDS / 10 if host else POLL_SECONDS))
            timeout -= time.monotonic() - began

    def _choose(self, nodes: list[ClusterNode], request: PlacementRequest) -> ClusterNode | None:
        """Returns the node with the most free memory for each of its sessions, the new one included.

        Unlike free memory alone, that share falls with each choice. So a burst spreads before any of it can be
        measured, and nodes that share one machine's memory fill evenly.
        """
        loads = Counter(self._awaiting_a_host)
        for each in self._registry.hosts.values():
            loads[each.info.node_id] += each.load
        ranks: list[tuple[tuple[bool, bool, float], ClusterNode]] = []
        for node in nodes:
            host, waiting = self._supervisor.host_on(node, request.setup), self._awaiting_a_host[node.id]
            limit = request.setup.options["max_sessions"]
            if host:
                free, room = host.status.free_megabytes, host.status.room - host.arriving - waiting
            else:
                free = node.megabytes
                room = min(hosted.room_in(free, request.setup.options["max_memory"]), limit) - waiting
            if (room > 0 or not request.needs_room) and (host or not self._supervisor.fault_of(node, request.setup)):
                # A host's own memory counts as one more session, which also keeps a light load on warm nodes.
                share = free / (loads[node.id] + 1 + (host is None))
                is_second_best = bool(host and host.load >= limit) if request.needs_room else host is None
                ranks.append(((bool(host and host.is_silent), is_second_best, -share), node))
        return min(ranks, key=lambda each: each[0])[1] if ranks else None

    async def _start_host(self, node: ClusterNode, request: PlacementRequest) -> None:
        self._awaiting_a_host[node.id] += 1
        try:
            await self._supervisor.start(node, request.setup, request.timeout)
        finally:
            self._awaiting_a_host -= Counter([node.id])

    async def _admit(self, host: HostRecord, request: PlacementRequest) -> bool:
        losses = self._registry.losses_of(request.session_id)
        if request.loss_was_told:
            losses = []
        elif request.dead_host and request.dead_host not in self._registry.dead_hosts:
            losses = [node_loss(request.setup)]
        host.arriving += 1
        try:
            reply = await self._supervisor.ask(
                host, lambda actor: actor.admit.remote(request.session_id, losses, request.needs_room, host.seen)
            )
        finally:
            host.arriving -= 1
        if reply is None or host.info.name not in self._registry.hosts:
            return False
        ticket, status = reply
        self._registry.update(host, status)
        if ticket is not None:
            self._registry.assign(request.session_id, host, ticket, is_one_off=request.is_one_off)
        return ticket is not None

    async def _nodes(self, request: PlacementRequest) -> list[ClusterNode]:
        return [node for node in await self._supervisor.nodes() if node.takes_sessions(request.node_resource)]

    def _faults(self, nodes: list[ClusterNode], request: PlacementRequest) -> list[KernelExecError]:
        hostless = (node for node in nodes if not self._supervisor.host_on(node, request.setup))
        return [fault for node in hostless if (fault := self._supervisor.fault_of(node, request.setup))]

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        self._requests += 1
        try:
            await asyncio.shield(self._recovery)
            yield
        finally:
            self._requests -= 1
            self._needed_at = time.monotonic()

    async def _exit_when_idle(self) -> None:
        await asyncio.wait([self._recovery])
        while self._requests or not self._registry.is_empty or time.monotonic() < self._needed_at + self._idle_seconds:
            await asyncio.sleep(POLL_SECONDS)
        # Blocking, so that no request can begin in between.
        ray.kill(self._actor)
        time.sleep(SILENCE_SECONDS)


def _no_node(request: PlacementRequest) -> LimitError:
    needed = f"the resource {request.node_resource!r}" if request.node_resource else "a CPU"
    return LimitError(f"The Ray cluster has no room for a session: none of its nodes has {needed}.")


def _no_room(request: PlacementRequest, nodes: int) -> LimitError:
    options = request.setup.options
    needed = hosted.reserve_for(options["max_memory"]) + hosted.SESSION_MEGABYTES
    where = f"each of its {nodes} usable nodes"
    return LimitError(
        f"The Ray cluster had no room for a session within {request.timeout:g} s: {where} has less than {needed:g} MB "
        f"free, or max_sessions={options['max_sessions']} busy sessions. Add a node, or close some sessions."
    )
