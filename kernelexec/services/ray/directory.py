"""The one named actor, on the head node, that gives each session one host."""

import asyncio
import contextlib
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator

import ray

from kernelexec.errors import KernelError, KernelExecError, LimitError
from kernelexec.services.ray import memory
from kernelexec.services.ray.fleet import SURVEY_SECONDS, Fleet
from kernelexec.services.ray.messages import SILENCE_SECONDS, HostInfo, Placement, Wish
from kernelexec.services.ray.nodes import VERSION, Node
from kernelexec.services.ray.register import Record, Register, node_loss

_LEAST_LINGER_SECONDS = 5


class Directory:
    """It ends once it has had no host, no request and no loss to tell of for `linger` seconds.

    Errors are returned rather than raised, since Ray would wrap them in a class of its own.
    """

    def __init__(self, namespace: str, linger: float) -> None:
        self._linger = max(linger, _LEAST_LINGER_SECONDS)
        self._register = Register()
        self._fleet = Fleet(self._register, namespace)
        self._placing: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._awaiting_a_host: Counter[str] = Counter()
        self._requests = 0
        self._needed_at = time.monotonic()
        self._actor = ray.get_runtime_context().current_actor
        self._recovery = self._fleet.spawn(self._fleet.recover())
        self._fleet.spawn(self._retire_when_unneeded())

    async def version(self) -> str:
        """Every version has this method, so that any driver can tell whether it may call the others."""
        self._needed_at = time.monotonic()
        return VERSION

    async def hosts(self) -> list[HostInfo]:
        async with self._serving():
            return [host.info for host in self._register.hosts.values()]

    async def place(self, wish: Wish) -> Placement | KernelExecError:
        async with self._serving(), self._placing.setdefault(wish.session_id, asyncio.Lock()):
            try:
                host = await self._find(wish.session_id) or await self._settle(wish)
            except KernelExecError as error:
                return error
            ticket = host.tickets[wish.session_id]
            return Placement(host.info, ticket, [str(fault) for fault in self._faults(await self._nodes(wish), wish)])

    async def prepare(self, wish: Wish) -> list[HostInfo] | KernelExecError:
        """Starts a host on every node that could be given a session."""
        async with self._serving():
            nodes = await self._nodes(wish)
            await asyncio.gather(*(self._fleet.start(node, wish.setup, wish.patience) for node in nodes))
            hosts = [host.info for node in nodes if (host := self._fleet.host_on(node, wish.setup))]
            return hosts or next(iter(self._faults(nodes, wish)), None) or _no_node(wish)

    async def _find(self, session_id: str) -> Record | None:
        deadline = time.monotonic() + SILENCE_SECONDS
        while (host := self._register.homes.get(session_id)) and not await self._fleet.refresh(host):
            if session_id in self._register.homes and time.monotonic() > deadline:
                raise KernelError(
                    f"The session's node has not answered for {SILENCE_SECONDS} s, but Ray has it as alive"
                )
        return self._register.homes.get(session_id)

    async def _settle(self, wish: Wish) -> Record:
        patience = wish.patience
        while True:
            nodes = await self._nodes(wish)
            faults = self._faults(nodes, wish)
            if faults and len(faults) == len(nodes):
                raise faults[0]
            if wish.beside:
                host = self._register.hosts.get(wish.beside)
                if host is None:
                    raise KernelError("The session's node was lost, so the session was not forked")
            elif node := self._choose(nodes, wish):
                if (host := self._fleet.host_on(node, wish.setup)) is None:
                    await self._start_host(node, wish)
                    host = self._fleet.host_on(node, wish.setup)
                    if host is None:
                        continue
            else:
                host = None
            began = time.monotonic()
            if host and await self._admit(host, wish):
                return host
            if patience <= 0:
                raise _no_room(wish, len(nodes) - len(faults)) if nodes else _no_node(wish)
            await asyncio.sleep(min(patience, SURVEY_SECONDS / 10 if host else SURVEY_SECONDS))
            patience -= time.monotonic() - began

    def _choose(self, nodes: list[Node], wish: Wish) -> Node | None:
        """The node with the most free memory for each of its sessions, the new one included.

        Unlike free memory alone, that share falls with each choice. So a burst spreads before any of it can be
        measured, and nodes that share one machine's memory fill evenly.
        """
        loads = Counter(self._awaiting_a_host)
        for each in self._register.hosts.values():
            loads[each.info.node_id] += each.load
        ranks: list[tuple[tuple[bool, bool, float], Node]] = []
        for node in nodes:
            host, waiting = self._fleet.host_on(node, wish.setup), self._awaiting_a_host[node.id]
            limit = wish.setup.options["max_sessions"]
            if host:
                free, room = host.survey.free_megabytes, host.survey.room - host.arriving - waiting
            else:
                free = node.megabytes
                room = min(memory.room_in(free, wish.setup.options["max_memory"]), limit) - waiting
            if (room > 0 or not wish.needs_room) and (host or not self._fleet.fault_of(node, wish.setup)):
                # A host's own memory counts as one more session, which also keeps a light load on warm nodes.
                share = free / (loads[node.id] + 1 + (host is None))
                is_second_best = bool(host and host.load >= limit) if wish.needs_room else host is None
                ranks.append(((bool(host and host.is_silent), is_second_best, -share), node))
        return min(ranks, key=lambda each: each[0])[1] if ranks else None

    async def _start_host(self, node: Node, wish: Wish) -> None:
        self._awaiting_a_host[node.id] += 1
        try:
            await self._fleet.start(node, wish.setup, wish.patience)
        finally:
            self._awaiting_a_host -= Counter([node.id])

    async def _admit(self, host: Record, wish: Wish) -> bool:
        losses = self._register.losses_of(wish.session_id)
        if wish.loss_was_told:
            losses = []
        elif wish.dead_host and wish.dead_host not in self._register.buried:
            losses = [node_loss(wish.setup)]
        host.arriving += 1
        try:
            reply = await self._fleet.ask(
                host, lambda actor: actor.admit.remote(wish.session_id, losses, wish.needs_room, host.seen)
            )
        finally:
            host.arriving -= 1
        if reply is None or host.info.name not in self._register.hosts:
            return False
        ticket, survey = reply
        self._register.update(host, survey)
        if ticket is not None:
            self._register.settle(wish.session_id, host, ticket, durable=wish.durable)
        return ticket is not None

    async def _nodes(self, wish: Wish) -> list[Node]:
        return [node for node in await self._fleet.nodes() if node.takes_sessions(wish.node_resource)]

    def _faults(self, nodes: list[Node], wish: Wish) -> list[KernelExecError]:
        hostless = (node for node in nodes if not self._fleet.host_on(node, wish.setup))
        return [fault for node in hostless if (fault := self._fleet.fault_of(node, wish.setup))]

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        self._requests += 1
        try:
            await asyncio.shield(self._recovery)
            yield
        finally:
            self._requests -= 1
            self._needed_at = time.monotonic()

    async def _retire_when_unneeded(self) -> None:
        await asyncio.wait([self._recovery])
        while self._requests or not self._register.is_empty or time.monotonic() < self._needed_at + self._linger:
            await asyncio.sleep(SURVEY_SECONDS)
        # Blocking, so that no request can begin in between.
        ray.kill(self._actor)
        time.sleep(SILENCE_SECONDS)


def _no_node(wish: Wish) -> LimitError:
    needed = f"the resource {wish.node_resource!r}" if wish.node_resource else "a CPU"
    return LimitError(f"The Ray cluster has no room for a session: none of its nodes has {needed}.")


def _no_room(wish: Wish, nodes: int) -> LimitError:
    options = wish.setup.options
    needed = (options["max_memory"] or 0) + memory.SESSION_MEGABYTES
    where = "the node of the session to be forked" if wish.beside else f"each of its {nodes} usable nodes"
    return LimitError(
        f"The Ray cluster had no room for a session within {wish.patience:g} s: {where} has less than {needed:g} MB "
        f"free, or max_sessions={options['max_sessions']} busy sessions. Add a node, or close some sessions."
    )
