"""A bucket's sessions: who gets each, and finding, listing, deleting and expiring them."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from kernelexec import background
from kernelexec.errors import KernelExecError, SessionExistsError, SessionInUseError, StateError
from kernelexec.models import SessionInfo
from kernelexec.state.bucket.leases import HostLease
from kernelexec.state.bucket.objects import Conflict, Objects, side_by_side
from kernelexec.state.bucket.records import DATA, RECORDS, Claim, Record, read_record
from kernelexec.state.saved import file_name
from kernelexec.state.store import REMEMBERED_EXPIRY_SECONDS, list_saved

PATIENCE_SECONDS = 20.0
"""This is how long a host waits for a session that another has. It is longer than a dead host's lease."""
MARK_SECONDS = 3600
"""A deleted session's record stays this long, since a removal cannot be conditional, and could hit a new session's."""
_LOOK_SECONDS = 0.2
_DAY = 24 * 3600
_MOST_MARK_BYTES = 128  # A session's record is longer.


class Bucket:
    """One host's view of the sessions below a URL. Its coroutines are for the engine's loop."""

    def __init__(self, url: str, on_wanted: Callable[[str], None]) -> None:
        """`on_wanted` gets the id of each open session that another host asks for, again and again."""
        self._objects = Objects(url)
        self._lease = HostLease(self._objects, self._take_request)
        self._on_wanted = on_wanted
        self._ids: dict[str, str] = {}
        self._listed: dict[str, tuple[str | None, Record | StateError]] = {}
        self._chores: set[asyncio.Task[None]] = set()

    async def check(self) -> None:
        """Raises unless the bucket can be used."""
        await self._lease.renew()

    async def has(self, session_id: str) -> bool:
        record = (await read_record(self._objects, file_name(session_id))).record
        return isinstance(record, StateError) or record.is_session

    async def claim(self, session_id: str) -> Claim:
        """Takes a session, or its unused id. If another host has it, this waits for that one to give it up or die."""
        return await self._claim(session_id, _unless_damaged)

    async def claim_new(self, session_id: str) -> Claim:
        def unless_in_use(record: Record | StateError) -> Record:
            if isinstance(record, StateError) or record.is_session:
                raise SessionExistsError(f"There is already a session {session_id!r}")
            return record

        return await self._claim(session_id, unless_in_use)

    async def delete(self, session_id: str) -> bool:
        if not await self.has(session_id):
            return False
        claim = await self._claim(session_id, lambda it: it if isinstance(it, Record) else Record(status="abandoned"))
        await claim.erase("deleted")
        return claim.earlier.is_session

    async def sessions(self) -> list[SessionInfo]:
        """Lists the sessions that can be read and have not expired, whichever host has them."""
        records = await self._objects.below(RECORDS)
        versions = {_name(each["path"]): each["e_tag"] for each in records if each["size"] > _MOST_MARK_BYTES}
        listed = {name: it for name, it in self._listed.items() if it[0] and it[0] == versions.get(name)}

        async def read(name: str) -> None:
            listed[name] = versions[name], (await read_record(self._objects, name)).record

        await side_by_side(read, versions.keys() - listed.keys())
        self._listed = listed
        return list_saved(each for _, each in listed.values() if isinstance(each, Record) and each.is_session)

    def sweep_in_background(self, ttl: float) -> None:
        """Closing does not wait for this."""

        async def sweep() -> None:
            with contextlib.suppress(KernelExecError):  # The sessions' own requests report that.
                await self.sweep(ttl)

        background.start(sweep(), self._chores)

    async def sweep(self, ttl: float) -> None:
        """Removes expired sessions, and what dead hosts have left. It reads only records that are old enough."""
        folders = set(map(_name, await self._objects.folders_below(DATA)))
        records = await self._objects.below(RECORDS)
        ages = {_name(each["path"]): time.time() - each["last_modified"].timestamp() for each in records}
        marks = {_name(each["path"]) for each in records if each["size"] <= _MOST_MARK_BYTES}
        # A mark that has outlasted a day is most likely an expiry's, and is not read again until that is due.
        old = {name for name in marks if MARK_SECONDS < ages[name] < _DAY or ages[name] > REMEMBERED_EXPIRY_SECONDS}
        old |= {name for name in ages.keys() - marks if ages[name] > ttl}
        await side_by_side(lambda name: self._sweep_one(name, ages.get(name, 0)), old | (folders - ages.keys()))
        await self._lease.remove_lapsed()

    async def close(self) -> None:
        await background.cancel_and_wait(*self._chores)
        await self._lease.close()

    async def _claim(self, session_id: str, accept: Callable[[Record | StateError], Record]) -> Claim:
        name, deadline = file_name(session_id), time.monotonic() + PATIENCE_SECONDS
        claim, asked = Claim(self._objects, self._lease, name), set[str]()
        self._ids = {each: self._ids[each] for each in self._lease.held if each in self._ids} | {name: session_id}
        try:
            async with contextlib.AsyncExitStack() as requests:
                while time.monotonic() < deadline:
                    found, version = await read_record(self._objects, name)
                    record = accept(found)
                    if not (record.host and await self._is_anothers(record)):
                        if await claim.take(record, version, session_id):
                            return claim
                    elif record.host not in asked:
                        asked.add(record.host)
                        await requests.enter_async_context(self._lease.asking(record.host, name))
                    await asyncio.sleep(_LOOK_SECONDS)
            raise SessionInUseError(
                f"Session {session_id!r} is busy on another host, which did not give it up within "
                f"{PATIENCE_SECONDS:g} s. Send a session's calls to one host at a time: see docs/scaling.md."
            )
        except BaseException:
            claim.close()
            raise

    async def _is_anothers(self, record: Record) -> bool:
        return record.host not in (None, self._lease.host) and record.host in await self._lease.living_hosts()

    async def _sweep_one(self, name: str, age: float) -> None:
        record, version = await read_record(self._objects, name)
        if isinstance(record, StateError) or name in self._lease.held or await self._is_anothers(record):
            return
        if record.is_session and record.expires > time.time():
            return
        paths = [each["path"] for each in await self._objects.below(f"{DATA}/{name}")]
        path, is_expired = f"{RECORDS}/{name}", record.status != "deleted"
        if paths or record.is_session:
            with contextlib.suppress(Conflict):  # It has just been taken.
                mark = Record(status="expired" if is_expired else "deleted")
                await self._objects.replace(path, mark.to_bytes(), version)
                await self._objects.remove(paths)
        elif version and age > (REMEMBERED_EXPIRY_SECONDS if is_expired else MARK_SECONDS):
            # Taken first, so that whoever wants the id meanwhile waits for this host.
            with contextlib.closing(Claim(self._objects, self._lease, name)) as claim:
                if await claim.take(record, version, "") and claim.is_sure:
                    await self._objects.remove([path])

    def _take_request(self, name: str) -> None:
        if name not in self._lease.held:
            background.start(self._disown(name), self._chores)
        elif name in self._ids:
            self._on_wanted(self._ids[name])

    async def _disown(self, name: str) -> None:
        """Frees a session that this host has closed while the bucket was out of reach."""
        with contextlib.suppress(StateError, Conflict):  # The other host goes on asking.
            record, version = await read_record(self._objects, name)
            if isinstance(record, Record) and record.host == self._lease.host and name not in self._lease.held:
                await self._objects.replace(f"{RECORDS}/{name}", record.without_owner().to_bytes(), version)


def _unless_damaged(record: Record | StateError) -> Record:
    if isinstance(record, StateError):
        raise record
    return record


def _name(path: str) -> str:
    return path.rpartition("/")[2]
