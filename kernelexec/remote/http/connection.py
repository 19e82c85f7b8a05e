"""Requests to one server: how long each may take, and when it is safe to send it again."""

import asyncio
import ipaddress
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

import httpx

from kernelexec.errors import (
    KernelError,
    KernelExecError,
    LimitError,
    OptionError,
    SessionInUseError,
    UnsupportedError,
    executor_is_closed,
)
from kernelexec.kernel import messages
from kernelexec.remote.http import protocol, replies
from kernelexec.remote.http.options import Address, RemoteOptions
from kernelexec.remote.messages import Fault
from kernelexec.remote.rpc import NotStarted
from kernelexec_kernel.wire import ProtocolError

T = TypeVar("T")
Reader = Callable[[httpx.Response], Awaitable[T]]

MAX_WORK_SECONDS = 1800
"""A request may take this long beyond a cell's own timeout: enough for a queue, a kernel's start and an install."""
# A server learns its languages from its executor, which may first have to build an image or join a cluster.
_SERVER_START_SECONDS = 600
_IDLE_CONNECTIONS = 32
_IDLE_SECONDS = 4
"""This is less than servers and proxies allow, so that none closes a connection just as it is reused."""
_LONGEST_PAUSE = 5
_DOUBT = " The call may or may not have been carried out."


@dataclass
class HttpRequest:
    method: str
    path: str
    query: Mapping[str, object] = field(default_factory=dict)
    body: bytes | None = None
    content_type: str = "application/json"
    headers: Mapping[str, str] = field(default_factory=dict)
    key: str | None = None
    """Work that must not be done twice has a key. A request without one has to be harmless to repeat."""
    work_seconds: float = MAX_WORK_SECONDS
    """This is 0 for a request that the server answers at once."""
    max_silence: float | None = None
    """After this many seconds without data, the connection counts as dropped."""
    is_wanted: Callable[[], bool] = lambda: True
    """This is asked before each attempt, while the server is known not to have begun."""
    session: str | None = None
    """This is the segment of the session that the request is about, for a proxy that routes by it."""
    is_rejoining: bool = False
    """If true, an earlier attempt may have begun, so a server that does not know the key must not act."""

    @property
    def target(self) -> str:
        query = dict(self.query)
        if self.session and not self.path.startswith("/v1/sessions/"):
            query["session"] = self.session
        return f"{self.path}?{urlencode(query)}" if query else self.path


class Refused(Exception):
    """The server refused a request for the reason that its sender said to expect."""


class _RetryableError(Exception):
    """An attempt has failed in such a way that a later one may succeed."""

    def __init__(
        self, error: KernelExecError, *, may_have_begun: bool, pause: float = 0, is_stopping: bool = False
    ) -> None:
        self.error = error
        self.may_have_begun = may_have_begun
        self.pause = pause
        self.is_stopping = is_stopping
        """The server is finishing its cells. Patience counts only from when it has gone."""


class Connection:
    def __init__(self, address: Address, options: RemoteOptions) -> None:
        self.info: protocol.ServerInfo | None = None
        self._url = address.url
        self._options = options
        self._greeting: asyncio.Task[protocol.ServerInfo] | None = None
        self._attempts: set[asyncio.Task[object]] = set()
        try:
            self._client = httpx.AsyncClient(
                base_url=address.url,
                headers={"Authorization": f"Bearer {address.token}", "Accept-Encoding": "identity"},
                # With a limit on connections, an interrupt could wait behind the cells that it is meant to stop.
                limits=httpx.Limits(max_keepalive_connections=_IDLE_CONNECTIONS, keepalive_expiry=_IDLE_SECONDS),
                follow_redirects=False,
                trust_env=not _is_loopback(address.url),
            )
        except (httpx.InvalidURL, ValueError, OSError) as error:
            raise OptionError(f"Invalid url, or proxy or certificate settings in the environment: {error}") from None

    async def greet(self) -> protocol.ServerInfo:
        """Comes before all else, so that no code or data goes to a server that is not ours."""
        if self.info is None:
            if self._greeting is None or self._greeting.done():
                request = HttpRequest("GET", "/v1/server", work_seconds=_SERVER_START_SECONDS)
                self._greeting = asyncio.create_task(self._send_with_retries(request, self._read_greeting))
            self.info = await asyncio.shield(self._greeting)
        return self.info

    async def send(self, request: HttpRequest, read: Reader[T], *, expect: str | None = None) -> T:
        """Raises `Refused` for a refusal whose reason is `expect`."""
        limit = (await self.greet()).limits.max_body_bytes
        if request.body and len(request.body) > limit:
            raise LimitError(f"The request takes {len(request.body):,} bytes, and the server's limit is {limit:,}.")
        return await self._send_with_retries(request, read, expect)

    async def close(self) -> None:
        for attempt in self._attempts:
            attempt.cancel()
        await self._client.aclose()

    async def _read_greeting(self, response: httpx.Response) -> protocol.ServerInfo:
        greeting = await replies.document(dict, response, replies.MAX_FAULT_BYTES)
        release = messages.validate(protocol.ServerRelease, greeting)
        if release.protocol != protocol.PROTOCOL:
            newer = "server" if release.protocol > protocol.PROTOCOL else "client"
            raise UnsupportedError(
                f"The server at {self._url} (kernelexec {release.version:.50}, protocol {release.protocol}) "
                f"cannot work with this client (kernelexec {version('kernelexec')}, protocol {protocol.PROTOCOL}). "
                f"Install the {newer}'s release on both sides (see CHANGELOG.md)."
            )
        info: protocol.ServerInfo = messages.validate(protocol.ServerInfo, greeting)
        return info

    async def _send_with_retries(self, request: HttpRequest, read: Reader[T], expect: str | None = None) -> T:
        may_have_begun, deadline, pause = False, None, 0.05
        latest = time.monotonic() + request.work_seconds
        while True:
            if not (may_have_begun or request.is_wanted()):
                raise NotStarted
            began = time.monotonic()
            try:
                request.is_rejoining = may_have_begun and bool(request.key)
                return await self._watch(request, read, expect)
            except _RetryableError as retryable:
                now, patience = time.monotonic(), self._options.retry_timeout
                # A server that lacks the session has not begun on it, whatever became of the earlier attempts.
                may_have_begun = retryable.may_have_begun or (
                    may_have_begun and not isinstance(retryable.error, SessionInUseError)
                )
                # A long cell may lose its connection more than once. Each loss gets the full patience.
                is_new_loss = retryable.may_have_begun and began + patience < now
                if deadline is None or ((is_new_loss or retryable.is_stopping) and now < latest):
                    deadline = now + patience
                # A server that has never answered is more likely mistyped than restarting.
                is_absent = self.info is None and not retryable.pause and not retryable.may_have_begun
                if now >= deadline or is_absent:
                    tried = f" It was tried for {patience:g} s (retry_timeout)." if patience and not is_absent else ""
                    doubt = _DOUBT if may_have_begun and request.key else ""
                    raise type(retryable.error)(f"{retryable.error}{tried}{doubt}") from None
                wait = max(pause, retryable.pause) * random.uniform(1, 1.25)
                await asyncio.sleep(min(wait, _LONGEST_PAUSE, deadline - now))
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _watch(self, request: HttpRequest, read: Reader[T], expect: str | None) -> T:
        """Makes one attempt. Work can take long, so the server counts as stalled only if it answers nothing at all."""
        if self._client.is_closed:
            raise executor_is_closed()
        patience = self._options.reply_timeout
        deadline = time.monotonic() + patience + request.work_seconds
        attempt = asyncio.create_task(self._attempt(request, read, expect))
        self._attempts.add(attempt)
        try:
            while not (await asyncio.wait([attempt], timeout=patience))[0]:
                if time.monotonic() >= deadline or not request.work_seconds:
                    raise self._stall(request, f"did not finish its reply within {patience + request.work_seconds:g} s")
                if await self._is_stalled(request.session) and not attempt.done():
                    raise self._stall(request, f"has answered nothing for {patience:g} s")
            if attempt.cancelled():
                raise executor_is_closed()
            return attempt.result()
        finally:
            attempt.cancel()
            self._attempts.discard(attempt)

    def _stall(self, request: HttpRequest, how: str) -> KernelError:
        doubt = _DOUBT if request.key else ""
        return KernelError(f"The server at {self._url} {how} (reply_timeout).{doubt}")

    async def _is_stalled(self, session: str | None) -> bool:
        health = HttpRequest("GET", "/health", session=session).target
        try:
            async with asyncio.timeout(self._options.reply_timeout), self._client.stream("GET", health, timeout=None):
                return False
        except TimeoutError:
            return True
        except (httpx.HTTPError, RuntimeError):
            return False  # One that is shutting down takes no new connections, but still finishes its cells.

    async def _attempt(self, request: HttpRequest, read: Reader[T], expect: str | None) -> T:
        headers = dict(request.headers)
        if request.body is not None:
            headers["Content-Type"] = request.content_type
        if request.key:
            headers[protocol.IDEMPOTENCY_HEADER] = request.key
        if request.is_rejoining:
            headers[protocol.REJOIN_HEADER] = "true"
        timeout = httpx.Timeout(None, connect=self._options.reply_timeout / 2, read=request.max_silence)
        try:
            async with self._client.stream(
                request.method, request.target, content=request.body, headers=headers, timeout=timeout
            ) as response:
                if not response.is_success:
                    raise self._refusal(request, response, await replies.fault(response), expect)
                return await read(response)
        except SessionInUseError as error:  # Another server has yet to hand it over.
            raise _RetryableError(error, may_have_begun=False) from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            message = f"The server at {self._url} cannot be reached ({_cause(error)}). Is `kernelexec serve` running?"
            raise _RetryableError(KernelError(message), may_have_begun=False) from None
        except (httpx.TransportError, EOFError) as error:
            if self.info is None and isinstance(error, httpx.RemoteProtocolError):
                raise self._not_ours(f"it does not answer in HTTP: {_cause(error)}") from None
            message = f"The connection to {self._url} was lost ({_cause(error)})."
            raise _RetryableError(KernelError(message), may_have_begun=True) from None
        except httpx.InvalidURL as error:
            raise LimitError(f"The id, name or path cannot go in a URL: {_cause(error)}") from None
        except ProtocolError as error:
            raise self._not_ours(f"its reply cannot be used: {error}") from None

    def _refusal(
        self, request: HttpRequest, response: httpx.Response, fault: Fault | None, expect: str | None
    ) -> Exception:
        status = response.status_code
        if status == 401:
            return OptionError(f"Invalid token: the server at {self._url} does not accept it")
        if 300 <= status < 400:
            location = response.headers.get("location", "")
            return OptionError(f"Invalid url: {self._url} redirects to {location!r:.200}. Redirects are not followed.")
        # A kernel that fails is a 503 too, and is no passing state of the server.
        if status == 429 or (status == 503 and fault and fault.kind == KernelExecError.__name__):
            message = f"The server at {self._url} takes no calls now. {fault.message if fault else '':.500}".strip()
            error = (LimitError if status == 429 else KernelError)(message)
            is_stopping = bool(fault and fault.reason == "stopping")
            return _RetryableError(error, may_have_begun=False, pause=_retry_after(response), is_stopping=is_stopping)
        if fault is None and status in (502, 503, 504):
            error = KernelError(f"A proxy at {self._url} cannot reach the server (status {status}).")
            return _RetryableError(error, may_have_begun=True, pause=_retry_after(response))
        if fault is None or (self.info is None and status == 404):
            return self._not_ours(f"it answers with the status {status}")
        if request.is_rejoining and fault.reason == "unknown_call":
            return KernelError(
                f"The connection to {self._url} was lost, and the server has no record of the call: it may have "
                "restarted. The call may or may not have been carried out, and was not run again."
            )
        return Refused() if expect and fault.reason == expect else fault.to_error()

    def _not_ours(self, why: str) -> KernelError:
        if self.info is None:
            return KernelError(f"{self._url} is not the URL of a kernelexec server: {why}")
        return KernelError(f"The server at {self._url} broke the protocol: {why}")


def _retry_after(response: httpx.Response) -> float:
    given = response.headers.get("retry-after", "")
    return max(float(given), 0.05) if given.isdecimal() else 0.5


def _cause(error: Exception) -> str:
    return f"{error!s:.200}" or type(error).__name__


def _is_loopback(url: str) -> bool:
    """Tells whether a URL names this machine's loopback, which a proxy cannot reach and whose token it must not see."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
