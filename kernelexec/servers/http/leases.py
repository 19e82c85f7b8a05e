"""The vendors' resources, such as sandboxes: who owns each, which session it stands for, and when it ends."""

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PrivateAttr, ValidationError

from kernelexec.errors import WorkspaceError
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.tokens import scoped_session_id
from kernelexec.workspace import Folder

MAX_LEASE_SECONDS = 14 * 24 * 3600
MAX_LEASE_BYTES = 256 * 2**10

logger = logging.getLogger("kernelexec")


class Lease(BaseModel):
    """One of a vendor's resources.

    With a `state_dir` it is saved as JSON, so a change to the fields is a new format.
    """

    format: int = 1
    kind: str
    id: str
    """The server makes this id, of letters and digits. It is also the session's id in our own API."""
    scope: str
    created: float = Field(default_factory=time.time)
    expires: float | None = None
    details: dict[str, Any] = Field(default_factory=dict)
    """This holds whatever the protocol needs to remember."""
    extra_sessions: list[str] = Field(default_factory=list)
    """These further sessions of the same scope end with the lease."""
    _memory: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def memory(self) -> dict[str, Any]:
        """Returns what the protocol remembers only while this server runs. It is never saved."""
        return self._memory

    @property
    def session_ids(self) -> list[str]:
        """Returns the executor's ids for the lease's sessions, its own first."""
        return [scoped_session_id(self.scope, each) for each in (self.id, *self.extra_sessions)]

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires <= time.time()

    def expire_in(self, seconds: float) -> None:
        self.expires = time.time() + min(seconds, MAX_LEASE_SECONDS)


class Leases:
    def __init__(self, state_dir: Path | None, max_per_token: int) -> None:
        self._max_per_token = max_per_token
        self._leases: dict[str, Lease] = {}
        self._folder: Folder | None = None
        if state_dir:
            (state_dir / "leases").mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder = Folder(state_dir / "leases")
            self._leases = {lease.id: lease for lease in _read_all(self._folder)}

    def get(self, kind: str, lease_id: str) -> Lease | None:
        """Returns a live lease, whichever token owns it. The caller checks the scope."""
        lease = self._leases.get(lease_id)
        return lease if lease and lease.kind == kind and not lease.has_expired else None

    def of(self, scope: str, kind: str) -> list[Lease]:
        """Lists one token's live leases of a kind, oldest first."""
        return [each for each in self.all_of(kind) if each.scope == scope]

    def all_of(self, kind: str) -> list[Lease]:
        """Lists every token's live leases of a kind."""
        return [each for each in self._leases.values() if self.get(kind, each.id)]

    def expired(self) -> list[Lease]:
        return [lease for lease in self._leases.values() if lease.has_expired]

    def save(self, lease: Lease) -> None:
        """Stores a lease. Call it for a new one, and after each change."""
        is_new = lease.id not in self._leases
        if is_new and sum(each.scope == lease.scope for each in self._leases.values()) >= self._max_per_token:
            raise Refusal(429, f"A token can hold {self._max_per_token:,} sandboxes. Delete some, or let them expire.")
        try:
            content = lease.model_dump_json().encode()
        except ValueError:
            raise Refusal(400, "A sandbox's names and settings have to be valid Unicode.") from None
        if len(content) > MAX_LEASE_BYTES:
            raise Refusal(413, f"A sandbox's names and settings can take {MAX_LEASE_BYTES >> 10} KB.")
        if self._folder:
            self._folder.write(f"{lease.id}.json", content)
        self._leases[lease.id] = lease

    def expire(self, lease: Lease) -> None:
        """Ends it now, also for a server that starts before its sessions have been deleted."""
        if not lease.has_expired:
            lease.expires = 0
            with contextlib.suppress(Refusal, WorkspaceError):  # A full disk must not keep a sandbox alive.
                self.save(lease)

    def remove(self, lease: Lease) -> None:
        if self._leases.pop(lease.id, None) and self._folder:
            with contextlib.suppress(WorkspaceError):
                self._folder.remove(f"{lease.id}.json")


def _read_all(folder: Folder) -> list[Lease]:
    def readable() -> Iterator[Lease]:
        for path in folder.root.glob("*.json"):
            try:
                lease = Lease.model_validate_json(path.read_bytes())
            except (OSError, ValidationError):
                lease = None
            if lease and lease.format == 1:
                yield lease
            else:
                logger.warning("%s is damaged or from a newer kernelexec. It is kept, and not served.", path)

    return sorted(readable(), key=lambda lease: lease.created)
