"""A token's sessions on one server."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from kernelexec import background, protocol
from kernelexec.backend.cell import Cell
from kernelexec.backend.service import ServicePool
from kernelexec.errors import UnsupportedError, UnsupportedLanguageError
from kernelexec.languages import PYTHON, Language, canonical
from kernelexec.models import SessionInfo
from kernelexec.services.remote import replies
from kernelexec.services.remote.connection import Connection, Refused, Request
from kernelexec.services.remote.options import Address, RemoteOptions
from kernelexec.services.remote.session import RemoteSession, interrupt, path_of

T = TypeVar("T")

_CLOSE_SECONDS = 10


class _Languages:
    def __init__(self, pool: "RemotePool") -> None:
        self._pool = pool

    def get(self, language: str) -> Language:
        name = canonical(language)
        if name != PYTHON and name not in self.names():
            raise UnsupportedLanguageError(f"The server cannot run {language!r}. Supported: {', '.join(self.names())}.")
        return Language(name, worker="")

    def names(self) -> list[str]:
        return list(self._pool.server_info().languages)


class RemotePool(ServicePool[RemoteSession]):
    options: RemoteOptions

    def __init__(self, address: Address, options: RemoteOptions) -> None:
        super().__init__()
        self.options = options
        self.languages = _Languages(self)
        self._connection = Connection(address, options)
        self._deletions: dict[str, asyncio.Future[None]] = {}

    def server_info(self) -> protocol.ServerInfo:
        """For any thread but the engine's. Only the first call waits for the server."""
        return self._connection.info or background.submit(self._connection.greet()).result()

    def _make_session(self, session_id: str, *, durable: bool) -> RemoteSession:
        return RemoteSession(self._connection, self.options, protocol.check_id(session_id), durable=durable)

    async def use(
        self,
        session_id: str,
        operation: Callable[[RemoteSession], Awaitable[T]],
        directory: Path | None = None,
        *,
        durable: bool = True,
    ) -> T:
        async def after_deletion(session: RemoteSession) -> T:
            if deletion:
                await asyncio.wait([deletion])
            return await operation(session)

        deletion = self._deletions.get(session_id)  # Of an earlier session with this id.
        return await super().use(session_id, after_deletion, directory, durable=durable)

    async def interrupt(self, session_id: str, only: Cell | None = None) -> bool:
        if await super().interrupt(session_id, only):
            return True
        return only is None and await interrupt(self._connection, session_id)  # Another client's cell.

    async def exists(self, session_id: str) -> bool:
        # Waiting for the server here would let later calls overtake a context's seeds.
        return session_id in self._entries

    async def describe(self) -> list[SessionInfo]:
        read = functools.partial(replies.document, protocol.SessionList)
        return (await self._connection.send(Request("GET", "/v1/sessions"), read)).sessions

    async def warm_up(self) -> None:
        await self._connection.greet()

    async def fork(self, source_id: str, new_id: str) -> None:
        await self.use(source_id, lambda session: session.fork(new_id))

    async def hibernate(self, session_id: str) -> None:
        async def hibernate(session: RemoteSession) -> None:
            if not (await self._connection.greet()).durable:
                raise UnsupportedError("A session can hibernate only with a state_dir: `kernelexec serve --state-dir`")
            await session.hibernate()

        await self.use(session_id, hibernate)

    async def release(self, session_id: str) -> None:
        if (await self._connection.greet()).durable:
            await self.interrupt(session_id)
            await self.hibernate(session_id)
        else:
            await self.delete(session_id)

    async def delete(self, session_id: str) -> bool:
        deletion: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._deletions[session_id] = deletion
        try:
            return await self._delete(session_id)
        finally:
            deletion.set_result(None)
            if self._deletions.get(session_id) is deletion:
                del self._deletions[session_id]

    async def _delete(self, session_id: str) -> bool:
        earlier = await self.forget(session_id)
        if earlier and earlier.is_one_off:
            return True
        try:
            request = Request("DELETE", path_of(session_id))
            await self._connection.send(request, replies.nothing, expect="unknown_session")
        except Refused:
            return False
        return True

    async def close(self) -> None:
        """Stops this client's cells. Named sessions stay on the server."""
        self.is_closed = True
        if endings := [background.start(self.forget(session_id)) for session_id in self.open_sessions]:
            await asyncio.wait(endings, timeout=min(_CLOSE_SECONDS, self.options.reply_timeout))
        await self._connection.close()
