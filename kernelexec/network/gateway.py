"""The host's side of one sandbox's network: it answers for the allowed hosts, and notes what was refused."""

import asyncio
import contextlib
import errno
import functools
import logging
import os
import re
import socket
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from kernelexec import background
from kernelexec.descriptors import raise_descriptor_limit
from kernelexec.errors import KernelStartError
from kernelexec.network import certificates, tunnel, web
from kernelexec.network.name_server import NameServer
from kernelexec.network.names import Names
from kernelexec.network.outbound import OutboundConnection
from kernelexec.network.rules import HTTP_PORT, HTTPS_PORT, AllowList, endpoint
from kernelexec.network.secrets import Scrubber, Secret
from kernelexec.network.upstream import Blocked, Scheme, Unreachable

MAX_CONNECTIONS = 128
"""A kernel can have this many open at a time."""

_SOCKET, _BUNDLE = "socket", "certificates.pem"
_TRUST_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
)
# With more addresses than this for a port, one socket listens for them all.
_ADDRESSES_PER_PORT = 8
_MOST_SOCKETS = 250
_MOST_NOTED, _MOST_SHOWN = 5, 20
_AT_ONCE = 100
# Whether a connection is HTTP or TLS matters for a proxy, but with some protocols the server speaks first.
_SNIFF_SECONDS = 0.3
_HTTP = re.compile(rb"[A-Z]{3,} /")
_TLS = b"\x16"
_log = logging.getLogger("kernelexec")


class _Unused(Exception):
    """A client has connected and sent nothing."""


class Gateway:
    """One kernel's way out. Its work is done on a loop of its own, so that no download delays a cell."""

    def __init__(self, entries: list[str], folder: Path) -> None:
        """Blocks. Fills `folder`, which the sandbox is to see read-only."""
        self.folder = folder
        self.on_connection: Callable[[str, int | None, str | None], None] = lambda host, port, refusal: None
        """This is told of each connection, on the gateway's loop. A look-up of a name has no port."""
        self._allowed = AllowList(entries)
        self._names = Names(self._allowed)
        self._secrets: tuple[Mapping[str, Secret], Scrubber] = {}, Scrubber({})
        self._sockets: list[socket.socket] = []
        self._tasks: dict[asyncio.Task[None], OutboundConnection] = {}
        self._refused: dict[str, None] = {}
        self._problems: dict[str, None] = {}
        self._name_server = NameServer(
            self._allowed,
            self._names,
            on_unlisted=lambda name: self._refuse(name, None),
            on_look_up=lambda name, refusal: self.on_connection(name, None, refusal),
            on_notice=functools.partial(_add, self._problems),
        )
        self._loop = background.get_loop("network")
        listed = (self._names.address_of(rule.host) for rule in self._allowed.rules if not rule.is_pattern)
        self._has_loopback = any(str(each).startswith("127.") for each in listed)
        folder.mkdir()
        (folder / _BUNDLE).write_bytes(certificates.bundle())
        (folder / "resolv.conf").write_text("nameserver 127.0.0.53\n")
        self._listener = socket.socket(socket.AF_UNIX)
        self._sockets.append(self._listener)
        with _short_path(folder) as path:
            self._listener.bind(f"{path}/{_SOCKET}")
        (folder / _SOCKET).chmod(0o777)  # A container's root is no owner of it. The folders above are private.
        self._listener.listen()
        self._listener.setblocking(False)

    @property
    def has_pypi(self) -> bool:
        return self._allowed.allows("pypi.org", HTTPS_PORT)

    def environment(self, folder_inside: str) -> dict[str, str]:
        """Returns the variables that make programs trust the gateway's certificates."""
        return dict.fromkeys(_TRUST_VARIABLES, f"{folder_inside}/{_BUNDLE}")

    def listeners(self) -> list[tuple[str, int]]:
        """Returns the addresses and ports at which to listen in the sandbox."""
        by_port: defaultdict[int, set[str]] = defaultdict(set)
        for rule in self._allowed.rules:
            for port in rule.ports:
                by_port[port].add("0.0.0.0" if rule.is_pattern else str(self._names.address_of(rule.host)))
        found = []
        for port, addresses in by_port.items():
            ipv4 = {each for each in addresses if ":" not in each}
            is_any = "0.0.0.0" in ipv4 or len(ipv4) > _ADDRESSES_PER_PORT
            found += [(each, port) for each in (["0.0.0.0"] if is_any else ipv4)]
            if ipv4 != addresses:
                found.append(("::", port))
        return found

    def use_secrets(self, secrets: Mapping[str, Secret], scrubber: Scrubber) -> None:
        self._secrets = secrets, scrubber

    async def end_outdated_tunnels(self) -> None:
        """Ends the tunnels to hosts that now have a secret, which a client would go on using without it."""
        await background.run_on(self._loop, self._end_outdated_tunnels())

    async def open(self) -> None:
        """Takes the sockets that have been sent from the sandbox's network, before any of a session's code runs."""
        await background.run_on(self._loop, self._open())

    async def take_notices(self) -> list[str]:
        """Returns what a model should know of the connections since this was last called."""
        return await background.run_on(self._loop, self._take_notices())

    async def close(self) -> None:
        await background.run_on(self._loop, self._close())

    async def _open(self) -> None:
        try:
            with self._listener, self._listener.accept()[0] as sender:
                descriptors = socket.recv_fds(sender, 1, _MOST_SOCKETS, socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)[
                    1
                ]
        except OSError as error:
            raise KernelStartError(f"The sandbox's network could not be set up: {error}") from error
        (self.folder / _SOCKET).unlink()
        self._sockets = [socket.socket(fileno=each) for each in descriptors]
        background.close_in_forks(*self._sockets)
        if len(self._sockets) != 2 + len(self.listeners()):
            raise KernelStartError("The sandbox's network could not be set up: the host may be out of descriptors")
        readers = [self._read_resets, self._read_queries, *[self._accept] * len(self.listeners())]
        for each, read in zip(self._sockets, readers, strict=True):
            each.setblocking(False)
            self._loop.add_reader(each, read, each)
        await self._take_notices()  # A stock kernel's own connections may have been refused as it started.

    async def _take_notices(self) -> list[str]:
        if self._sockets:
            self._read_resets(self._sockets[0])
        refused, problems = list(self._refused), list(self._problems)
        self._refused.clear()
        self._problems.clear()
        if not refused:
            return problems
        entries = self._allowed.entries
        more = f" and {len(entries) - _MOST_SHOWN:,} more" if len(entries) > _MOST_SHOWN else ""
        allowed = f"Only these hosts can be reached: {', '.join(entries[:_MOST_SHOWN])}{more}."
        return [f"Network access to {', '.join(refused)} was refused. {allowed}", *problems]

    async def _close(self) -> None:
        while self._sockets:
            if (each := self._sockets.pop()).fileno() >= 0:
                self._loop.remove_reader(each)
                each.close()
        await background.cancel_and_wait(*self._tasks)
        await self._name_server.close()

    async def _end_outdated_tunnels(self) -> None:
        outdated = [task for task, outbound in self._tasks.items() if outbound.is_tunnel and outbound.secrets()[0]]
        await background.cancel_and_wait(*outdated)

    def _read_queries(self, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            query, sender = server.recvfrom(512)
            self._name_server.answer(query, lambda reply: server.sendto(reply, sender))

    def _read_resets(self, sniffer: socket.socket) -> None:
        """Notes the connections that Linux has refused in the sandbox, since nothing listens for them."""
        with contextlib.suppress(OSError):
            for _ in range(_AT_ONCE):
                packet = sniffer.recv(128)
                address, header = socket.inet_ntoa(packet[12:16]), 4 * (packet[0] & 0xF)
                port = int.from_bytes(packet[header : header + 2])
                # Unless the list has some of the host's loopback ports, that is a cell calling its own server.
                if self._has_loopback or not address.startswith("127."):
                    self._refuse(self._names.host_at(address, port), port)

    def _refuse(self, host: str, port: int | None) -> None:
        _add(self._refused, endpoint(host, port))
        self.on_connection(host, port, "it is not on the list")

    def _accept(self, listener: socket.socket) -> None:
        raise_descriptor_limit()
        try:
            connection = listener.accept()[0]
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # The listener stays ready, and would keep the loop busy.
                self._loop.remove_reader(listener)
                self._loop.call_later(
                    1, lambda: listener in self._sockets and self._loop.add_reader(listener, self._accept, listener)
                )
            return
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = connection.getsockname()[:2]
        host, advise = self._names.host_at(address, port), functools.partial(_add, self._problems)
        outbound = OutboundConnection(self._allowed, host, port, lambda: self._secrets, self.on_connection, advise)
        task = self._loop.create_task(self._serve(connection, outbound, is_too_many=not self._make_room()))
        self._tasks[task] = outbound
        task.add_done_callback(self._tasks.pop)
        task.add_done_callback(lambda _: connection.close())

    def _make_room(self) -> bool:
        """Tells whether there is room for a connection. One whose client may have left gives way to it."""
        if len(self._tasks) < MAX_CONNECTIONS:
            return True
        waiting = (task for task, each in self._tasks.items() if each.is_half_closed and not task.cancelling())
        return any(task.cancel() for task in waiting)

    async def _serve(self, connection: socket.socket, outbound: OutboundConnection, *, is_too_many: bool) -> None:
        is_whole = False
        try:
            if not self._allowed.allows(outbound.host, outbound.port):
                self._refuse(outbound.host, outbound.port)
            elif is_too_many:
                outbound.fail(Blocked(f"the session has {MAX_CONNECTIONS} connections open, which is the limit"))
            else:
                is_whole = await _carry(connection, outbound)
        finally:
            if not is_whole:
                with contextlib.suppress(OSError):  # A reset tells the client that nothing it got was whole.
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


async def _carry(connection: socket.socket, outbound: OutboundConnection) -> bool:
    """Serves a connection to an allowed host. Returns whether it came to a proper end."""
    try:
        scheme = await _find_scheme(connection, outbound)
        if scheme == "http" or outbound.secrets()[0]:
            await web.serve(connection, outbound, is_secure=scheme == "https")
        else:
            outbound.is_tunnel = True
            await tunnel.serve(connection, outbound, is_secure=scheme == "https")
    except (Blocked, Unreachable) as error:
        outbound.fail(error)
    except _Unused:
        return True
    except OSError:  # One side has gone.
        pass
    except Exception as error:
        _log.error("A sandbox's connection failed with %s", type(error).__name__)  # The message may hold a secret.
    else:
        return True
    finally:
        outbound.audit()
    return False


async def _find_scheme(connection: socket.socket, outbound: OutboundConnection) -> Scheme | None:
    """Returns what a connection is taken to speak, or None if its bytes are carried whatever they are."""
    has_secrets = bool(outbound.secrets()[0])
    if has_secrets or outbound.port in (HTTP_PORT, HTTPS_PORT):
        if not (first := await tunnel.peek(connection, tunnel.FIRST_BYTES_SECONDS)):
            raise _Unused
        return "https" if first.startswith(_TLS) or (outbound.port == HTTPS_PORT and not has_secrets) else "http"
    if outbound.proxy("http") or outbound.proxy("https"):
        first = await tunnel.peek(connection, _SNIFF_SECONDS)
        return "https" if first.startswith(_TLS) else "http" if _HTTP.match(first) else None
    return None


def _add(noted: dict[str, None], text: str) -> None:
    if len(noted) < _MOST_NOTED:
        noted[text] = None


@contextlib.contextmanager
def _short_path(folder: Path) -> Iterator[str]:
    """Yields another path for a folder, since a socket's may have only 107 bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
