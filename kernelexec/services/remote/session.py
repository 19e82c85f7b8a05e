"""One session on the server."""

import asyncio
import base64
import contextlib
import functools
import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import httpx

from kernelexec import background, packing, protocol
from kernelexec.backend.cell import Cell, FilePath
from kernelexec.backend.interface import SessionBackend
from kernelexec.backend.seeds import Seed
from kernelexec.background import offload
from kernelexec.client.messages import Bundle
from kernelexec.errors import KernelExecError, UnsupportedError, VariableNotFoundError, WorkspaceFileNotFoundError
from kernelexec.languages import Language
from kernelexec.models import ErrorInfo, ExecutionResult, FileInfo, ResultEvent, SessionInfo, VariableInfo
from kernelexec.models.base import Model
from kernelexec.packages.names import is_wheel
from kernelexec.services.remote import replies
from kernelexec.services.remote.connection import (
    MAX_WORK_SECONDS,
    Connection,
    Reader,
    Refused,
    Request,
    Withdrawn,
    new_key,
)
from kernelexec.services.remote.options import RemoteOptions
from kernelexec.workspace import names
from kernelexec.workspace.folder import file_content

if TYPE_CHECKING:
    from nbformat import NotebookNode

T = TypeVar("T")

_INTERRUPT_PAUSE = 0.05


class _Notebook(Model):
    nbformat: Literal[4]
    nbformat_minor: int
    metadata: Bundle
    cells: list[Bundle]


def path_of(session_id: str, route: str = "") -> str:
    return f"/v1/sessions/{protocol.segment(session_id)}{route}"


async def interrupt(connection: Connection, session_id: str, key: str | None = None) -> bool:
    """Stops the session's running call, or with `key` only the cell that was sent with it."""
    path = f"/v1/calls/{key}/interrupt" if key else path_of(session_id, "/interrupt")
    read = functools.partial(replies.document, protocol.Interrupted)
    unknown = "unknown_call" if key else "unknown_session"
    try:
        return (await connection.send(Request("POST", path, work_seconds=0), read, expect=unknown)).interrupted
    except Refused:
        return False


class RemoteSession(SessionBackend):
    def __init__(self, connection: Connection, options: RemoteOptions, session_id: str, *, durable: bool) -> None:
        self.is_one_off = not durable
        """The server then deletes it with its cell, even if this process has died by then."""
        self._connection = connection
        self._options = options
        self._session_id = session_id
        self._cell: Cell | None = None
        self._key = ""
        self._is_installing = False
        self._stopping: asyncio.Task[None] | None = None

    async def run(self, cell: Cell) -> ExecutionResult:
        self._cell, self._key = cell, new_key()
        try:
            files = await offload(_encode_files, cell.input_files) if cell.input_files else {}
            result = await self._with_seeds(cell.seeds, lambda offers: self._execute(cell, files, offers))
        except Withdrawn:
            reason = "The cell was interrupted before it started."
            error = ErrorInfo(name="Interrupted", value=reason, traceback=reason)
            result = ExecutionResult(status="interrupted", exit_code=130, errors=reason, error=error)
        finally:
            self._finish()
        return result.model_copy(update={"session_id": self._session_id})

    def interrupt(self, only: Cell | None = None) -> bool:
        if (only and only is not self._cell) or not (self._cell or self._is_installing):
            return False
        if self._cell:
            self._cell.stop_requested = True
        if self._stopping is None or self._stopping.done():
            self._stopping = background.start(self._stop())
        return True

    async def offer(self, seeds: Mapping[str, Seed]) -> None:
        async def send(offers: dict[str, protocol.SeedOffer]) -> None:
            body = await offload(protocol.encode, protocol.SeedsRequest(seeds=offers))
            await self._connection.send(self._request("POST", "/seeds", body), replies.nothing, expect="missing_seeds")

        if seeds:
            await self._with_seeds(seeds, send)

    async def set_variable(self, name: str, value: object, language: Language) -> None:
        content = await offload(packing.pack_for_kernel, name, value)
        await self._put(f"/values/{protocol.segment(name)}", content, language=language.name)

    async def get_variable(self, name: str, language: str) -> object:
        content = await self._get_if_known(f"/values/{protocol.segment(name)}", replies.binary, language=language)
        if content is None:
            raise VariableNotFoundError(f"Session {self._session_id!r} has no variable {name!r}")
        return await offload(packing.unpack_data, name, content)

    async def variables(self, language: str) -> list[VariableInfo]:
        read = functools.partial(replies.document, protocol.VariableList)
        listed = await self._get_if_known("/variables", read, language=language)
        return listed.variables if listed else []

    async def write_file(self, path: FilePath, content: bytes | str) -> None:
        await self._put("/files/content", file_content(path, content), path=_encode_path(path))

    async def read_file(self, path: FilePath) -> bytes:
        content = await self._get_if_known("/files/content", replies.binary, path=_encode_path(path))
        if content is None:
            raise WorkspaceFileNotFoundError(f"The workspace has no file {names.quote(path)}.")
        return content.getvalue()

    async def list_files(self) -> list[FileInfo]:
        async def read(response: httpx.Response) -> list[FileInfo]:
            files = (await replies.document(protocol.FileList, response)).files
            for file in files:
                replies.check_path(file.path)
            return files

        return await self._get_if_known("/files", read) or []

    async def describe(self, max_chars: int) -> str:
        read = functools.partial(replies.document, protocol.Description)
        return (await self._get("/description", read, max_chars=max_chars)).text[:max_chars]

    async def to_notebook(self) -> "NotebookNode":
        import nbformat

        checked = await self._get("/notebook", functools.partial(replies.document, _Notebook))
        notebook: NotebookNode = await offload(nbformat.from_dict, dict(checked))
        return notebook

    async def install(self, requirements: list[str]) -> None:
        if any(map(is_wheel, requirements)):
            raise UnsupportedError("A server cannot install a wheel from this machine. Start it with --package WHEEL")
        body = protocol.encode(protocol.InstallRequest(packages=requirements))
        self._is_installing = True
        try:
            await self._connection.send(self._request("POST", "/install", body), replies.nothing)
        finally:
            self._finish()

    async def restart(self) -> None:
        await self._connection.send(self._request("POST", "/restart"), replies.nothing)

    async def undo(self, steps: int) -> None:
        request = self._request("POST", "/undo", protocol.encode(protocol.UndoRequest(steps=steps)), key=new_key())
        await self._connection.send(request, replies.nothing)

    async def fork(self, new_id: str) -> None:
        request = self._request("POST", "/fork", protocol.encode(protocol.NewSession(session_id=new_id)), key=new_key())
        await self._connection.send(request, functools.partial(replies.document, SessionInfo))

    async def hibernate(self) -> list[str]:
        async def read(response: httpx.Response) -> list[str]:
            if response.status_code == 204:  # The server is of an earlier release.
                return []
            return (await replies.document(protocol.Notices, response)).notices

        with contextlib.suppress(Refused):
            request = Request("POST", path_of(self._session_id, "/hibernate"), {"notices": "true"})
            return await self._connection.send(request, read, expect="unknown_session")
        return []

    def _request(
        self,
        method: str,
        route: str,
        body: bytes | None = None,
        query: Mapping[str, object] | None = None,
        **details: Any,
    ) -> Request:
        return Request(method, path_of(self._session_id, route), {"create": "true", **(query or {})}, body, **details)

    async def _get(self, route: str, read: Reader[T], **query: object) -> T:
        return await self._connection.send(self._request("GET", route, query=query), read)

    async def _get_if_known(self, route: str, read: Reader[T], **query: object) -> T | None:
        """Returns None for a session that the server does not have. To read from it must not create it."""
        with contextlib.suppress(Refused):
            if route.startswith("/files") and (await self._connection.greet()).shared_workspace:
                return await self._get(route, read, **query)  # Even a new session has files there.
            request = Request("GET", path_of(self._session_id, route), query)
            return await self._connection.send(request, read, expect="unknown_session")
        return None

    async def _put(self, route: str, content: bytes, **query: object) -> None:
        request = self._request("PUT", route, content, query, content_type=protocol.BINARY)
        await self._connection.send(request, replies.nothing)

    async def _execute(
        self, cell: Cell, files: dict[str, str], offers: dict[str, protocol.SeedOffer]
    ) -> ExecutionResult:
        timeout = cell.timeout or self._options.timeout
        # Always as a stream, whose keep-alives carry a long cell past proxies and show a dead connection.
        body = protocol.ExecuteRequest(
            code=cell.code,
            language=cell.language.name,
            timeout=timeout,
            atomic=cell.atomic,
            env=(self._options.env or {}) | cell.env,
            input_files=files,
            seeds=offers,
            stream=True,
        )
        request = self._request(
            "POST",
            "/execute",
            await offload(protocol.encode, body) if files or offers else protocol.encode(body),
            key=self._key,
            work_seconds=MAX_WORK_SECONDS + (timeout or (await self._connection.greet()).limits.max_timeout),
            max_silence=protocol.KEEP_ALIVE_SECONDS + self._options.reply_timeout,
            is_wanted=lambda: not cell.stop_requested,
        )
        if self.is_one_off:
            request.path, request.query = "/v1/execute", {}
        return await self._connection.send(request, functools.partial(_follow, cell), expect="missing_seeds")

    async def _with_seeds(
        self, seeds: Mapping[str, Seed], send: Callable[[dict[str, protocol.SeedOffer]], Awaitable[T]]
    ) -> T:
        """Offers digests first, and then the values that the server lacks."""
        wanted = {name for name, seed in seeds.items() if seed.forced or self.is_one_off}
        while True:
            try:
                outcome = await send(await offload(_encode_seeds, seeds, wanted) if seeds else {})
            except Refused as refused:
                missing = (seeds.keys() & refused.fault.missing_seeds) - wanted
                if not missing:
                    raise replies.error_of(refused.fault) from None
                wanted |= missing
            else:
                for seed in seeds.values():
                    seed.forced = False
                return outcome

    async def _stop(self) -> None:
        """Goes on until the server has the call, which the interrupt may overtake on the way."""
        key = self._key if self._cell else None
        pause = _INTERRUPT_PAUSE
        with contextlib.suppress(KernelExecError):  # The call itself meets the same trouble, and reports it.
            while not await interrupt(self._connection, self._session_id, key):
                await asyncio.sleep(pause)
                pause = min(2 * pause, 1)

    def _finish(self) -> None:
        if self._stopping:
            self._stopping.cancel()
        self._cell, self._is_installing, self._stopping = None, False, None


async def _follow(cell: Cell, response: httpx.Response) -> ExecutionResult:
    events = replies.events(response)
    async with contextlib.aclosing(events):
        async for event in events:
            if isinstance(event, protocol.ErrorEvent):
                if event.error.reason == "missing_seeds":  # After a wait in line that outlasted a keep-alive.
                    raise Refused(event.error)
                raise replies.error_of(event.error)
            if isinstance(event, ResultEvent):
                # Only a response that was read to its end leaves its connection fit for the next.
                with contextlib.suppress(httpx.TransportError, TimeoutError):
                    async with asyncio.timeout(1):
                        await anext(events, None)
                return event.result
            if cell.on_event and not isinstance(event, protocol.StartedEvent | protocol.KeepAliveEvent):
                cell.on_event(event)
    raise EOFError("the reply ended before the result")


def _encode_path(path: FilePath) -> str:
    names.split(path, names.ANY_ROOT)
    return names.escape(os.fspath(path))


def _encode_files(files: Mapping[Any, bytes | str]) -> dict[str, str]:
    return {_encode_path(path): base64.b64encode(file_content(path, data)).decode() for path, data in files.items()}


def _encode_seeds(seeds: Mapping[str, Seed], with_values: Collection[str]) -> dict[str, protocol.SeedOffer]:
    return {
        name: protocol.SeedOffer(
            digest=seed.compute_digest(),
            data=base64.b64encode(packing.pack_for_kernel(name, seed.value)).decode() if name in with_values else None,
            forced=seed.forced,
        )
        for name, seed in seeds.items()
    }
