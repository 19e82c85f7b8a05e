"""Untrusted code, in sandboxes across a Ray cluster."""

from typing import Any

from kernelexec.executors.managed import ManagedExecutor
from kernelexec.services.ray import RayService


class RayCodeExecutor(ManagedExecutor):
    """Runs each session in the built-in sandbox, on one of a Ray cluster's nodes.

    The cluster is the one at `address`, or else that of the caller's own `ray.init()`, or else the one at RAY_ADDRESS.
    None is ever started. It connects on its first call. Closing it leaves named sessions until their `ttl`.
    """

    def __init__(self, address: str | None = None, **options: Any) -> None:
        super().__init__(RayService(address), **options)
