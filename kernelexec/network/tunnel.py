"""Carries a connection's bytes unread, apart from a look at how it begins."""

import asyncio
import contextlib
import fcntl
import os
import socket
import ssl
from collections.abc import Coroutine

from kernelexec.background import cancel_and_wait
from kernelexec.descriptors import raise_descriptor_limit
from kernelexec.network.outbound import OutboundConnection
from kernelexec.network.upstream import MAX_HEAD_BYTES, Blocked

FIRST_BYTES_SECONDS = 60
PIPE_BYTES = 2**20

_PAUSE_SECONDS = 0.1


async def serve(connection: socket.socket, outbound: OutboundConnection, *, is_secure: bool) -> None:
    """Serves a connection to its end. With `is_secure`, it has to be TLS for an allowed name."""
    hello = b""
    if is_secure:
        async with asyncio.timeout(FIRST_BYTES_SECONDS):
            hello, name = await _read_hello(connection)
        if name and not outbound.allowed.allows(name, outbound.port):  # One address may serve many sites, by this name.
            raise Blocked("its TLS handshake names another host")
    with await outbound.connect(outbound.proxy("https") if is_secure else None) as other:
        await asyncio.get_running_loop().sock_sendall(other, hello)
        await run_together(_carry(connection, other), _carry(other, connection))


async def peek(connection: socket.socket, seconds: float) -> bytes:
    """Waits for a connection's first bytes, and leaves them unread. They are empty if none come in time."""
    try:
        async with asyncio.timeout(seconds):
            await _ready(connection)
    except TimeoutError:
        return b""
    return connection.recv(16, socket.MSG_PEEK)


async def _read_hello(connection: socket.socket) -> tuple[bytes, str | None]:
    """Reads the start of a TLS connection, and returns it with the host's name that it asks for, if it has one."""
    names: list[str | None] = []

    def note(_: object, name: str | None, __: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED  # OpenSSL is here only to parse.

    context, incoming, hello = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), b""
    context.sni_callback = note
    parser = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while len(hello) < MAX_HEAD_BYTES and (
        data := await asyncio.get_running_loop().sock_recv(connection, MAX_HEAD_BYTES)
    ):
        hello += data
        incoming.write(data)
        try:
            parser.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLError:
            break
    if not names:
        raise Blocked("only TLS is carried there")
    return hello, names[0] and names[0].lower().removesuffix(".")


async def run_together(*directions: Coroutine[None, None, None]) -> None:
    """Runs a connection's directions until all have ended, or raises the error of the first that fails."""
    tasks = [asyncio.create_task(each) for each in directions]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(*tasks)


async def _carry(source: socket.socket, target: socket.socket) -> None:
    while True:
        await _ready(source)
        # Through a pipe, the bytes are never copied into this process. An idle connection has none.
        raise_descriptor_limit()
        reader, writer = os.pipe()
        try:
            if await _carry_burst(source, target, reader, writer):
                return target.shutdown(socket.SHUT_WR)
        finally:
            os.close(reader)
            os.close(writer)


async def _carry_burst(source: socket.socket, target: socket.socket, reader: int, writer: int) -> bool:
    """Carries bytes until there is a pause. Returns whether the source has ended."""
    with contextlib.suppress(OSError):  # The user's pipes may have all the memory that they are allowed.
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    while True:
        try:
            count = os.splice(source.fileno(), writer, PIPE_BYTES, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            try:
                async with asyncio.timeout(_PAUSE_SECONDS):
                    await _ready(source)
            except TimeoutError:
                return False
            continue
        if not count:
            return True
        while count:
            try:
                count -= os.splice(reader, target.fileno(), count, flags=os.SPLICE_F_NONBLOCK)
            except BlockingIOError:
                await _ready(target, for_writing=True)
        await asyncio.sleep(0)  # Other connections get their turn.


async def _ready(connection: socket.socket, *, for_writing: bool = False) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    add, remove = (loop.add_writer, loop.remove_writer) if for_writing else (loop.add_reader, loop.remove_reader)
    add(descriptor := connection.fileno(), event.set)
    try:
        await event.wait()
    finally:
        remove(descriptor)
