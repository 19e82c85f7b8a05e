"""The socket on which a server listens."""

import socket

from kernelexec.errors import OptionError
from kernelexec.system import native

STALL_SECONDS = 60
"""This is how long a client may send nothing of its body, or read nothing of the response."""


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"Cannot listen on {host!r}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets this only on sockets of its own.
    # Closing a connection waits for its buffer to drain, which a client that has stopped reading would never allow.
    native.limit_stalls(listener, STALL_SECONDS)
    return listener


def host_of(listener: socket.socket) -> str:
    host: str = listener.getsockname()[0]
    return f"[{host}]" if ":" in host else host


def origin_of(listener: socket.socket) -> str:
    return f"http://{host_of(listener)}:{listener.getsockname()[1]}"
