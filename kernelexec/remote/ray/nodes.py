"""The cluster's nodes, and starting our actors on them."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelexec.errors import KernelStartError
from kernelexec.kernel.limits.budget import MEGABYTE
from kernelexec.remote.ray.host import Host
from kernelexec.remote.ray.messages import ACTOR_OPTIONS, HOST_PREFIX, START_SECONDS, Setup

T = TypeVar("T")

VERSION = metadata.version("kernelexec")

_HEAD = "node:__internal_head__"


@dataclass(frozen=True)
class ClusterNode:
    id: str
    address: str
    resources: dict[str, float]

    def __str__(self) -> str:
        return f"{self.address} ({self.id[:8]})"

    @property
    def is_head(self) -> bool:
        return _HEAD in self.resources

    @property
    def megabytes(self) -> float:
        return self.resources.get("memory", 0) / MEGABYTE

    @property
    def pinned(self) -> dict[str, Any]:
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False)}

    def takes_sessions(self, resource: str | None) -> bool:
        """Tells whether the node may be given sessions.

        Giving a node no CPUs is Ray's usual way to keep work off it.
        """
        return self.resources.get(resource or "CPU", 0) > 0


def living() -> list[ClusterNode]:
    """Blocks."""
    rows = ray.nodes()  # type: ignore[no-untyped-call]
    return [ClusterNode(row["NodeID"], row["NodeManagerAddress"], row["Resources"]) for row in rows if row["Alive"]]


async def require_kernelexec(node: ClusterNode) -> None:
    def installed_version() -> str:
        """Returns the node's version. It is nested so that Ray sends its code, since the node may lack this module."""
        import importlib.metadata

        try:
            importlib.import_module("kernelexec")
            return importlib.metadata.version("kernelexec")
        except Exception as error:
            return f"!{type(error).__name__}: {error}"

    task = ray.remote(installed_version).options(num_cpus=0, max_retries=0, **node.pinned)
    found = await starting(node, task.remote)
    if found.startswith("!"):
        raise KernelStartError(f"Ray node {node} cannot import kernelexec ({found[1:]}). Install {VERSION} there.")
    require_version(found, f"Ray node {node}", "Install the same version on every node.")


def require_version(found: str, where: str, advice: str) -> None:
    if found != VERSION:
        raise KernelStartError(f"{where} has kernelexec {found}, and the driver has {VERSION}. {advice}")


async def start_host(node: ClusterNode, namespace: str, setup: Setup, idle_seconds: float) -> tuple[str, Any]:
    await require_kernelexec(node)
    name = HOST_PREFIX + secrets.token_hex(8)
    actor: Any = ray.remote(Host).options(name=name, namespace=namespace, **ACTOR_OPTIONS, **node.pinned)
    return name, await asyncio.to_thread(actor.remote, setup, node.megabytes, idle_seconds)


async def starting(node: ClusterNode, submit: Callable[[], Awaitable[T]]) -> T:
    """Awaits a task or an actor's first call, which has to wait for a new worker process."""
    try:
        async with asyncio.timeout(START_SECONDS):
            return await (await asyncio.to_thread(submit))
    except TimeoutError:
        raise KernelStartError(f"Ray node {node} did not start a worker within {START_SECONDS} s") from None
    except RayError as error:
        raise KernelStartError(f"Ray node {node} could not start a worker: {error}") from None
