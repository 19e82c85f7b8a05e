"""The messages between host, front and workers: one JSON object a line, each with a "type"."""

from __future__ import annotations

import os
import socket
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any

from kernelexec_kernel import own_json
from kernelexec_kernel.own_json import dumps

Message = dict[str, Any]

MAX_MESSAGE_BYTES = 64 * 2**20
READ_BYTES = 2**16
_DESCRIPTOR_BYTES = socket.CMSG_LEN(8 * array("i").itemsize)
_RIGHTS = socket.SOL_SOCKET, socket.SCM_RIGHTS

TABLE = "application/vnd.kernelexec.table+json"
"""A display has a table's first rows under this MIME type."""
MAX_TABLE_VALUES = 250_000


class ProtocolError(Exception):
    """The other side sent something that is not a message."""


def encode(message: Message) -> bytes:
    return dumps(message).encode("ascii") + b"\n"


def weight(value: object) -> int:
    """Returns a value's size as JSON, plus an allowance for each item, since `[]` takes twenty times its bytes once
    parsed.
    """
    text = dumps(value)
    items = 0 if isinstance(value, str) else text.count(",") + text.count(":") + 3 * (text.count("[") + text.count("{"))
    return len(text) + 5 * items


class Decoder:
    """Turns a byte stream into messages, holding at most one message's worth."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES, *, scrub: bool = False) -> None:
        """Makes a decoder. With `scrub`, lone surrogates become "?", so that every string can be encoded again."""
        self._limit = limit
        self._scrub = scrub
        self._partial = bytearray()

    @property
    def is_within_message(self) -> bool:
        return bool(self._partial)

    def feed(self, data: bytes) -> list[Message]:
        *line_ends, rest = data.split(b"\n")
        messages = []
        for line_end in line_ends:
            self._append(line_end)
            line, self._partial = self._partial, bytearray()
            messages.append(_parse(line, self._scrub))
        self._append(rest)
        return messages

    def _append(self, data: bytes) -> None:
        if len(self._partial) + len(data) > self._limit:
            raise ProtocolError(f"a message is larger than {self._limit:,} bytes")
        self._partial += data


def _parse(line: bytearray, scrub: bool) -> Message:
    try:
        message = _JSON.decode(line.decode("utf-8", "replace"))
        if scrub and (b"\\ud" in line or b"\\uD" in line):
            message = _JSON.decode(dumps(message, ensure_ascii=False).encode(errors="replace").decode())
    except (ValueError, RecursionError) as error:
        raise ProtocolError("a message is not valid JSON") from error
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise ProtocolError("a message has no type")
    return message


# NaN and Infinity are not JSON, and would make a result that strict parsers refuse.
_JSON = own_json.Decoder(parse_constant=lambda _name: None)


def rights(descriptors: Sequence[int]) -> list[tuple[int, int, array[int]]]:
    """Returns what makes `sendmsg` pass descriptors along."""
    return [(*_RIGHTS, array("i", descriptors))] if descriptors else []


class Channel:
    """Messages over a Unix socket. Descriptors that come with them queue up in `descriptors`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptors: deque[int] = deque()
        self._decoder = Decoder()
        self._inbox: deque[Message] = deque()

    @classmethod
    def on(cls, descriptor: int) -> Channel:
        channel = cls(socket.socket(fileno=descriptor))
        channel.socket.setblocking(True)  # Whatever default timeout a cell has set.
        return channel

    @property
    def is_within_message(self) -> bool:
        """Tells whether only a part of the latest message has been read."""
        return self._decoder.is_within_message

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        data = encode(message)
        sent = self.socket.sendmsg([data], rights(descriptors)) if descriptors else 0
        if sent < len(data):
            self.socket.sendall(data[sent:])

    def read(self) -> list[Message]:
        """Returns the messages that one read completes. Raises EOFError once the other side has gone."""
        try:
            data, attached, _, _ = self.socket.recvmsg(READ_BYTES, _DESCRIPTOR_BYTES)
        except ConnectionError:
            raise EOFError from None
        for level, kind, packed in attached:
            for descriptor in array("i", packed) if (level, kind) == _RIGHTS else ():
                os.set_inheritable(descriptor, False)
                self.descriptors.append(descriptor)
        if not data:
            raise EOFError
        return self._decoder.feed(data)

    def receive(self) -> Message:
        """Waits for the next message."""
        while not self._inbox:
            self._inbox.extend(self.read())
        return self._inbox.popleft()

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())
        self.socket.close()
