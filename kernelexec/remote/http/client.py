"""Carries the calls of `remote/rpc.py` over HTTP, as `protocol.py` describes."""

import asyncio
import base64
import contextlib
import functools
import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import httpx

from kernelexec import background, packing
from kernelexec.backends.base import Forks
from kernelexec.backends.cell import Cell
from kernelexec.backends.seeds import Seed
from kernelexec.backends.tool_calls import ToolCalls
from kernelexec.background import offload
from kernelexec.errors import OptionError, UnsupportedError, UnsupportedLanguageError
from kernelexec.kernel.languages import PYTHON, Language, canonical
from kernelexec.models import ExecutionResult, ResultEvent, SessionInfo
from kernelexec.models.jobs import ToolAnswer, ToolCall
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.operations import Operation
from kernelexec.operations.files import ReadFile
from kernelexec.operations.jobs import CancelJob, ListJobs
from kernelexec.operations.state import Install
from kernelexec.platforms.sandbox_options import Mount, SessionOptions
from kernelexec.remote.http import protocol, replies
from kernelexec.remote.http.connection import MAX_WORK_SECONDS, Connection, Reader, Refused, Request, new_key
from kernelexec.remote.http.options import Address, RemoteOptions
from kernelexec.remote.rpc import EncodedOperation, Offers, PendingCall, RpcPool, RpcSession, describe_tools
from kernelexec.requirements import is_wheel
from kernelexec.workspace import MAX_FILE_BYTES, names

T = TypeVar("T")

_CLOSE_SECONDS = 10
_CREATE = {"create": "true"}


class HttpSession(RpcSession):
    """One session on the server."""

    def __init__(self, connection: Connection, options: RemoteOptions, session_id: str, *, durable: bool) -> None:
        super().__init__(protocol.check_id(session_id), durable=durable)
        self._connection = connection
        self._options = options

    async def _send_cell(
        self, call: PendingCall, cell: Cell, files: dict[str, bytes], offers: Offers
    ) -> ExecutionResult:
        server = await self._connection.greet()
        options: dict[str, Any] = dict(cell.options) | {"env": (self._options.env or {}) | (cell.options.env or {})}
        newer = {"default_timeout": self._options.timeout, "tools": describe_tools(self._options.tools)}
        if server.revision > 1:
            options |= newer
        elif self._options.tools:
            raise UnsupportedError("The server's release of kernelexec is too old to call tools. Upgrade it.")
        else:
            options["timeout"] = cell.options.timeout or self._options.timeout

        def encode() -> bytes:
            encoded = {names.escape(path): base64.b64encode(content).decode() for path, content in files.items()}
            # Always as a stream, whose keep-alives carry a long cell past proxies and show a dead connection.
            body = protocol.ExecuteRequest(
                code=cell.code,
                language=cell.language.name,
                input_files=encoded,
                seeds=_as_json(offers),
                stream=True,
                **options,
            )
            return protocol.encode(
                body, exclude=dict.fromkeys(newer.keys() - options.keys(), True) | _unknown_to(server)
            )

        request = Request(
            "POST",
            _path(self.session_id, "/execute") if self.durable else "/v1/execute",
            _CREATE if self.durable else {},
            await offload(encode) if files or offers else encode(),
            key=call.id,
            work_seconds=MAX_WORK_SECONDS + (cell.options.timeout or server.limits.max_timeout),
            max_silence=protocol.KEEP_ALIVE_SECONDS + self._options.reply_timeout,
            is_wanted=lambda: not cell.stop_requested,
        )
        tools = ToolCalls(self._options.tools, cell)

        async def send(answer: ToolAnswer) -> None:
            body = await offload(protocol.encode, answer)
            await self._connection.send(Request("POST", f"/v1/calls/{call.id}/answer", body=body), replies.nothing)

        try:
            read = functools.partial(_read_events, cell, lambda asked: tools.serve(asked, send))
            result = await self._connection.send(request, read)
        finally:
            tools.abandon()
        return result.model_copy(update={"session_id": self.session_id})

    async def _send_operation(self, call: PendingCall, operation: Operation[T], encoded: EncodedOperation) -> T:
        if isinstance(operation, Install) and any(map(is_wheel, operation.packages)):
            raise UnsupportedError("A server cannot install a wheel from this machine. Start it with --package WHEEL")
        route, arguments = operation.route, dict(encoded.arguments)
        if "env" in arguments:
            arguments["env"] = (self._options.env or {}) | (arguments["env"] or {})
        path = route.path.format_map({name: protocol.segment(arguments.pop(name)) for name in route.path_fields})
        request = Request(route.verb, _path(self.session_id, path), key=None if operation.is_idempotent else call.id)
        if protocol.has_json_body(type(operation)):
            request.body = json.dumps(arguments).encode()
        else:
            request.query = {name: names.escape(str(value)) for name, value in arguments.items() if value is not None}
            request.body, request.content_type = encoded.content, protocol.BINARY
        if isinstance(operation, ReadFile):
            request.query = {**request.query, "max_bytes": MAX_FILE_BYTES}
        # Where sessions share a workspace, even a new one has files.
        if operation.creates_session or (
            operation.access == "beside_cell" and (await self._connection.greet()).shared_workspace
        ):
            request.query = {**_CREATE, **request.query}
        read = functools.partial(_read_result, operation)
        try:
            return await self._connection.send(
                request, read, expect=None if operation.creates_session else "unknown_session"
            )
        except Refused:
            return operation.result_without_session(self.session_id)

    async def _send_seeds(self, offers: Offers) -> None:
        if offers:
            unknown = _unknown_to(await self._connection.greet())
            body = await offload(
                lambda: protocol.encode(protocol.SeedsRequest(seeds=_as_json(offers)), exclude=unknown)
            )
            await self._connection.send(
                Request("POST", _path(self.session_id, "/seeds"), _CREATE, body), replies.nothing
            )

    async def _send_stop(self, call: PendingCall) -> bool:
        return await _interrupt(self._connection, self.session_id, call.id if call.cell else None)

    async def _pack_seed(self, seed: Seed) -> str:
        return await offload(lambda: base64.b64encode(packing.pack_for_kernel(seed.name, seed.value)).decode())


class HttpPool(RpcPool[HttpSession]):
    """One token's sessions on one server."""

    options: RemoteOptions

    def __init__(self, address: Address, options: RemoteOptions) -> None:
        super().__init__(options.on_audit, options.tools, options.timeout)
        self.options = options
        self.languages = _Languages(self)
        self._connection = Connection(address, options)

    def server_info(self) -> protocol.ServerInfo:
        """Returns what the server says of itself. The first call blocks, so the engine's thread must not make it."""
        return self._connection.info or background.submit(self._connection.greet()).result()

    def environment(self) -> ExecutionEnvironment:
        return self.server_info().environment

    def check_session_options(self, session_id: str, options: SessionOptions) -> SessionOptions:
        if any(isinstance(each, Mount) for each in options.mounts or ()):
            raise OptionError(protocol.NO_HOST_PATHS)
        for name in (options.env or {}).keys() & (self.options.env or {}).keys():
            raise OptionError(f"A session cannot set {name}, which the executor's env sends with each call")
        return options

    async def exists(self, session_id: str) -> bool:
        return await self._is_known(Request("GET", _path(session_id)), functools.partial(replies.document, SessionInfo))

    async def describe(self) -> list[SessionInfo]:
        read = functools.partial(replies.document, protocol.SessionList)
        return (await self._connection.send(Request("GET", "/v1/sessions"), read)).sessions

    async def warm_up(self) -> None:
        await self._connection.greet()

    async def _fork_on_server(self, source_id: str, forks: Forks) -> None:
        path, body = "/fork_many", protocol.encode(protocol.NewForks(**dict(forks)))
        read: Callable[[httpx.Response], Awaitable[object]] = functools.partial(replies.document, protocol.SessionList)
        if len(forks.session_ids) == 1 and forks.at is None and not forks.reseed:  # Older servers know only this.
            path, body = "/fork", protocol.encode(protocol.NewSession(session_id=forks.session_ids[0]))
            read = functools.partial(replies.document, SessionInfo)
        request = Request("POST", _path(source_id, path), _CREATE, body, key=new_key())
        await self.use(source_id, lambda _: self._connection.send(request, read), access="barrier")

    async def hibernate(self, session_id: str) -> list[str]:
        async def read(response: httpx.Response) -> list[str]:
            if response.status_code == 204:  # The server is of an earlier release.
                return []
            return (await replies.document(protocol.Notices, response)).notices

        async def hibernate(session: HttpSession) -> list[str]:
            with contextlib.suppress(Refused):
                request = Request("POST", _path(session_id, "/hibernate"), {"notices": "true"})
                return await self._connection.send(request, read, expect="unknown_session")
            return []

        return await self.use(session_id, hibernate)

    async def _release_on_server(self, session_id: str) -> None:
        if (server := await self._connection.greet()).durable:
            for job in reversed(await self.perform(session_id, ListJobs()) if server.revision > 1 else []):
                if not job.finished:
                    await self.perform(session_id, CancelJob(job_id=job.id))
            await self.interrupt(session_id)
            await self.hibernate(session_id)
        else:
            await self.delete(session_id)

    async def delete(self, session_id: str) -> bool:
        async def delete(session: HttpSession) -> bool:
            return not session.durable or await self._is_known(Request("DELETE", _path(session_id)), replies.nothing)

        return await self.use_last(session_id, delete)

    async def close(self) -> None:
        await self._stop_calls(min(_CLOSE_SECONDS, self.options.reply_timeout))
        await self._connection.close()

    def _make_session(self, session_id: str, *, durable: bool) -> HttpSession:
        return HttpSession(self._connection, self.options, session_id, durable=durable)

    async def _interrupt_on_server(self, session_id: str) -> bool:
        return await _interrupt(self._connection, session_id)

    async def _is_known(self, request: Request, read: Reader[object]) -> bool:
        try:
            await self._connection.send(request, read, expect="unknown_session")
        except Refused:
            return False
        return True


class _Languages:
    def __init__(self, pool: HttpPool) -> None:
        self._pool = pool

    def get(self, language: str) -> Language:
        name = canonical(language)
        if name != PYTHON and name not in self.names():
            raise UnsupportedLanguageError(f"The server cannot run {language!r}. Supported: {', '.join(self.names())}.")
        return Language(name, worker="")

    def names(self) -> list[str]:
        return list(self._pool.server_info().languages)


def _path(session_id: str, route: str = "") -> str:
    return f"/v1/sessions/{protocol.segment(session_id)}{route}"


def _as_json(offers: Offers) -> dict[str, protocol.SeedOffer]:
    return {
        name: protocol.SeedOffer(
            digest=offer.digest, data=offer.value, forced=offer.forced, replaces=offer.replaces, repeated=offer.repeated
        )
        for name, offer in offers.items()
    }


def _unknown_to(server: protocol.ServerInfo) -> dict[str, Any]:
    """Returns the parts of a request's seeds that an older server would refuse."""
    return {} if server.revision > 2 else {"seeds": {"__all__": {"replaces", "repeated"}}}


async def _interrupt(connection: Connection, session_id: str, key: str | None = None) -> bool:
    """Stops the session's running call, or with `key` only the cell that was sent with that key."""
    path = f"/v1/calls/{key}/interrupt" if key else _path(session_id, "/interrupt")
    read = functools.partial(replies.document, protocol.Interrupted)
    unknown = "unknown_call" if key else "unknown_session"
    try:
        return (await connection.send(Request("POST", path, work_seconds=0), read, expect=unknown)).interrupted
    except Refused:
        return False


async def _read_result(operation: Operation[T], response: httpx.Response) -> T:
    encoded: Any = None
    if operation.result_type is None:
        await replies.nothing(response)
    elif operation.has_binary_result:
        encoded = await replies.binary(response)
    else:
        encoded = await replies.document(dict, response)
        encoded = encoded.get(key) if (key := operation.route.result_key) else encoded
    return await offload(operation.decode_result, encoded)


async def _read_events(
    cell: Cell, on_tool_call: Callable[[ToolCall], None], response: httpx.Response
) -> ExecutionResult:
    events = replies.events(response)
    async with contextlib.aclosing(events):
        async for event in events:
            if isinstance(event, protocol.ErrorEvent):
                raise event.error.to_error()
            if isinstance(event, ResultEvent):
                # A connection can be used again only if its response was read to the end.
                with contextlib.suppress(httpx.TransportError, TimeoutError):
                    async with asyncio.timeout(1):
                        await anext(events, None)
                return event.result
            if isinstance(event, protocol.ToolCallEvent):
                on_tool_call(event.call)
            elif cell.on_event and not isinstance(event, protocol.StartedEvent | protocol.KeepAliveEvent):
                cell.on_event(event)
    raise EOFError("the reply ended before the result")
