"""Each token's sessions. The engine makes one on first use; here that happens only when it is asked for."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator

from fastapi import Request

from kernelexec import protocol
from kernelexec.background import wait
from kernelexec.models import SessionInfo
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.servers.tokens import scoped_session_id
from kernelexec.sessions.handles import SessionHandle


class Sessions:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._counted: dict[str, set[str]] = {}
        """By scope. It may still hold sessions that have ended, so it is made afresh before anyone is refused."""
        self._counting = asyncio.Lock()

    async def exists(self, scope: str, session_id: str) -> bool:
        return await wait(self._service.pool.submit(lambda pool: pool.exists(scoped_session_id(scope, session_id))))

    async def find(self, scope: str, session_id: str, *, create: bool = False) -> SessionHandle:
        if create:
            await self.reserve(scope, session_id)
        elif not await self.exists(scope, session_id):
            raise _unknown(session_id)
        return self._service.handle(scope, session_id)

    @contextlib.asynccontextmanager
    async def using(
        self, request: Request, segment: str, create: bool, *, needs_kernel: bool = True
    ) -> AsyncIterator[SessionHandle]:
        with self._service.admit():
            handle = await self.find(request.state.scope, protocol.from_segment(segment), create=create)
            async with self._service.occupancy.occupy(handle.session_id) if needs_kernel else contextlib.nullcontext():
                yield handle

    async def reserve_new(self, scope: str, wanted: str | None) -> str:
        session_id = uuid.uuid4().hex if wanted is None else protocol.check_id(wanted)
        if await self.exists(scope, session_id):
            raise Refusal(409, f"There is already a session {session_id!r:.200}", "SessionExistsError")
        await self.reserve(scope, session_id)
        return session_id

    async def reserve(self, scope: str, session_id: str) -> None:
        limit = self._service.capacity.max_sessions_per_token
        if session_id in self._counted.get(scope, ()):
            return
        async with self._counting:
            if scope not in self._counted or len(self._counted[scope]) >= limit:
                self._counted[scope] = {info.session_id for info in await self.of(scope)}
            counted = self._counted[scope]
            if session_id not in counted and len(counted) >= limit:
                raise Refusal(429, f"A token can hold {limit:,} sessions. Delete some, or let them expire.")
            counted.add(session_id)

    async def delete(self, scope: str, session_id: str) -> None:
        self._counted.get(scope, set()).discard(session_id)
        if not await wait(self._service.pool.delete(scoped_session_id(scope, session_id))):
            raise _unknown(session_id)

    async def of(self, scope: str) -> list[SessionInfo]:
        prefix = scoped_session_id(scope, "")
        return [
            info.model_copy(update={"session_id": info.session_id.removeprefix(prefix)})
            for info in await wait(self._service.pool.sessions())
            if info.session_id.startswith(prefix)
        ]

    async def info(self, scope: str, session_id: str) -> SessionInfo:
        for info in await self.of(scope):
            if info.session_id == session_id:
                return info
        raise _unknown(session_id)


def _unknown(session_id: str) -> Refusal:
    message = f"There is no session {session_id!r:.200}. It may have been deleted, or have expired."
    return Refusal(404, message, "ClosedError", reason="unknown_session")
