"""Which sessions each token has, and its limit on them."""

import asyncio

from kernelexec.api.handles import PoolHandle
from kernelexec.background import wait
from kernelexec.models import SessionInfo
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.tokens import scoped_session_id


class Roster:
    def __init__(self, pool: PoolHandle, max_per_token: int) -> None:
        self._pool = pool
        self._max_per_token = max_per_token
        self._counted: dict[str, set[str]] = {}
        """This has each scope's sessions.

        It may hold some that have ended, so it is made afresh before anyone is refused.
        """
        self._counting = asyncio.Lock()

    async def reserve(self, scope: str, *session_ids: str) -> None:
        """Comes before a call that may make these sessions, and refuses it if they would be too many."""
        limit = self._max_per_token
        if self._counted.get(scope, set()).issuperset(session_ids):
            return
        async with self._counting:
            if scope not in self._counted or len(self._counted[scope]) + len(session_ids) > limit:
                self._counted[scope] = {info.session_id for info in await self.of(scope)}
            counted = self._counted[scope]
            if (new := set(session_ids) - counted) and len(counted) + len(new) > limit:
                raise Refusal(429, f"A token can hold {limit:,} sessions. Delete some, or let them expire.")
            counted |= new

    async def of(self, scope: str) -> list[SessionInfo]:
        prefix = scoped_session_id(scope, "")
        return [
            info.model_copy(update={"session_id": info.session_id.removeprefix(prefix)})
            for info in await wait(self._pool.sessions())
            if info.session_id.startswith(prefix)
        ]
