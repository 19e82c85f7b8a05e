"""Which cluster to use, and how. Nothing here imports Ray."""

import os
import sys
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field

from kernelexec.errors import OptionError
from kernelexec.options import LateMemoryLimit, Seconds
from kernelexec.platforms.sandbox_options import SandboxOptions

AUTO = "auto"

_Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,200}$")]


class RayOptions(SandboxOptions):
    max_memory: LateMemoryLimit | None = 512  # type: ignore[assignment]
    namespace: _Name = "kernelexec"
    node_resource: _Name | None = None
    cluster_timeout: Annotated[Seconds, Field(ge=1)] = 30

    def model_post_init(self, context: Any) -> None:
        """Checks nothing, since mounts are the nodes' paths and are checked there."""


def choose_address(given: object) -> str | None:
    """Returns the cluster's address, or None for the cluster of the caller's own `ray.init()`."""
    if given is None:
        if "ray" in sys.modules and sys.modules["ray"] and sys.modules["ray"].is_initialized():
            return None
        if not (given := os.environ.get("RAY_ADDRESS", "").strip()):
            raise OptionError(
                "There is no Ray cluster to use, and none is ever started for you. "
                "Pass address=, set RAY_ADDRESS, or call ray.init() first."
            )
    if not isinstance(given, str):
        raise OptionError(f"Invalid address: it should be a string, not {type(given).__name__}")
    address = given.strip()
    if address != AUTO:
        split_address(address)
    return address


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.netloc == address and parts.hostname and parts.port and parts.username is None:
            parts.hostname.encode("idna")
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise OptionError(
        f"Invalid Ray address {address!r:.200}: it should be the head's HOST:PORT, such as 127.0.0.1:6379, or 'auto'"
    )
