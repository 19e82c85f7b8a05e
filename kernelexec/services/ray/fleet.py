"""The directory's hosts: starting them, finding them again after its own restart, and hearing of their deaths."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from kernelexec.errors import KernelExecError, KernelStartError
from kernelexec.services.ray import nodes
from kernelexec.services.ray.messages import HOST_PREFIX, SILENCE_SECONDS, HostInfo, Setup
from kernelexec.services.ray.nodes import Node
from kernelexec.services.ray.register import Record, Register

SURVEY_SECONDS = 1.0
_NODES_SECONDS = 1
_FAULT_SECONDS = 30


class Fleet:
    def __init__(self, register: Register, namespace: str) -> None:
        self._namespace = namespace
        self._register = register
        self._hosts: dict[tuple[str, str], Record] = {}
        self._starts: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._faults: dict[tuple[str, str], tuple[KernelExecError, float]] = {}
        self._nodes: tuple[asyncio.Task[list[Node]], float] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    async def recover(self) -> None:
        """Waits for every host however long it takes: to pass one over could put its sessions in two places."""

        async def recover(name: str) -> None:
            with contextlib.suppress(ValueError, ActorDiedError):  # It has just ended.
                actor = await asyncio.to_thread(ray.get_actor, name, self._namespace)
                while True:
                    try:
                        return self._adopt(name, actor, await actor.introduce.remote())
                    except ray.exceptions.ActorUnavailableError:
                        await asyncio.sleep(SURVEY_SECONDS)

        actors: list[Any] = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
        names = [each["name"] for each in actors if each["namespace"] == self._namespace]
        await asyncio.gather(*(recover(name) for name in names if name.startswith(HOST_PREFIX)))

    async def nodes(self) -> list[Node]:
        if not self._nodes or (self._nodes[0].done() and time.monotonic() > self._nodes[1]):
            self._nodes = self.spawn(asyncio.to_thread(nodes.living)), time.monotonic() + _NODES_SECONDS
        return await asyncio.shield(self._nodes[0])

    def host_on(self, node: Node, setup: Setup) -> Record | None:
        return self._hosts.get((node.id, setup.key))

    def fault_of(self, node: Node, setup: Setup) -> KernelExecError | None:
        """Why a host lately failed to start there."""
        fault, until = self._faults.get((node.id, setup.key), (None, 0))
        return fault if time.monotonic() < until else None

    async def start(self, node: Node, setup: Setup, linger: float) -> None:
        """Afterwards the node has a host or a fault."""
        key = node.id, setup.key
        if key not in self._hosts:
            if key not in self._starts:
                self._starts[key] = self.spawn(self._start(node, setup, linger))
            await asyncio.shield(self._starts[key])

    async def ask(self, host: Record, submit: Callable[[Any], Any]) -> Any | None:
        """None if the host is dead or out of reach."""
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                return await submit(host.info.actor)
        except ActorDiedError:
            self._register.bury(host)
            self._hosts = {key: each for key, each in self._hosts.items() if each is not host}
        except (RayError, TimeoutError):
            await asyncio.sleep(SURVEY_SECONDS)
        return None

    async def refresh(self, host: Record) -> bool:
        if survey := await self.ask(host, lambda actor: actor.survey.remote(host.seen)):
            self._register.update(host, survey)
        return survey is not None

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _start(self, node: Node, setup: Setup, linger: float) -> None:
        actor = None
        try:
            name, actor = await nodes.start_host(node, self._namespace, setup, linger)
            introduction = await nodes.starting(node, actor.introduce.remote)
            if isinstance(introduction, KernelExecError):
                raise type(introduction)(f"On Ray node {node}: {introduction}")
            self._adopt(name, actor, introduction)
        except (KernelExecError, RayError) as error:
            fault = error if isinstance(error, KernelExecError) else KernelStartError(f"On Ray node {node}: {error}")
            now = time.monotonic()
            self._faults = {key: each for key, each in self._faults.items() if each[1] > now}
            self._faults[node.id, setup.key] = fault, now + min(linger, _FAULT_SECONDS)
            if actor:
                await asyncio.to_thread(ray.kill, actor)
        finally:
            del self._starts[node.id, setup.key]

    def _adopt(self, name: str, actor: Any, introduction: Any) -> None:
        if isinstance(introduction, KernelExecError):
            return
        node_id, setup, tenants, survey = introduction
        host = Record(HostInfo(name, node_id, setup, actor), survey)
        self._register.hosts[name] = self._hosts[node_id, setup.key] = host
        for tenant in tenants:
            # One that has had no call may be a dead directory's last act, of which no driver heard.
            if tenant.expected_until is None or tenant.session_id not in self._register.homes:
                self._register.settle(tenant.session_id, host, tenant.ticket)
        self.spawn(self._follow(host))

    async def _follow(self, host: Record) -> None:
        while host.info.name in self._register.hosts:
            await self.refresh(host)
            await asyncio.sleep(SURVEY_SECONDS)
