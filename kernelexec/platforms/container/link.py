"""A kernel at the far end of a container's attached streams."""

import socket
import struct
from collections.abc import Awaitable, Callable

from kernelexec.kernel.activity import Activity, Violation
from kernelexec.kernel.link import Link
from kernelexec_kernel.text import BoundedText
from kernelexec_kernel.wire import Message

_FRAME = struct.Struct(">BxxxI")
_STDOUT = 1


class AttachedLink(Link):
    """A connection to a container, whose two outputs the engine sends as frames of one stream."""

    lost = "was killed, or its container was stopped or removed"

    def __init__(
        self, connection: socket.socket, activity: Activity, memory_limit: str, remove: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(connection)
        self.stderr = BoundedText(4000)
        """This is the container's own stderr, which says why it could not start."""
        self._activity = activity
        self._memory_limit = memory_limit
        self._remove: Callable[[], Awaitable[None]] | None = remove
        self._header = b""
        self._stream = self._remaining = 0
        self._held: list[Message] | None = []

    async def wait_closed(self) -> None:
        await super().wait_closed()
        remove, self._remove = self._remove, None
        if remove:
            await remove()

    def send(self, message: Message, attached: socket.socket | None = None) -> None:
        """Sends a message once the container listens.

        If it exits with input unread, the engine drops its last output.
        """
        if self._held is None:
            super().send(message)
        else:
            self._held.append(message)

    def data_received(self, data: bytes) -> None:
        data, self._header, at = self._header + data, b"", 0
        while at < len(data):
            if self._remaining:
                part = data[at : at + self._remaining]
                self._remaining -= len(part)
                at += len(part)
                if self._stream == _STDOUT:
                    super().data_received(part)
                else:
                    self.stderr.extend(part.decode(errors="replace"), 0, "")
            elif len(data) - at >= _FRAME.size:
                self._stream, self._remaining = _FRAME.unpack_from(data, at)
                at += _FRAME.size
            else:
                self._header = data[at:]
                return

    def _deliver(self, message: Message) -> None:
        if message["type"] == "listening" and self._held is not None:
            held, self._held = self._held, None
            for each in held:
                self.send(each)
        elif message["type"] == "out_of_memory" and message.get("is_cause"):
            self._activity.enforce(Violation("out_of_memory", self._memory_limit))
        elif message["type"] == "out_of_memory":
            self._activity.add_notice(f"A process was killed for going past the session's {self._memory_limit}.")
        else:
            super()._deliver(message)
