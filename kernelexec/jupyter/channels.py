"""A Jupyter kernel's five sockets, and the signed messages that cross them."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import zmq
from jupyter_client.session import Session as Codec

Content = dict[str, Any]
Socket: TypeAlias = zmq.Socket[bytes]

SOCKET_TYPES = {"shell": zmq.ROUTER, "control": zmq.ROUTER, "stdin": zmq.ROUTER, "hb": zmq.ROUTER, "iopub": zmq.XPUB}
# ZeroMQ's default of 1,000 silently drops output, and the idle status after it, when a client pauses.
_MAX_UNREAD_MESSAGES = 300_000
_LINGER_MILLISECONDS = 500

logger = logging.getLogger(__name__)


@dataclass
class JupyterRequest:
    header: Content
    content: Content
    socket: Socket
    sender: list[bytes]
    aborted: bool = False
    """This is true if the request was waiting behind a cell that failed."""

    @property
    def kind(self) -> str:
        return str(self.header["msg_type"]).removesuffix("_request")


class Channels:
    """Binds the sockets that a connection file describes. For one thread at a time."""

    def __init__(self, connection: Mapping[str, Any]) -> None:
        scheme = connection.get("signature_scheme", "hmac-sha256")
        self._codec = Codec(key=connection["key"].encode(), signature_scheme=scheme, username="kernel")
        self._context: zmq.Context[Socket] = zmq.Context()
        self._sockets: dict[str, Socket] = {}
        self._files: list[Path] = []
        try:
            for name in SOCKET_TYPES:
                self._bind(name, connection.get("transport", "tcp"), connection["ip"], connection[f"{name}_port"])
        except BaseException:
            self.close()
            raise
        self.shell, self.control = self._sockets["shell"], self._sockets["control"]
        self.heartbeat, self.iopub = self._sockets["hb"], self._sockets["iopub"]

    def receive(self, socket: Socket) -> JupyterRequest | None:
        """Takes one message. Returns None unless it is a well-formed request, signed and new."""
        frames = socket.recv_multipart()
        try:
            sender, signed = self._codec.feed_identities(frames)
            message = self._codec.deserialize(signed)
            if message["msg_type"].endswith("_request") and isinstance(message["content"], dict):
                return JupyterRequest(message["header"], message["content"], socket, sender)
        except Exception as error:  # The codec raises whatever the damage leads to.
            logger.debug("Ignored a Jupyter message: %r", error)
        return None

    def reply(self, request: JupyterRequest, content: Content) -> None:
        self._codec.send(request.socket, f"{request.kind}_reply", content, request.header, request.sender)

    def publish(self, kind: str, content: Content, request: JupyterRequest) -> None:
        self._codec.send(self.iopub, kind, content, request.header, kind.encode())

    def echo_heartbeat(self) -> None:
        self.heartbeat.send_multipart(self.heartbeat.recv_multipart())

    def welcome_subscriber(self) -> None:
        event = self.iopub.recv_multipart()[0]
        if event.startswith(b"\x01"):
            topic = event[1:]
            with contextlib.suppress(UnicodeDecodeError):
                self._codec.send(self.iopub, "iopub_welcome", {"subscription": topic.decode()}, ident=topic or None)

    def close(self) -> None:
        self._context.destroy(linger=_LINGER_MILLISECONDS)
        for file in self._files:
            file.unlink(missing_ok=True)

    def _bind(self, name: str, transport: str, address: str, port: int) -> None:
        socket = self._sockets[name] = self._context.socket(SOCKET_TYPES[name])
        socket.sndhwm = _MAX_UNREAD_MESSAGES
        if name == "iopub":
            socket.xpub_verbose = True  # Or only the first client would be welcomed.
        else:
            socket.router_handover = True  # A client that reconnects keeps its identity.
        if transport == "ipc":
            socket.bind(f"ipc://{address}-{port}")
            self._files.append(Path(f"{address}-{port}").absolute())
        else:
            socket.bind(f"{transport}://{address}:{port}")
