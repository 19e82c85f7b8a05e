"""What is in a session: variables, seeds, files, and accounts of them."""

import asyncio
import json

from fastapi import FastAPI, Request, Response

from kernelexec import packing, protocol
from kernelexec.background import wait
from kernelexec.languages import PYTHON
from kernelexec.servers.http.downloads import Download
from kernelexec.servers.http.native import values
from kernelexec.servers.http.native.replies import BYTES, SESSION, Create, Segment, reply
from kernelexec.servers.http.native.sessions import Sessions
from kernelexec.servers.http.service import Service
from kernelexec.sessions.handles import NO_DEFAULT


def add_routes(app: FastAPI, service: Service, sessions: Sessions) -> None:
    _add_variable_routes(app, sessions)
    _add_file_routes(app, service, sessions)

    @app.get(f"{SESSION}/description", response_model=protocol.Description)
    async def describe(request: Request, session: Segment, max_chars: int = 4000, create: Create = False) -> Response:
        """The variables and files, as text for a model."""
        async with sessions.using(request, session, create) as handle:
            return reply(protocol.Description(text=await wait(handle.describe(max_chars))))

    @app.get(f"{SESSION}/notebook")
    async def get_notebook(request: Request, session: Segment, create: Create = False) -> Response:
        """The cells so far, as a Jupyter notebook."""
        async with sessions.using(request, session, create, needs_kernel=False) as handle:
            notebook = await wait(handle.to_notebook())
            return reply((await asyncio.to_thread(json.dumps, notebook)).encode())


def _add_variable_routes(app: FastAPI, sessions: Sessions) -> None:
    @app.get(f"{SESSION}/variables", response_model=protocol.VariableList)
    async def list_variables(
        request: Request, session: Segment, language: str = PYTHON, create: Create = False
    ) -> Response:
        async with sessions.using(request, session, create) as handle:
            return reply(protocol.VariableList(variables=await wait(handle.variables(language))))

    @app.get(f"{SESSION}/variables/{{name}}", response_model=protocol.JsonVariable)
    async def get_variable(
        request: Request, session: Segment, name: Segment, language: str = PYTHON, create: Create = False
    ) -> Response:
        """An array or a set becomes a list, a DataFrame a list of rows, and a date ISO 8601 text."""
        name = protocol.from_segment(name)
        async with sessions.using(request, session, create) as handle:
            value = await wait(handle.get_variable(name, NO_DEFAULT, language))
            return reply(await asyncio.to_thread(values.to_json, name, value))

    @app.put(f"{SESSION}/variables/{{name}}", status_code=204)
    async def set_variable(
        request: Request,
        session: Segment,
        name: Segment,
        body: protocol.JsonVariable,
        language: str = PYTHON,
        create: Create = False,
    ) -> None:
        async with sessions.using(request, session, create) as handle:
            await wait(handle.set_variable(protocol.from_segment(name), body.value, language))

    @app.get(f"{SESSION}/values/{{name}}", response_class=Response, responses={200: BYTES})
    async def get_binary_value(
        request: Request, session: Segment, name: Segment, language: str = PYTHON, create: Create = False
    ) -> Response:
        """A variable in kernelexec's binary form, which keeps Python's types."""
        name = protocol.from_segment(name)
        async with sessions.using(request, session, create) as handle:
            value = await wait(handle.get_variable(name, NO_DEFAULT, language))
            return Response(await asyncio.to_thread(packing.pack_data, name, value), media_type=protocol.BINARY)

    @app.put(f"{SESSION}/values/{{name}}", status_code=204, openapi_extra={"requestBody": BYTES})
    async def set_binary_value(
        request: Request, session: Segment, name: Segment, language: str = PYTHON, create: Create = False
    ) -> None:
        async with sessions.using(request, session, create) as handle:
            value = await asyncio.to_thread(packing.unpack_for_kernel, await request.body())
            await wait(handle.set_variable(protocol.from_segment(name), value, language))

    @app.post(f"{SESSION}/seeds", status_code=204)
    async def offer_seeds(
        request: Request, session: Segment, body: protocol.SeedsRequest, create: Create = False
    ) -> None:
        """Seeds reach the kernel before its next request."""
        async with sessions.using(request, session, create, needs_kernel=False) as handle:
            offers = await asyncio.to_thread(values.Offers.read, body.seeds)
            await wait(handle.submit(lambda backend: backend.offer(offers.seeds_for(backend))))


def _add_file_routes(app: FastAPI, service: Service, sessions: Sessions) -> None:
    @app.get(f"{SESSION}/files", response_model=protocol.FileList)
    async def list_files(request: Request, session: Segment, create: Create = False) -> Response:
        async with sessions.using(request, session, create, needs_kernel=False) as handle:
            return reply(protocol.FileList(files=await wait(handle.list_files())))

    @app.get(f"{SESSION}/files/content", response_class=Response, responses={200: BYTES})
    async def read_file(request: Request, session: Segment, path: str, create: Create = False) -> Response:
        handle = await sessions.find(request.state.scope, protocol.from_segment(session), create=create)
        return Download(service, handle, path)

    @app.put(f"{SESSION}/files/content", status_code=204, openapi_extra={"requestBody": BYTES})
    async def write_file(request: Request, session: Segment, path: str, create: Create = False) -> None:
        async with sessions.using(request, session, create, needs_kernel=False) as handle:
            await wait(handle.write_file(path, await request.body()))
