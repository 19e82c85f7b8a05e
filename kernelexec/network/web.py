"""Carries a sandbox's HTTP requests to one host. Each is checked and given its secrets, and its response scrubbed."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator
from http import HTTPStatus

import h11

from kernelexec.background import cancel_and_wait
from kernelexec.network import certificates, responses
from kernelexec.network.messages import (
    PIECE_BYTES,
    WHOLE_BODY_BYTES,
    Headers,
    chained,
    is_small,
    start_of,
    values,
    with_length,
    without,
)
from kernelexec.network.outbound import OutboundConnection
from kernelexec.network.rules import endpoint
from kernelexec.network.secrets import Injector, Scrubber
from kernelexec.network.tunnel import run_together
from kernelexec.network.upstream import CONNECT_SECONDS, MAX_HEAD_BYTES, Blocked, Unreachable

_SLOW_READER_SECONDS = 24 * 3600  # After asyncio's own 30 s, what a client has yet to read would be dropped.
# A client learns this late that its host has closed an idle connection. A request that comes sooner gets a new one.
_CLOSING_SECONDS = 1
_TO_WEBSOCKET = (b"Upgrade", b"websocket")
_FOR_ONE_HOP = {b"upgrade", b"http2-settings", b"proxy-authorization", b"proxy-connection", b"alt-svc"}
_NOT_UPGRADED = "was not upgraded. Only WebSocket is carried there, and not to a host that has a secret"
_NOT_IN_BODY = "sent a placeholder in a body. This secret is put only into headers and the URL"
_NOT_IN_LARGE_BODY = "sent a placeholder in a body. A secret is put only into one of up to 1 MB, if it has in_body"
_NOT_OVER_HTTP = (
    "sent a placeholder over plain HTTP, where it is not replaced. Use https://. "
    "The application can allow plain HTTP by giving the secret's host a port such as :80 (see CHANGELOG.md)"
)


class _Peer:
    def __init__(
        self, role: type[h11.CLIENT | h11.SERVER], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.http = h11.Connection(role, MAX_HEAD_BYTES)
        self.reader = reader
        self.writer = writer
        self.is_resting = False
        """This says whether it has served a request, and sent nothing since."""

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if data := await self.reader.read(PIECE_BYTES):
                self.is_resting = False
            self.http.receive_data(data)
        return event

    async def body(self) -> AsyncIterator[bytes]:
        """Yields the rest of a message. Its trailers are dropped."""
        while isinstance(event := await self.receive(), h11.Data):
            yield bytes(event.data)

    async def send(self, *events: h11.Event) -> None:
        for event in events:
            for data in self.http.send_with_data_passthrough(event) or ():
                self.writer.write(data)
        await self.writer.drain()

    async def pass_all_to(self, other: "_Peer") -> None:
        """Carries the bytes that follow a switch of protocols, and then their end."""
        other.writer.write(self.http.trailing_data[0])
        while data := await self.reader.read(PIECE_BYTES):
            other.writer.write(data)
            await other.writer.drain()
        other.writer.write_eof()

    async def close(self) -> None:
        """Closes the connection once all that was written has been sent."""
        if not self.writer.is_closing():  # After a second close, early Python 3.11's TLS fails to abort.
            self.writer.close()
        with contextlib.suppress(OSError):
            await self.writer.wait_closed()


async def serve(connection: socket.socket, outbound: OutboundConnection, *, is_secure: bool) -> None:
    """Serves a connection to its end. A failure is told to `outbound.fail`, and then to the client."""
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(PIECE_BYTES)
    context = await asyncio.to_thread(certificates.for_sandbox, outbound.host) if is_secure else None
    try:
        transport, protocol = await loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader),
            connection,
            ssl=context,
            ssl_shutdown_timeout=_SLOW_READER_SECONDS if context else None,
        )
    except OSError:
        raise Unreachable("the client did not accept the sandbox's certificate, which is in $SSL_CERT_FILE") from None
    exchange = _HttpRelay(
        _Peer(h11.SERVER, reader, asyncio.StreamWriter(transport, protocol, reader, loop)), outbound, is_secure
    )
    try:
        await exchange.run()
    finally:
        exchange.drop_server()
        transport.abort()


class _HttpRelay:
    def __init__(self, client: _Peer, outbound: OutboundConnection, is_secure: bool) -> None:
        self._is_secure = is_secure
        self._proxy = outbound.proxy("https" if is_secure else "http")
        self._client = client
        self._outbound = outbound
        self._server: _Peer | None = None

    async def run(self) -> None:
        client = self._client
        try:
            while isinstance(request := await self._next_request(), h11.Request):
                await self._carry(request)
                if (client.http.our_state, client.http.their_state) != (h11.DONE, h11.DONE):
                    break
                client.http.start_next_cycle()
        except (Blocked, Unreachable) as error:
            self._outbound.fail(error)
            if client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
                raise ConnectionAbortedError from None
            await self._explain(403 if isinstance(error, Blocked) else 502, str(error))
        await client.close()

    def drop_server(self) -> None:
        if self._server:
            self._server.writer.transport.abort()
        self._server = None

    async def _next_request(self) -> object:
        watching = asyncio.create_task(self._watch_idle(self._server)) if self._server else None
        try:
            return await self._client.receive()
        except h11.RemoteProtocolError:
            raise Blocked(f"only HTTP/1 is carried there, with up to {MAX_HEAD_BYTES >> 10} KB of headers") from None
        finally:
            if watching:
                watching.cancel()
                await asyncio.wait([watching])

    async def _watch_idle(self, server: _Peer) -> None:
        """Gives up a connection once its host closes it or sends anything, such as a 408, between requests."""
        with contextlib.suppress(OSError):
            await server.reader.read(1)
        self.drop_server()
        await asyncio.sleep(_CLOSING_SECONDS)
        if not self._client.http.trailing_data[0]:
            self._client.writer.close()

    async def _carry(self, request: h11.Request) -> None:
        injector, scrubber = self._outbound.secrets(is_secure=self._is_secure)
        headers = self._checked_headers(request)
        is_websocket = self._outbound.is_tunnel = self._may_upgrade(request, injector)
        if is_websocket:
            headers.append(_TO_WEBSOCKET)
        if self._server and (is_websocket or self._server.reader.at_eof()):
            self.drop_server()
        server = self._server = self._server or await self._connect()
        sending = asyncio.create_task(self._send_request(server, request, headers, injector))
        answering = asyncio.create_task(self._send_response(server, request, scrubber if injector else None))
        try:
            await asyncio.wait([sending, answering], return_when=asyncio.FIRST_COMPLETED)
            # A host may refuse an upload and stop reading it, and its answer is then still to come.
            if not answering.done() and sending.result():
                raise ConnectionAbortedError
            await answering
        except h11.ProtocolError:  # Its message may quote a secret.
            raise Unreachable("the request or its response was cut short, or was not valid HTTP") from None
        finally:
            await cancel_and_wait(sending, answering)
        if server.http.our_state is h11.SWITCHED_PROTOCOL:
            await run_together(self._client.pass_all_to(server), server.pass_all_to(self._client))
            await server.close()
        elif (server.http.our_state, server.http.their_state) == (h11.DONE, h11.DONE) and not is_websocket:
            server.http.start_next_cycle()
            server.is_resting = True
        else:
            self.drop_server()
        self._outbound.is_tunnel = False

    def _may_upgrade(self, request: h11.Request, injector: Injector) -> bool:
        """Allows only WebSocket, whose frames name no other host as HTTP/2's could, and only with nothing to scrub."""
        wanted = values(list(request.headers), b"upgrade")
        if b"websocket" in wanted and not injector and not self._is_secure:
            return True
        if set(wanted) - {b"h2c"}:  # That is only an offer.
            self._outbound.advise(_NOT_UPGRADED)
        return False

    @property
    def _is_for_proxy(self) -> bool:
        """Tells whether the host's proxy reads this request. A WebSocket's bytes must never be taken for its own."""
        return bool(self._proxy) and not self._is_secure and not self._outbound.is_tunnel

    def _checked_headers(self, request: h11.Request) -> Headers:
        """Refuses a request for another host than its connection, since one address may serve many sites."""
        outbound, given = self._outbound, dict(request.headers)
        own = [endpoint(outbound.host, None), endpoint(outbound.host, outbound.port)]
        named = given.get(b"host", own[1].encode()).decode("latin-1").lower().replace(".:", ":").removesuffix(".")
        if named not in own or not request.target.startswith((b"/", b"*")):
            raise Blocked("the request names another host than the one that it was sent to")
        if request.method.upper() in (b"CONNECT", b"TRACE"):  # A trace would echo the password of the host's proxy.
            raise Blocked(f"the method {request.method.decode()} is not carried")
        # A length beside chunks could be read in two ways.
        dropped = _FOR_ONE_HOP | ({b"content-length"} if b"transfer-encoding" in given else set())
        headers = without(request.headers.raw_items(), dropped)
        return headers if b"host" in given else [*headers, (b"Host", named.encode())]

    async def _connect(self) -> _Peer:
        outbound, connection = self._outbound, await self._outbound.connect(self._proxy, tunnel=not self._is_for_proxy)
        try:
            context = await asyncio.to_thread(certificates.for_upstream) if self._is_secure else None
            async with asyncio.timeout(CONNECT_SECONDS):
                name = outbound.host if context else None
                streams = await asyncio.open_connection(
                    sock=connection, ssl=context, server_hostname=name, limit=PIECE_BYTES
                )
        except BaseException as error:
            connection.close()
            if isinstance(error, ssl.SSLCertVerificationError):
                raise Unreachable(f"its certificate could not be verified ({error.verify_message})") from None
            if isinstance(error, OSError):
                raise Unreachable("no secure connection to it could be made") from None
            raise
        return _Peer(h11.CLIENT, *streams)

    async def _send_request(self, server: _Peer, request: h11.Request, headers: Headers, injector: Injector) -> bool:
        """Returns True once the client has left, and False if it may still await the response."""
        client, outbound, given = self._client, self._outbound, dict(request.headers)
        target, body = injector.in_target(request.target), client.body()
        if injector:
            if injector.is_withheld_from(request.target, *(value for _, value in headers)):
                outbound.advise(_NOT_OVER_HTTP)
            headers = [(name, injector.in_header(value)) for name, value in without(headers, {b"accept-encoding"})]
            headers.append((b"Accept-Encoding", b"identity"))
        if injector.takes_bodies and (is_small(headers) or b"transfer-encoding" in given):
            if client.http.they_are_waiting_for_100_continue:
                await client.send(h11.InformationalResponse(status_code=100, headers=[]))
            headers, start = without(headers, {b"expect"}), await start_of(body)
            if len(start) <= WHOLE_BODY_BYTES:
                start = injector.in_body(start, given.get(b"content-type", b"").lower())
                headers = with_length(without(headers, {b"transfer-encoding"}), start)
            body = chained(start, body)
        if self._proxy and self._is_for_proxy:
            target = b"http://" + endpoint(outbound.host, outbound.port).encode() + target
            headers += self._proxy.headers
        try:
            await server.send(h11.Request(method=request.method, target=target, headers=headers))
            async for piece in body:
                if injector.is_withheld_from(piece):
                    outbound.advise(_NOT_OVER_HTTP)
                elif injector.is_left_in(piece):
                    outbound.advise(_NOT_IN_LARGE_BODY if injector.takes_bodies else _NOT_IN_BODY)
                await server.send(h11.Data(piece))
            await server.send(h11.EndOfMessage())
        except OSError:
            return client.reader.exception() is not None
        return await self._watch_client(server)

    async def _watch_client(self, server: _Peer) -> bool:
        """Waits for what a client does after its request, and returns whether it has left."""
        if data := await self._client.reader.read(MAX_HEAD_BYTES):  # It has sent its next request already.
            self._client.http.receive_data(data)
        elif self._is_secure:  # asyncio's TLS cannot be half closed.
            return True
        else:
            self._outbound.is_half_closed = True
            if not self._client.http.trailing_data[0]:
                with contextlib.suppress(OSError):
                    server.writer.write_eof()
        return False

    async def _send_response(self, server: _Peer, request: h11.Request, scrubber: Scrubber | None) -> None:
        client = self._client
        try:
            while isinstance(response := await server.receive(), h11.InformationalResponse):
                if response.status_code == 101:  # h11 lets it through only if the request had an Upgrade.
                    await self._send_switch(response)
                    return
                if response.status_code == 100 and client.http.they_are_waiting_for_100_continue:
                    await client.send(h11.InformationalResponse(status_code=100, headers=[]))
        except (OSError, h11.RemoteProtocolError):
            if server.is_resting:  # It closed an idle connection. Clients retry when they see that, and not for a 502.
                return
            raise Unreachable("it closed the connection without an answer in HTTP") from None
        assert isinstance(response, h11.Response)
        headers, reason, body = without(response.headers.raw_items(), _FOR_ONE_HOP), response.reason, server.body()
        if scrubber:
            headers, reason = (
                [(scrubber.scrub(name), scrubber.scrub(value)) for name, value in headers],
                scrubber.scrub(reason),
            )
            if request.method != b"HEAD" and response.status_code not in (204, 304):
                headers, body = await responses.scrubbed(headers, body, scrubber)
        await client.send(h11.Response(status_code=response.status_code, headers=headers, reason=reason))
        async for piece in body:
            await client.send(h11.Data(piece))
        await client.send(h11.EndOfMessage())

    async def _send_switch(self, response: h11.InformationalResponse) -> None:
        if values(list(response.headers), b"upgrade") != [b"websocket"]:
            raise Unreachable("it switched to another protocol than WebSocket")
        headers = [*without(response.headers.raw_items(), _FOR_ONE_HOP), _TO_WEBSOCKET]
        await self._client.send(h11.InformationalResponse(status_code=101, headers=headers, reason=response.reason))

    async def _explain(self, status: int, problem: str) -> None:
        text = f"The sandbox did not reach {endpoint(self._outbound.host, self._outbound.port)}: {problem}.\n"
        headers = with_length([(b"Content-Type", b"text/plain"), (b"Connection", b"close")], text.encode())
        head = h11.Response(status_code=status, headers=headers, reason=HTTPStatus(status).phrase)
        with contextlib.suppress(OSError, h11.LocalProtocolError):  # The reply to a HEAD has no body.
            await self._client.send(head, h11.Data(text.encode()), h11.EndOfMessage())
