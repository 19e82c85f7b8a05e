"""What drivers, the directory and hosts say to each other.

Ray pickles these, so nothing in them is a sandbox's own work: its values are bytes in the data-only form, and its
results are models that a host has built from checked messages.
"""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kernelexec.backends.targets import Target
from kernelexec.errors import KernelExecError
from kernelexec.models import AuditEvent, Event
from kernelexec.models.jobs import ToolCall
from kernelexec.network.secrets import Secret, to_json
from kernelexec.platforms.sandbox_options import SandboxOptions
from kernelexec.remote.messages import Fault
from kernelexec.remote.ray.options import RayOptions

DIRECTORY_NAME = "kernelexec-directory"
HOST_PREFIX = "kernelexec-host-"

START_SECONDS = 120
"""An actor has this long to start."""
SILENCE_SECONDS = 120
"""A living actor has this long to answer. Ray gives a node up for dead well within it."""

# With a retry or a restart, Ray could run a cell a second time.
ACTOR_OPTIONS: dict[str, Any] = {
    "lifetime": "detached",
    "max_restarts": 0,
    "max_task_retries": 0,
    "max_concurrency": 100_000,
    "num_cpus": 0,
    "enable_task_events": False,
}


def poll_seconds(timeout: float) -> float:
    """Returns how long a host holds a request that has nothing to report yet."""
    return min(timeout / 3, 20)


@dataclass(frozen=True)
class Setup:
    """The options that a host's pool is made with. A node has one host for each setup in use."""

    options: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, options: RayOptions) -> "Setup":
        return cls(options.model_dump(include=SandboxOptions.model_fields.keys() - {"timeout", "tools", "on_audit"}))

    @cached_property
    def key(self) -> str:
        def describe(value: object) -> object:
            return to_json(value) if isinstance(value, Secret) else str(value)

        return hashlib.sha256(json.dumps(self.options, default=describe, sort_keys=True).encode()).hexdigest()

    def differences(self, other: "Setup") -> list[str]:
        return [name for name, value in self.options.items() if other.options.get(name) != value]


@dataclass(frozen=True)
class PlacementRequest:
    """A driver asks where a session is. One that is nowhere is given a host."""

    session_id: str
    setup: Setup
    node_resource: str | None
    timeout: float
    is_one_off: bool = False
    needs_room: bool = True
    """This is false for a request that starts no kernel."""
    beside: str | None = None
    """If this names a host, the session goes there if it has room."""
    dead_host: str | None = None
    """This is where the driver last had the session, in case the directory has restarted and does not know."""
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
class SessionExit:
    """A session has left its host: deleted, expired, hibernated or never used."""

    number: int
    session_id: str
    ticket: int
    losses: list[str]
    """The session's next result has to give these notices."""


@dataclass(frozen=True)
class HostStatus:
    free_megabytes: float
    room: int
    """This is how many more sessions could start now."""
    stopped: int
    """This many sessions have given up their kernels."""
    exits: list[SessionExit]


@dataclass(frozen=True)
class NodeRequest:
    """A driver's call to one of the public methods of `handlers.Handlers`."""

    call_id: str
    target: Target
    ticket: int
    handler: str
    arguments: tuple[Any, ...]
    timeout: float


@dataclass(frozen=True)
class PackedValue:
    """An encoded seed: its bytes, or for a large one a reference into the object store."""

    sha256: str
    content: Any


@dataclass(frozen=True)
class Update:
    """What a call has done since its last update."""

    events: list[Event | ToolCall]
    is_done: bool = False
    value: Any = None
    """Once the call is done, this is its result, a `Fault` or `NotHere`."""
    audit: list[AuditEvent] = field(default_factory=list)
    """These events of the session's kernel have yet to be told to a driver."""


class NotHere(Exception):
    """The session is not on this host, and nothing was done."""


def as_fault(error: Exception) -> Fault:
    """Describes an error for a driver. It is returned rather than raised, since Ray would wrap it in its own class."""
    if not isinstance(error, KernelExecError):
        error = KernelExecError(f"The session's node met an unexpected {type(error).__name__}: {error}")
    return Fault.of(error)
