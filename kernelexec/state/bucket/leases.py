"""How hosts tell whether another is alive, and ask it for a session.

A host has one lease for all of its sessions, so an idle session costs no requests.
"""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from kernelexec import background
from kernelexec.errors import StateError, UnsupportedError
from kernelexec.state.bucket.objects import Conflict, Objects

if TYPE_CHECKING:
    from obstore import UpdateVersion

LEASE_SECONDS = 10.0
POLL_SECONDS = 1.0
_RENEWALS_IN_A_LEASE = 4
_CLOCK_STEP_SECONDS = 1  # A store's times are in whole seconds.
_HOSTS, _REQUESTS = "hosts", "requests"


class HostLease:
    """This host's lease, which it renews for as long as it holds any session."""

    def __init__(self, objects: Objects, on_request: Callable[[str], None]) -> None:
        """`on_request` gets the name of each session that another host asks for."""
        self.host = secrets.token_hex(8)
        self.term = 0
        """This goes up when the lease is renewed after it had lapsed. Others may have taken sessions meanwhile."""
        self.held: Counter[str] = Counter()
        """This host has these sessions, or is taking them."""
        self._objects = objects
        self._on_request = on_request
        self._path = f"{_HOSTS}/{self.host}"
        self._renewed_at = 0.0  # On the wall clock, since the other stands still while a machine sleeps.
        self._renewing: asyncio.Task[None] | None = None
        self._keeping: asyncio.Task[None] | None = None

    @property
    def is_valid(self) -> bool:
        return time.time() < self._renewed_at + LEASE_SECONDS

    def hold(self, name: str) -> None:
        self.held[name] += 1
        if self._keeping is None or self._keeping.done():
            self._keeping = background.start(self._keep())

    def let_go(self, name: str) -> None:
        self.held -= Counter([name])

    async def renew(self) -> None:
        """Renews the lease, unless that has just been done."""
        if self._renewing and not self._renewing.done():
            # Its failure is not this caller's, since the bucket may have come back after it began.
            await asyncio.wait([self._renewing])
        if time.time() >= self._renewed_at + LEASE_SECONDS / _RENEWALS_IN_A_LEASE:
            if self._renewing is None or self._renewing.done():  # Stores are slow with many writes to one object.
                self._renewing = background.start(self._renew())
                self._renewing.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._renewing)

    async def living_hosts(self) -> set[str]:
        """Returns the hosts whose leases hold. That goes by the store's clock, so theirs need not agree."""
        await self.renew()
        times = {each["path"]: each["last_modified"].timestamp() for each in await self._objects.below(_HOSTS)}
        oldest = max(times.values(), default=0) - LEASE_SECONDS - _CLOCK_STEP_SECONDS
        return {path.rpartition("/")[2] for path, renewed in times.items() if renewed >= oldest}

    @contextlib.asynccontextmanager
    async def asking(self, host: str, name: str) -> AsyncIterator[None]:
        """Asks a host to give up a session, and takes that back after the block."""
        await self._objects.put(path := f"{_REQUESTS}/{host}/{name}", b"")
        try:
            yield
        finally:
            await self._objects.remove([path])

    async def remove_lapsed(self) -> None:
        """Removes what dead hosts have left. One that was only cut off makes its lease again."""
        found = [each["path"] for prefix in (_HOSTS, _REQUESTS) for each in await self._objects.below(prefix)]
        living = await self.living_hosts()
        await self._objects.remove([path for path in found if path.split("/")[1] not in living])

    async def close(self) -> None:
        await background.cancel_and_wait(*filter(None, [self._keeping, self._renewing]))
        if self._renewed_at:
            with contextlib.suppress(StateError):  # It lapses by itself.
                await self._objects.remove([self._path])

    async def _renew(self) -> None:
        if not self._renewed_at:
            await self._require_conditional_writes()
        began = time.time()
        await self._objects.put(self._path, secrets.token_bytes(8))
        if not self.is_valid:
            self.term += 1
        self._renewed_at = began

    async def _keep(self) -> None:
        while self.held:
            await asyncio.sleep(POLL_SECONDS)
            with contextlib.suppress(StateError, UnsupportedError):  # The sessions' own requests report these.
                await self.renew()
                for request in await self._objects.below(f"{_REQUESTS}/{self.host}"):
                    self._on_request(request["path"].rpartition("/")[2])

    async def _require_conditional_writes(self) -> None:
        """Some stores ignore a write's conditions, which would let two hosts overwrite each other's work."""
        await self._objects.put(self._path, b"first")
        found = await self._objects.get(self._path)
        first = found[1] if found else None
        with contextlib.suppress(Conflict):
            await self._objects.replace(self._path, b"second", first)
            if await self._is_refused(first) and await self._is_refused(None):
                return
        await self._objects.remove([self._path])
        raise UnsupportedError(
            f"The store at {self._objects.url} does not honour conditional writes (If-Match and If-None-Match), which "
            "keep two hosts from overwriting each other's sessions. Use one that does, or a folder as the state_dir."
        )

    async def _is_refused(self, version: "UpdateVersion | None") -> bool:
        try:
            await self._objects.replace(self._path, b"third", version)
        except Conflict:
            return True
        return False
