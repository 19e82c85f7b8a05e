"""Making, finding, changing and ending sessions."""

from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response

from kernelexec import protocol
from kernelexec.background import wait
from kernelexec.models import SessionInfo
from kernelexec.servers.http.native.dispatcher import Dispatcher
from kernelexec.servers.http.native.replies import SESSION, Create, Key, Segment, reply
from kernelexec.servers.http.native.sessions import Sessions
from kernelexec.servers.http.service import Service
from kernelexec.servers.tokens import scoped_session_id

_ANY_ID = protocol.NewSession()
_ONE_STEP = protocol.UndoRequest()


def add_routes(app: FastAPI, service: Service, sessions: Sessions, dispatcher: Dispatcher) -> None:
    @app.post("/v1/sessions", status_code=201, response_model=SessionInfo)
    async def create_session(request: Request, body: protocol.NewSession = _ANY_ID, key: Key = None) -> Response:
        async def work() -> bytes:
            session_id = await sessions.reserve_new(request.state.scope, body.session_id)
            await wait(service.handle(request.state.scope, session_id).submit(lambda session: session.offer({})))
            info = SessionInfo(session_id=session_id, status="stopped", execution_count=0, last_used=datetime.now(UTC))
            return protocol.encode(info)

        return reply(await dispatcher.once(request, key, work), 201)

    @app.get("/v1/sessions", response_model=protocol.SessionList)
    async def list_sessions(request: Request) -> Response:
        return reply(protocol.SessionList(sessions=await sessions.of(request.state.scope)))

    @app.get(SESSION, response_model=SessionInfo)
    async def get_session(request: Request, session: Segment) -> Response:
        return reply(await sessions.info(request.state.scope, protocol.from_segment(session)))

    @app.delete(SESSION, status_code=204)
    async def delete_session(request: Request, session: Segment) -> None:
        """Interrupts its cell, and removes its variables and files."""
        await sessions.delete(request.state.scope, protocol.from_segment(session))

    @app.post(f"{SESSION}/restart", status_code=204)
    async def restart(request: Request, session: Segment, create: Create = False) -> None:
        """Clears the variables. Files and seeds stay."""
        async with sessions.using(request, session, create) as handle:
            await wait(handle.restart())

    @app.post(f"{SESSION}/hibernate", status_code=204, responses={200: {"model": protocol.Notices}})
    async def hibernate(request: Request, session: Segment, notices: bool = False) -> Response:
        """Saves the session and ends its kernel. With `notices`, the reply says what could not be saved."""
        async with sessions.using(request, session, create=False, needs_kernel=False) as handle:
            left_behind = await wait(handle.hibernate())
        return reply(protocol.Notices(notices=left_behind)) if notices else Response(status_code=204)

    @app.post(f"{SESSION}/undo", status_code=204)
    async def undo(
        request: Request,
        session: Segment,
        body: protocol.UndoRequest = _ONE_STEP,
        create: Create = False,
        key: Key = None,
    ) -> None:
        async def work() -> bytes:
            handle = await sessions.find(request.state.scope, protocol.from_segment(session), create=create)
            async with service.occupancy.occupy(handle.session_id):
                await wait(handle.undo(body.steps))
            return b""

        await dispatcher.once(request, key, work)

    @app.post(f"{SESSION}/fork", status_code=201, response_model=SessionInfo)
    async def fork(
        request: Request, session: Segment, body: protocol.NewSession = _ANY_ID, create: Create = False, key: Key = None
    ) -> Response:
        """Copies the variables and files into a new session."""
        scope = request.state.scope

        async def work() -> bytes:
            handle = await sessions.find(scope, protocol.from_segment(session), create=create)
            new_id = await sessions.reserve_new(scope, body.session_id)
            async with service.occupancy.occupy(handle.session_id):
                await wait(handle.fork(scoped_session_id(scope, new_id)))
            return protocol.encode(await sessions.info(scope, new_id))

        return reply(await dispatcher.once(request, key, work), 201)

    @app.post(f"{SESSION}/install", status_code=204)
    async def install(
        request: Request, session: Segment, body: protocol.InstallRequest, create: Create = False
    ) -> None:
        async with sessions.using(request, session, create) as handle:
            await wait(handle.install(body.packages))
