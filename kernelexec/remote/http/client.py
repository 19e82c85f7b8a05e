"""Carries the calls of `remote/rpc.py` over HTTP, as `protocol.py` describes."""

import asyncio
import base64
import contextlib
import functools
import json
from typing import Any, TypeVar, cast

import httpx

from kernelexec import background, packing
from kernelexec.backends.seeds import Offers, Seed
from kernelexec.background import offload
from kernelexec.errors import OptionError, UnsupportedError, UnsupportedLanguageError
from kernelexec.kernel.languages import PYTHON, Language, canonical
from kernelexec.models import Event, ExecutionResult, ResultEvent, SessionInfo
from kernelexec.models.jobs import ToolAnswer, ToolCall
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.operations import Operation
from kernelexec.operations.files import ReadFile
from kernelexec.operations.jobs import Submit
from kernelexec.operations.state import Configure, Install
from kernelexec.platforms.sandbox_options import Mount, SessionOptions
from kernelexec.remote.http import protocol, replies
from kernelexec.remote.http.connection import MAX_WORK_SECONDS, Connection, HttpRequest, Refused
from kernelexec.remote.http.options import Address, RemoteOptions
from kernelexec.remote.messages import EncodedOperation
from kernelexec.remote.rpc import CLOSE_SECONDS, OnEvent, OutgoingCall, RpcPool, RpcSession
from kernelexec.requirements import is_wheel
from kernelexec.workspace import MAX_FILE_BYTES, names

T = TypeVar("T")

_CREATE = {"create": "true"}
# Proxies allow 8 KB for a header.
_MAX_HEADER_BYTES = 4096


class HttpSession(RpcSession):
    """One session on the server."""

    def __init__(self, pool: "HttpPool", session_id: str) -> None:
        super().__init__(pool)
        self._segment = protocol.segment(session_id)
        self._path = f"/v1/sessions/{self._segment}"
        self._request = functools.partial(HttpRequest, session=self._segment)
        self._connection = pool.connection
        self._options = pool.options

    async def _send_cell(
        self, call: OutgoingCall, request: Submit, offers: Offers, receive: OnEvent
    ) -> ExecutionResult:
        execution = call.execution
        assert execution
        server, is_one_off = await self._connection.greet(), call.target.is_one_off

        def encode() -> bytes:
            fields: dict[str, Any] = dict(request) | {"env": self._with_env(request.env), "seeds": _as_json(offers)}
            fields["input_files"] = {
                names.escape(path): base64.b64encode(content).decode() for path, content in request.input_files.items()
            }
            # Always as a stream, whose keep-alives carry a long cell past proxies and show a dead connection.
            return protocol.encode(protocol.ExecuteRequest(**fields, stream=True))

        execute = self._request(
            "POST",
            "/v1/execute" if is_one_off else f"{self._path}/execute",
            {**_CREATE, "after": 0},
            await offload(encode) if request.input_files or offers else encode(),
            headers=await self._headers(call),
            key=call.id,
            work_seconds=MAX_WORK_SECONDS + (request.timeout or server.limits.max_timeout),
            max_silence=protocol.KEEP_ALIVE_SECONDS + self._options.reply_timeout,
            is_wanted=lambda: not call.stopped.done(),
        )

        def take(event: Event | ToolCall) -> None:
            receive(event)
            execute.query = {**execute.query, "after": len(execution.events)}  # For a retry.

        result = await self._connection.send(execute, functools.partial(_read_events, take))
        return result.model_copy(update={"session_id": call.target.session_id})

    async def _send_answer(self, call: OutgoingCall, answer: ToolAnswer) -> None:
        body = await offload(protocol.encode, answer)
        await self._connection.send(self._request("POST", f"/v1/calls/{call.id}/answer", body=body), replies.nothing)

    async def _send_operation(self, call: OutgoingCall, operation: Operation[T]) -> T:
        if isinstance(operation, Install) and any(map(is_wheel, operation.packages)):
            raise UnsupportedError("A server cannot install a wheel from this machine. Start it with --package WHEEL")
        encoded = await EncodedOperation.of(operation)
        route, arguments = operation.route, encoded.arguments
        if "env" in arguments:
            arguments["env"] = self._with_env(arguments["env"])
        path = route.path.format_map({name: protocol.segment(arguments.pop(name)) for name in route.path_fields})
        request = self._request(route.verb, self._path + path, key=None if operation.is_idempotent else call.id)
        request.headers = await self._headers(call, before_restart=operation.stops_cell)
        if protocol.has_json_body(type(operation)):
            request.body = json.dumps(arguments).encode()
        else:
            request.query = {name: names.escape(str(value)) for name, value in arguments.items() if value is not None}
            request.body, request.content_type = encoded.content, protocol.BINARY
        if isinstance(operation, ReadFile):
            request.query = {**request.query, "max_bytes": MAX_FILE_BYTES}
        # A new session can have files too: in its mounts, or in a workspace that all sessions share.
        may_have_files = operation.access == "beside_cell" and (await self._connection.greet()).shared_workspace
        creates_session = operation.creates_session or may_have_files or call.options is not None
        if creates_session:
            request.query = {**_CREATE, **request.query}
        read = functools.partial(_read_result, operation)
        try:
            return await self._connection.send(request, read, expect=None if creates_session else "unknown_session")
        except Refused:
            return operation.result_without_session(call.target.session_id)

    async def _send_seeds(self, call: OutgoingCall, offers: Offers) -> bool:
        body = await offload(lambda: protocol.encode(protocol.SeedsRequest(seeds=_as_json(offers))))
        try:
            request = self._request("POST", f"{self._path}/seeds", body=body)
            await self._connection.send(request, replies.nothing, expect="unknown_session")
        except Refused:
            return False
        return True

    async def _send_stop(self, call: OutgoingCall) -> bool:
        request = self._request("POST", f"/v1/calls/{call.id}/interrupt", work_seconds=0)
        read = functools.partial(replies.document, protocol.Interrupted)
        try:
            return (await self._connection.send(request, read, expect="unknown_call")).interrupted
        except Refused:
            return False

    async def _pack_seed(self, seed: Seed) -> str:
        return await offload(lambda: base64.b64encode(packing.pack_for_kernel(seed.name, seed.value)).decode())

    def _with_env(self, env: dict[str, str] | None) -> dict[str, str]:
        return (self._options.env or {}) | (env or {})

    async def _headers(self, call: OutgoingCall, *, before_restart: bool = False) -> dict[str, str]:
        """Returns the header with the session's options. Options too large for one are sent ahead instead."""
        if call.options is None:
            return {}
        text = json.dumps(call.options.model_dump(mode="json", exclude_none=True))
        if len(text) <= _MAX_HEADER_BYTES:
            return {protocol.OPTIONS_HEADER: text}
        configure = Configure(options=call.options, before_restart=before_restart)
        await self._send_operation(OutgoingCall(call.target), configure)
        return {}


class HttpPool(RpcPool[HttpSession]):
    """One token's sessions on one server."""

    options: RemoteOptions

    def __init__(self, address: Address, options: RemoteOptions) -> None:
        super().__init__(options.on_audit, options.tools, options.timeout)
        self.options = options
        self.languages = _ServerLanguages(self)
        self.connection = Connection(address, options)

    def server_info(self) -> protocol.ServerInfo:
        """Returns what the server says of itself. The first call blocks, so the engine's thread must not make it."""
        return self.connection.info or background.submit(self.connection.greet()).result()

    def environment(self) -> ExecutionEnvironment:
        return self.server_info().environment

    def check_session_options(self, session_id: str, options: SessionOptions) -> None:
        if any(isinstance(each, Mount) for each in options.mounts or ()):
            raise OptionError(protocol.NO_HOST_PATHS)
        for name in (options.env or {}).keys() & (self.options.env or {}).keys():
            raise OptionError(f"A session cannot set {name}, which the executor's env sends with each call")

    async def describe(self) -> list[SessionInfo]:
        read = functools.partial(replies.document, protocol.SessionList)
        return (await self.connection.send(HttpRequest("GET", "/v1/sessions"), read)).sessions

    async def warm_up(self) -> None:
        await self.connection.greet()

    async def close(self) -> None:
        await self._stop_calls(min(CLOSE_SECONDS, self.options.reply_timeout))
        await self.connection.close()

    def _make_session(self, session_id: str) -> HttpSession:
        return HttpSession(self, session_id)

    async def _has_state_dir(self) -> bool:
        return (await self.connection.greet()).durable


class _ServerLanguages:
    def __init__(self, pool: HttpPool) -> None:
        self._pool = pool

    def get(self, language: str) -> Language:
        name = canonical(language)
        if name != PYTHON and name not in self.names():
            raise UnsupportedLanguageError(f"The server cannot run {language!r}. Supported: {', '.join(self.names())}.")
        return Language(name, worker="")

    def names(self) -> list[str]:
        return list(self._pool.server_info().languages)


def _as_json(offers: Offers) -> dict[str, protocol.SeedOffer]:
    return {
        name: protocol.SeedOffer(
            digest=offer.digest, data=offer.value, forced=offer.forced, replaces=offer.replaces, repeated=offer.repeated
        )
        for name, offer in offers.items()
    }


async def _read_result(operation: Operation[T], response: httpx.Response) -> T:
    if operation.has_empty_reply:
        await replies.nothing(response)
        return cast(T, None if operation.result_type is None else True)
    if operation.has_binary_result:
        encoded: Any = await replies.binary(response)
    else:
        encoded = await replies.document(dict, response)
        encoded = encoded.get(key) if (key := operation.route.result_key) else encoded
    return await offload(operation.decode_result, encoded)


async def _read_events(receive: OnEvent, response: httpx.Response) -> ExecutionResult:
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
                receive(event.call)
            elif not isinstance(event, protocol.StartedEvent | protocol.KeepAliveEvent):
                receive(event)
    raise EOFError("the reply ended before the result")
