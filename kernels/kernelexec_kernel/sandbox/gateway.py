"""Makes the sockets with which the host answers in a sandbox's private network, and sends them to it.

This needs capabilities over that network, so it runs before they are dropped, or in a container of its own.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import socket
import struct
from collections.abc import Sequence

_NAME_SERVER = ("127.0.0.53", 53)
_NEW_ROUTE, _CREATE_AND_CONFIRM = 24, 0x405
_LOCAL_TABLE, _BY_HAND, _HOST_SCOPE, _LOCAL_ROUTE, _OUTPUT_INTERFACE = 255, 3, 254, 2, 4
_SET_ADDRESS, _ATTACH_FILTER = 0x8916, 26
# This passes only a TCP reset whose sequence number is 0, which is how Linux refuses a connection.
_REFUSALS = (
    (0xB1, 0, 0, 0),  # Find the TCP header,
    (0x50, 0, 0, 13),  # load its flags,
    (0x15, 0, 3, 0x14),  # require RST and ACK,
    (0x40, 0, 0, 4),  # load its sequence number,
    (0x15, 0, 1, 0),  # require 0,
    (0x06, 0, 0, 128),  # and keep the packet's start,
    (0x06, 0, 0, 0),  # or else nothing.
)


def main(folder: str, listeners: str) -> None:
    with connect(folder) as host:
        send_sockets(host, json.loads(listeners))


def connect(folder: str) -> socket.socket:
    """Connects to the gateway that has this folder."""
    host, descriptor = socket.socket(socket.AF_UNIX), os.open(folder, os.O_RDONLY)
    host.connect(f"/proc/self/fd/{descriptor}/socket")  # The real path may be too long for a socket.
    os.close(descriptor)
    return host


def send_sockets(host: socket.socket, listeners: Sequence[tuple[str, int]]) -> None:
    """Sends a socket that sees refused connections, one for DNS queries, and one for each of the `listeners`."""
    for family in {socket.AF_INET, *(_family(address) for address, _ in listeners)}:
        _make_every_address_local(family)
    sniffer = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _REFUSALS))
    sniffer.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, struct.pack("HP", len(_REFUSALS), ctypes.addressof(program)))
    names = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    names.bind(_NAME_SERVER)
    # With no address but loopback's, the C library would look no name up for some programs.
    fcntl.ioctl(
        names, _SET_ADDRESS, struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("198.18.0.1"))
    )
    made = [sniffer, names, *(socket.create_server(tuple(each), family=_family(each[0])) for each in listeners)]
    socket.send_fds(host, [b"."], [each.fileno() for each in made])
    for each in made:
        each.close()


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _make_every_address_local(family: int) -> None:
    """Does as `ip route add local default dev lo`."""
    route = struct.pack("8BI", family, 0, 0, 0, _LOCAL_TABLE, _BY_HAND, _HOST_SCOPE, _LOCAL_ROUTE, 0)
    route += struct.pack("HHI", 8, _OUTPUT_INTERFACE, socket.if_nametoindex("lo"))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(route), _NEW_ROUTE, _CREATE_AND_CONFIRM, 1, 0) + route)
        (error,) = struct.unpack_from("i", kernel.recv(4096), 16)
    if error:
        raise OSError(-error, f"no route could be added: {os.strerror(-error)}")
