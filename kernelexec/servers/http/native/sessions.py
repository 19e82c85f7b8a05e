"""Each token's sessions, and the routes that create, list and fork them."""

import contextlib
import json
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response

from kernelexec.api.handles import SessionHandle
from kernelexec.backends.targets import OwnOptions, RefusedOptionsError
from kernelexec.background import wait
from kernelexec.errors import OptionError
from kernelexec.models import SessionInfo
from kernelexec.operations.sessions import Exists, Fork
from kernelexec.operations.state import Configure
from kernelexec.platforms.sandbox_options import SessionOptions
from kernelexec.remote.http import protocol
from kernelexec.servers.http.native.keys import Calls
from kernelexec.servers.http.native.replies import SESSION, Create, Key, Segment, reply
from kernelexec.servers.http.refusals import Refusal
from kernelexec.servers.http.service import Service
from kernelexec.servers.tokens import scoped_session_id

_ANY_ID = protocol.NewSession()
_ANY_FORK = protocol.NewFork()


class Sessions:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def exists(self, scope: str, session_id: str) -> bool:
        return await wait(self._service.handle(scope, session_id).perform(Exists()))

    def handle(self, request: Request, segment: str) -> SessionHandle:
        """Returns the session that a URL names, with the options in the request's header."""
        options = None
        if header := request.headers.get(protocol.OPTIONS_HEADER):
            try:
                given = SessionOptions.from_json(json.loads(header))
                options = OwnOptions(self._service.allowance.check_options(given))
            except (OptionError, json.JSONDecodeError, RecursionError) as error:
                raise RefusedOptionsError(str(error)) from None
        return self._service.handle(request.state.scope, protocol.from_segment(segment), options=options)

    async def find(self, request: Request, segment: str, create: bool = False) -> SessionHandle:
        """Does as `handle`, but refuses a session that does not exist or, with `create`, is one too many."""
        handle, session_id = self.handle(request, segment), protocol.from_segment(segment)
        if create:
            await self._service.roster.reserve(request.state.scope, session_id)
        elif not await self.exists(request.state.scope, session_id):
            raise _unknown(session_id)
        return handle

    @contextlib.asynccontextmanager
    async def using(
        self, request: Request, segment: str, create: bool, *, needs_kernel: bool = True
    ) -> AsyncIterator[SessionHandle]:
        """Does as `find`. With `needs_kernel`, it waits until there is room for the session's kernel."""
        handle = await self.find(request, segment, create)
        async with self._service.occupancy.occupy(handle.session_id) if needs_kernel else contextlib.nullcontext():
            yield handle

    async def reserve_all(self, scope: str, new_ids: list[str]) -> None:
        for session_id in new_ids:
            if await self.exists(scope, protocol.check_id(session_id)):
                raise Refusal(409, f"There is already a session {session_id!r:.200}", "SessionExistsError")
        await self._service.roster.reserve(scope, *new_ids)

    async def info(self, scope: str, session_id: str) -> SessionInfo:
        for info in await self._service.roster.of(scope):
            if info.session_id == session_id:
                return info
        raise _unknown(session_id)


def _unknown(session_id: str) -> Refusal:
    message = f"There is no session {session_id!r:.200}. It may have been deleted, or have expired."
    return Refusal(404, message, "SessionNotFoundError", reason="unknown_session")


def add_routes(app: FastAPI, service: Service, sessions: Sessions, calls: Calls) -> None:
    @app.post("/v1/sessions", status_code=201, response_model=SessionInfo)
    async def create_session(request: Request, body: protocol.NewSession = _ANY_ID, key: Key = None) -> Response:
        """Makes a session, which starts its kernel on its first cell."""

        async def work() -> bytes:
            session_id = body.id_or_new()
            await sessions.reserve_all(request.state.scope, [session_id])
            await wait(service.handle(request.state.scope, session_id).perform(Configure()))
            info = SessionInfo(session_id=session_id, status="stopped", execution_count=0, last_used=datetime.now(UTC))
            return protocol.encode(info)

        return reply(await calls.once(request, key, work), 201)

    @app.get("/v1/sessions", response_model=protocol.SessionList)
    async def list_sessions(request: Request) -> Response:
        """Lists the token's live and saved sessions."""
        return reply(protocol.SessionList(sessions=await service.roster.of(request.state.scope)))

    @app.get(SESSION, response_model=SessionInfo)
    async def get_session(request: Request, session: Segment) -> Response:
        """Tells a session's status."""
        return reply(await sessions.info(request.state.scope, protocol.from_segment(session)))

    async def make_forks(request: Request, session: str, create: bool, forks: Fork) -> list[SessionInfo]:
        scope = request.state.scope
        async with sessions.using(request, session, create) as handle:
            await sessions.reserve_all(scope, forks.session_ids)
            scoped = [scoped_session_id(scope, each) for each in forks.session_ids]
            await wait(handle.perform(forks.model_copy(update={"session_ids": scoped})))
        infos = {info.session_id: info for info in await service.roster.of(scope)}
        if missing := [each for each in forks.session_ids if each not in infos]:  # Another call has deleted it.
            raise _unknown(missing[0])
        return [infos[each] for each in forks.session_ids]

    @app.post(f"{SESSION}/fork", status_code=201, response_model=SessionInfo)
    async def fork(
        request: Request, session: Segment, body: protocol.NewFork = _ANY_FORK, create: Create = False, key: Key = None
    ) -> Response:
        """Copies the variables and files into a new session."""

        async def work() -> bytes:
            (made,) = await make_forks(request, session, create, Fork.of([body.id_or_new()], body.at, body.reseed))
            return protocol.encode(made)

        return reply(await calls.once(request, key, work), 201)

    @app.post(f"{SESSION}/fork_many", status_code=201, response_model=protocol.SessionList)
    async def fork_many(
        request: Request, session: Segment, body: protocol.NewForks, create: Create = False, key: Key = None
    ) -> Response:
        """Copies the variables and files into several new sessions, or else into none."""

        async def work() -> bytes:
            forks = Fork.of(body.session_ids, body.at, body.reseed)
            return protocol.encode(protocol.SessionList(sessions=await make_forks(request, session, create, forks)))

        return reply(await calls.once(request, key, work), 201)
