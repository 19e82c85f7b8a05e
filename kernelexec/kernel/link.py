"""The one byte stream between the host and a kernel."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from kernelexec.kernel import messages
from kernelexec_kernel import wire

_CLOSE_SECONDS = 10


class Link(asyncio.Protocol):
    """Reads all the time, so that a kernel never waits for the host. The kernel ends when the link does."""

    lost = "was killed"
    """This completes "The kernel ..." when its end of the socket closes first."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._decoder = messages.MessageDecoder()
        self._transport: asyncio.Transport | None = None
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.is_open = True

    async def open(self, on_message: Callable[[wire.Message], None], on_end: Callable[[str], None]) -> None:
        """Begins to read. If `on_message` raises `ProtocolError`, the link ends."""
        self._on_message = on_message
        self._on_end = on_end
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket)

    def send(self, message: wire.Message, attached: socket.socket | None = None) -> None:
        if not (self.is_open and self._transport):
            return
        if attached is None:
            self._transport.write(wire.encode(message))
        elif not self._transport.get_write_buffer_size():  # Otherwise the socket's other end sees it close.
            with contextlib.suppress(OSError):
                socket.send_fds(self._socket, [wire.encode(message)], [attached.fileno()])

    def end(self, reason: str) -> None:
        """Ends the kernel. Its keeper closes the other side once every process has gone."""
        if not self.is_open:
            return
        self.is_open = False
        if self._transport and not self._closed.done():
            try:
                self._socket.shutdown(socket.SHUT_WR)
            except OSError:
                self._transport.abort()
            deadline = asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self._transport.abort)
            self._closed.add_done_callback(lambda _: deadline.cancel())
        self._on_end(reason)

    async def wait_closed(self) -> None:
        if self._transport:  # There is none if the host ran out of descriptors while opening it.
            await asyncio.shield(self._closed)

    def data_received(self, data: bytes) -> None:
        try:
            for message in self._decoder.feed(data) if self.is_open else ():
                if self.is_open:
                    self._deliver(message)
        except wire.ProtocolError as error:
            self.end(f"broke the protocol ({error})")

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set_result(None)
        self.end(self.lost)

    def _deliver(self, message: wire.Message) -> None:
        self._on_message(message)
