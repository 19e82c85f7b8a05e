"""A session's record, which says who owns it and where its state is. It changes only by conditional writes."""

import asyncio
import contextlib
import json
import secrets
import time
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from kernelexec.errors import SessionInUseError, StateError
from kernelexec.state.bucket.leases import HostLease
from kernelexec.state.bucket.objects import Conflict, Objects
from kernelexec.state.manifest import FORMAT, LAST_TIME

if TYPE_CHECKING:
    from obstore import UpdateVersion

RECORDS, DATA = "sessions", "data"
_UNSAVED_SECONDS = 14 * 24 * 3600
_TAKEN_OVER = (
    "Another host has taken the session over while this one was out of touch, and what has happened here since the "
    "last save is not in it. The next call goes on from that host's state."
)
ObjectName = Annotated[str, Field(pattern=r"^[0-9a-f]+$")]


class TakenOverError(SessionInUseError):
    """Another host has taken a session that this one had open."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    status: Literal["open", "saved", "abandoned", "deleted", "expired"]
    """An abandoned session has no owner, and its last did not save all of it. The last two mark an unused id."""
    host: ObjectName | None = None
    claim: str = ""
    """This is made up anew each time that the session is taken, so that an owner knows its own writes."""
    session_id: str = ""
    execution_count: int = 0
    last_used: Annotated[float, Field(ge=0, le=LAST_TIME)] = 0
    expires: Annotated[float, Field(ge=0, le=LAST_TIME)] = LAST_TIME
    index: ObjectName | None = None
    """This object has the session's last upload."""

    @property
    def is_session(self) -> bool:
        return self.status not in ("deleted", "expired")

    def without_owner(self) -> "Record":
        status = "abandoned" if self.status == "open" else self.status
        return self.model_copy(update={"status": status, "host": None})

    def to_bytes(self) -> bytes:
        fields = self.model_dump(exclude_defaults=True)
        # A version is often a hash of the content, so no two writes may have the same.
        return json.dumps(fields | {"format": self.format, "nonce": secrets.token_hex(8)}).encode()


class Found(NamedTuple):
    record: Record | StateError
    """An error says why the record cannot be read."""
    version: "UpdateVersion | None"


async def read_record(objects: Objects, name: str) -> Found:
    if not (found := await objects.get(f"{RECORDS}/{name}")):
        return Found(Record(status="deleted"), None)
    place = f"{objects.url}/{RECORDS}/{name}"
    try:
        fields = json.loads(bytes(found[0]))
        if fields["format"] <= FORMAT:
            return Found(Record.model_validate(fields), found[1])
        problem = f"{place} has format {fields['format']}, from a newer kernelexec. Upgrade to open it."
    except (ValueError, LookupError, TypeError, RecursionError):
        problem = f"The saved session is damaged: {place} cannot be read. Delete the session to use its id again."
    return Found(StateError(problem), found[1])


class Claim:
    """This host's ownership of one session. Once another has taken it, each write raises `TakenOverError`."""

    def __init__(self, objects: Objects, lease: HostLease, name: str) -> None:
        self.name = name
        self.objects = objects
        self.earlier = self.record = Record(status="deleted")
        """These are the record as it was found, and as it was last written."""
        self._lease = lease
        self._id = secrets.token_hex(8)
        self._version: UpdateVersion | None = None
        self._term: int | None = None
        """The record was last written in this term of the lease. It is None while a write's outcome is unknown."""
        self._writing = asyncio.Lock()
        self._is_held, self._is_lost = True, False
        lease.hold(name)

    @property
    def is_sure(self) -> bool:
        """Tells whether no other host can have taken the session."""
        return self._lease.is_valid and self._term == self._lease.term

    @property
    def is_cut_off(self) -> bool:
        return not self._lease.is_valid

    def path(self, name: str = "") -> str:
        """Returns the path of one of the session's objects, or of their folder."""
        return f"{DATA}/{self.name}/{name}".rstrip("/")

    async def take(self, earlier: Record, version: "UpdateVersion | None", session_id: str) -> bool:
        """Takes the session. Returns False if its record has changed since it was read."""
        self.earlier, self._version, self._is_lost = earlier, version, False
        now = time.time()  # If this host dies before its first upload, the record still expires.
        fields = dict(earlier) if earlier.is_session else {"last_used": now, "expires": now + _UNSAVED_SECONDS}
        try:
            await self.write(Record.model_validate(fields | {"status": "open", "session_id": session_id}))
        except TakenOverError:
            return False
        return True

    async def confirm(self) -> None:
        """Makes sure of the session. That takes a write, since another host may be about to replace this version."""
        async with self._writing:
            if not self.is_sure:
                await self._write(self.record)

    async def write(self, record: Record) -> None:
        """Replaces the record. With any status but "open", that gives the session up."""
        async with self._writing:
            await self._write(record)

    async def give_back(self) -> None:
        """Leaves the session as it was found, if the bucket can be reached, and closes this."""
        with contextlib.closing(self), contextlib.suppress(StateError):
            await self.write(self.earlier.without_owner())

    async def erase(self, status: Literal["deleted", "expired"]) -> None:
        """Removes the session's state, leaves a mark in place of its record, and closes this."""
        with contextlib.closing(self):
            # Listed before the write, which shows that none of these is a later session's.
            paths = [each["path"] for each in await self.objects.below(self.path())]
            await self.write(Record(status=status))
            await self.objects.remove(paths)

    def close(self) -> None:
        if self._is_held:
            self._is_held = False
            self._lease.let_go(self.name)

    async def _write(self, record: Record) -> None:
        host = self._lease.host if record.status == "open" else None
        record = record.model_copy(update={"host": host, "claim": self._id})
        if self._is_lost:
            raise TakenOverError(_TAKEN_OVER)
        await self._lease.renew()
        term = self._lease.term
        if not host:  # While it is open, a failed write changes nothing that another host would go by.
            self._term = None
        while True:
            try:
                self._version = await self.objects.replace(f"{RECORDS}/{self.name}", record.to_bytes(), self._version)
                break
            except Conflict:
                found, version = await read_record(self.objects, self.name)
            # One of our own writes may have arrived although its reply did not.
            if not (isinstance(found, Record) and found.claim == self._id):
                self._term, self._is_lost = None, True
                raise TakenOverError(_TAKEN_OVER)
            self._version = version
        self.record, self._term = record, term
