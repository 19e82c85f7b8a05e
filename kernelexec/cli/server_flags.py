"""The flags that the servers share."""

import argparse
import socket

from kernelexec.servers import listening
from kernelexec.servers.tokens import TOKEN_VARIABLE

_HOST = "127.0.0.1"


def add_session_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--state-dir", metavar="DIR", help="save sessions here (default: they end with the server)")
    parser.add_argument("--undo-depth", metavar="N", type=int, help="how many cells can be undone (default: 1)")


def add_http_flags(parser: argparse._ActionsContainer, default_port: int) -> None:
    """Each is None unless it is given."""
    parser.add_argument("--host", help=f"the address to listen on (default: {_HOST})")
    parser.add_argument("--port", type=_port, help=f"0 picks a free one (default: {default_port})")
    parser.add_argument(
        "--token",
        action="append",
        help=f"accept this bearer token; may be repeated (default: ${TOKEN_VARIABLE}, or a new one that is printed)",
    )
    parser.set_defaults(default_port=default_port)


def listen(arguments: argparse.Namespace) -> socket.socket:
    port = arguments.default_port if arguments.port is None else arguments.port
    return listening.listen(arguments.host or _HOST, port)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
