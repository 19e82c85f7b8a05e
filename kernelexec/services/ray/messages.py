"""What drivers, the directory and hosts say to each other.

Ray pickles these, so nothing in them is a sandbox's own work: its values are bytes in the data-only form, and its
results are models that a host has built from checked messages.
"""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelexec.errors import KernelExecError
from kernelexec.launchers.sandbox_options import SandboxOptions
from kernelexec.models import Event
from kernelexec.services.ray.options import RayOptions

DIRECTORY_NAME = "kernelexec-directory"
HOST_PREFIX = "kernelexec-host-"

START_SECONDS = 120
"""For an actor to start."""
SILENCE_SECONDS = 120
"""For a living actor to answer. Ray gives a node up for dead well within this."""

# With a retry or a restart, Ray could run a cell a second time.
ACTOR_OPTIONS: dict[str, Any] = {
    "lifetime": "detached",
    "max_restarts": 0,
    "max_task_retries": 0,
    "max_concurrency": 100_000,
    "num_cpus": 0,
    "enable_task_events": False,
}


def heartbeat(patience: float) -> float:
    """How long a host holds a request that has nothing to report yet."""
    return min(patience / 3, 20)


@dataclass(frozen=True)
class Setup:
    """The options that a host's engine is made with. A node has one host for each setup in use."""

    options: dict[str, Any] = field(repr=False)
    tools: list[dict[str, Any]]

    @classmethod
    def of(cls, options: RayOptions) -> "Setup":
        shared = SandboxOptions.model_fields.keys() - {"timeout", "tools"}
        return cls(
            options.model_dump(include=shared), [options.tools[name].describe() for name in sorted(options.tools)]
        )

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps([self.options, self.tools], default=str, sort_keys=True).encode()).hexdigest()

    def differences(self, other: "Setup") -> list[str]:
        names = [name for name, value in self.options.items() if other.options.get(name) != value]
        return names + ["tools"] * (self.tools != other.tools)


@dataclass(frozen=True)
class Wish:
    """A driver asks where a session is. One that is nowhere is given a host."""

    session_id: str
    setup: Setup
    node_resource: str | None
    patience: float
    durable: bool = True
    needs_room: bool = True
    """False for a request that starts no kernel."""
    beside: str | None = None
    """The only host that will do."""
    dead_host: str | None = None
    """Where the driver last had the session, in case the directory has restarted and does not know."""
    loss_was_told: bool = False


@dataclass(frozen=True)
class HostInfo:
    name: str
    node_id: str
    setup: Setup
    actor: Any


@dataclass(frozen=True)
class Placement:
    host: HostInfo
    ticket: int
    """A host serves only those who show the session's current ticket."""
    warnings: list[str]


@dataclass(frozen=True)
class Departure:
    """A session has left its host: deleted, expired, hibernated or never used."""

    number: int
    session_id: str
    ticket: int
    losses: list[str]
    """What its next result has to tell."""


@dataclass(frozen=True)
class Survey:
    free_megabytes: float
    room: int
    """How many more sessions could start now."""
    stopped: int
    """Sessions that have given up their kernels."""
    departures: list[Departure]


@dataclass(frozen=True)
class Request:
    call_id: str
    session_id: str
    ticket: int
    operation: str
    arguments: tuple[Any, ...]
    directory: Path | None
    durable: bool
    patience: float


@dataclass(frozen=True)
class CellOrder:
    code: str
    language: str
    timeout: float
    atomic: bool
    input_files: dict[str, bytes]
    env: dict[str, str]
    streams: bool
    stop_requested: bool
    abandoned: bool


@dataclass(frozen=True)
class Cargo:
    """An encoded value: its bytes, or for a large one a reference into the object store."""

    sha256: str
    content: Any


@dataclass(frozen=True)
class SeedOffer:
    digest: str
    forced: bool
    cargo: Cargo | None


@dataclass(frozen=True)
class ToolCall:
    number: int
    tool: str
    arguments: bytes


@dataclass(frozen=True)
class ToolAnswer:
    number: int
    result: bytes = b""
    raised: dict[str, Any] | None = None


@dataclass(frozen=True)
class Update:
    """What a call has done since its last update."""

    news: list[Event | ToolCall]
    is_done: bool = False
    value: Any = None
    error: Exception | None = None
    """Returned rather than raised, since Ray would wrap it in a class of its own."""


class NotHere(Exception):
    """The session is not on this host, and nothing was done."""


class MissingSeeds(Exception):
    """Nothing was done. The arguments name the seeds whose values have to come along."""


def for_the_driver(error: Exception) -> Exception:
    if isinstance(error, KernelExecError | NotHere | MissingSeeds):
        return error
    return KernelExecError(f"The session's node met an unexpected {type(error).__name__}: {error}")
