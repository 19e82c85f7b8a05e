"""A kernel at the far end of a container's attached streams."""

import socket
import struct
from collections.abc import Awaitable, Callable
from pathlib import Path

from kernelexec.kernel.connection import Kernel, KernelProtocol, Violation
from kernelexec_kernel.text import BoundedText
from kernelexec_kernel.wire import Message

_FRAME = struct.Struct(">BxxxI")
_STDOUT = 1


class ContainerKernel(Kernel):
    def __init__(self, folder: Path, max_output: int, memory_limit: str) -> None:
        super().__init__(folder, max_output)
        self.stderr = BoundedText(4000)
        """This is the container's own stderr, which says why it could not start."""
        self.remove_container: Callable[[], Awaitable[None]] | None = None
        self._out_of_memory = Violation("out_of_memory", memory_limit)
        self._link = _AttachedProtocol(self)

    async def end(self) -> None:
        await super().end()
        remove, self.remove_container = self.remove_container, None
        if remove:
            await remove()

    def on_memory_kill(self, *, is_cause: bool) -> None:
        if is_cause:
            self.enforce(self._out_of_memory)
        else:
            self.add_notice(f"A process was killed for going past the session's {self._out_of_memory.limit}.")


class _AttachedProtocol(KernelProtocol):
    """A connection to a container, whose two outputs the engine sends as frames of one stream."""

    lost = "was killed, or its container was stopped or removed"

    def __init__(self, kernel: ContainerKernel) -> None:
        super().__init__(kernel._on_message, kernel._on_end)
        self._kernel = kernel
        self._header = b""
        self._stream = self._remaining = 0
        self._held: list[Message] | None = []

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
                    self._kernel.stderr.extend(part.decode(errors="replace"), 0, "")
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
        elif message["type"] == "out_of_memory":
            self._kernel.on_memory_kill(is_cause=bool(message.get("is_cause")))
        else:
            super()._deliver(message)
