"""The Jupyter sockets of one kernel, read without threads."""

from __future__ import annotations

import os
from collections.abc import Iterator

import zmq

from kernelexec_kernel.processes import watch_children
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.kernelspec.process import KernelProcess

_RECONNECT_MILLISECONDS = 10
# Reading stops here for a look at the clock and the signals, so that a flood cannot hold up an interrupt.
_BATCH = 200


class JupyterConnection:
    def __init__(self, kernel: KernelProcess) -> None:
        self._kernel = kernel
        self._context = zmq.Context()
        self._signalled = watch_children()
        self._shell = self._connect("shell", zmq.DEALER)
        self._control = self._connect("control", zmq.DEALER)
        self._stdin = self._connect("stdin", zmq.DEALER)
        self._iopub = self._connect("iopub", zmq.SUB)
        self._iopub.subscribe(b"")

    @property
    def can_interrupt(self) -> bool:
        return self._kernel.takes_signals or bool(self._control.poll(0, zmq.POLLOUT))

    def send(self, kind: str, content: Message, metadata: Message | None = None) -> str:
        """Sends a request on the shell channel, and returns its id."""
        message = self._kernel.session.msg(kind, content, metadata=metadata)
        self._kernel.session.send(self._shell, message)
        return str(message["header"]["msg_id"])

    def interrupt(self) -> None:
        if self._kernel.takes_signals:
            self._kernel.send_interrupt()
        elif self.can_interrupt:
            self._kernel.session.send(self._control, "interrupt_request", {})

    def wait(self, seconds: float | None, also: int | None = None) -> bool:
        """Waits for a message, a signal or the kernel's end. Returns whether the descriptor `also` can be read."""
        poller = zmq.Poller()
        for source in (self._shell, self._control, self._iopub, self._stdin, self._signalled, also):
            if source is not None:
                poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(None if seconds is None else max(1, round(seconds * 1000))))
        if self._signalled in ready:
            os.read(self._signalled, 4096)
        return also in ready

    def receive(self) -> Iterator[Message]:
        """Yields messages that have arrived, on any channel."""
        session = self._kernel.session
        for socket in (self._iopub, self._shell, self._control, self._stdin):
            for _ in range(_BATCH):
                try:
                    frames = socket.recv_multipart(zmq.NOBLOCK)
                except zmq.Again:
                    break
                try:
                    message = session.deserialize(session.feed_identities(frames)[1])
                except (ValueError, TypeError, KeyError) as error:
                    os.write(2, f"A damaged message from the kernel was dropped: {error!s:.200}\n".encode())
                    continue
                if socket is self._stdin:  # Some kernels ask although they were told not to, and would wait for ever.
                    session.send(socket, "input_reply", {"value": ""}, message)
                else:
                    yield message

    def _connect(self, channel: str, kind: int) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        if channel in ("shell", "stdin"):  # A kernel asks for input by the shell's identity.
            socket.identity = self._kernel.session.bsession
        socket.rcvhwm = 0  # With a limit, the kernel silently drops what does not fit, idle included.
        socket.reconnect_ivl = _RECONNECT_MILLISECONDS
        socket.immediate = channel == "control"  # Writable then means connected.
        socket.connect(self._kernel.address(channel))
        return socket
