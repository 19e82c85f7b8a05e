"""A token's sessions on one server."""

import asyncio
import functools
from collections.abc import Mapping
from pathlib import Path

from kernelexec import background, protocol
from kernelexec.backend.cell import Cell
from kernelexec.backend.seeds import Seed
from kernelexec.backend.service import ServicePool
from kernelexec.errors import UnsupportedError, UnsupportedLanguageError
from kernelexec.languages import PYTHON, Language, canonical
from kernelexec.models import SessionInfo
from kernelexec.models.environment import ExecutionEnvironment
from kernelexec.services.remote import replies
from kernelexec.services.remote.connection import Connection, Reader, Refused, Request
from kernelexec.services.remote.options import Address, RemoteOptions
from kernelexec.services.remote.session import RemoteSession, interrupt, path_of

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

    def server_info(self) -> protocol.ServerInfo:
        """For any thread but the engine's. Only the first call waits for the server."""
        return self._connection.info or background.submit(self._connection.greet()).result()

    def environment(self) -> ExecutionEnvironment:
        return self.server_info().environment

    def _make_session(self, session_id: str, *, durable: bool) -> RemoteSession:
        return RemoteSession(self._connection, self.options, protocol.check_id(session_id), durable=durable)

    def _can_remake(self, session: RemoteSession) -> bool:
        return True

    async def offer(self, session_id: str, seeds: Mapping[str, Seed], directory: Path | None) -> bool:
        async def offer(session: RemoteSession) -> bool:
            if exists := await self.exists(session_id):
                await session.offer(seeds)
            return exists

        return await self.use(session_id, offer, directory)

    async def interrupt(self, session_id: str, only: Cell | None = None) -> bool:
        if await super().interrupt(session_id, only):
            return True
        return only is None and await interrupt(self._connection, session_id)  # Another client's cell.

    async def exists(self, session_id: str) -> bool:
        read = functools.partial(replies.document, SessionInfo)
        return await self._is_known(Request("GET", path_of(session_id)), read)

    async def describe(self) -> list[SessionInfo]:
        read = functools.partial(replies.document, protocol.SessionList)
        return (await self._connection.send(Request("GET", "/v1/sessions"), read)).sessions

    async def warm_up(self) -> None:
        await self._connection.greet()

    async def fork(self, source_id: str, new_id: str) -> None:
        await self.use(source_id, lambda session: session.fork(new_id))

    async def hibernate(self, session_id: str) -> list[str]:
        async def hibernate(session: RemoteSession) -> list[str]:
            if not (await self._connection.greet()).durable:
                raise UnsupportedError("A session can hibernate only with a state_dir: `kernelexec serve --state-dir`")
            return await session.hibernate()

        return await self.use(session_id, hibernate)

    async def release(self, session_id: str) -> None:
        if (await self._connection.greet()).durable:
            await self.interrupt(session_id)
            await self.hibernate(session_id)
        else:
            await self.delete(session_id)

    async def delete(self, session_id: str) -> bool:
        async def delete(session: RemoteSession) -> bool:
            return session.is_one_off or await self._is_known(Request("DELETE", path_of(session_id)), replies.nothing)

        return await self.use_last(session_id, delete)

    async def close(self) -> None:
        """Stops this client's cells. Named sessions stay on the server."""
        self.is_closed = True
        if endings := [background.start(self.forget(session_id)) for session_id in self.open_sessions]:
            await asyncio.wait(endings, timeout=min(_CLOSE_SECONDS, self.options.reply_timeout))
        await self._connection.close()

    async def _is_known(self, request: Request, read: Reader[object]) -> bool:
        try:
            await self._connection.send(request, read, expect="unknown_session")
        except Refused:
            return False
        return True
