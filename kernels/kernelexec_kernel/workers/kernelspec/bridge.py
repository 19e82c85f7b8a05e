"""The bridge's loop: each of the front's requests becomes an exchange with the kernel."""

from __future__ import annotations

import os
import signal
import time
from dataclasses import dataclass, field

from kernelexec_kernel.wire import Channel, Message, weight
from kernelexec_kernel.workers.kernelspec import ipython
from kernelexec_kernel.workers.kernelspec.connection import JupyterConnection
from kernelexec_kernel.workers.kernelspec.dialect import Dialect
from kernelexec_kernel.workers.kernelspec.process import KernelProcess, StartError
from kernelexec_kernel.workers.kernelspec.r import RDialect
from kernelexec_kernel.workers.requests import MAX_DISPLAY_BYTES, fit_display

_CHUNK = 2**20
_DISPLAYS = ("display_data", "update_display_data", "execute_result")
INTERRUPT_SIGNAL = signal.SIGUSR1

_TICK_SECONDS = 0.1
_RETRY_SECONDS = 0.6
_LAST_WORDS_SECONDS = 0.02
# How long a reply or an idle status may lag behind the other. An interrupt can cost a kernel either of them.
_LAG_SECONDS = 10.0
_LAG_AFTER_INTERRUPT_SECONDS = 0.5


class BridgeOutput:
    def __init__(self, front: Channel) -> None:
        self._front = front

    def forward(self, kind: str, content: Message) -> None:
        """Passes on a message of the running request."""
        if kind == "stream":
            # Through the pipe that the kernel's children write to, which keeps this text behind theirs.
            _write(2 if content.get("name") == "stderr" else 1, content.get("text", ""))
        elif kind == "clear_output":
            self._send_in_order({"type": "clear", "wait": bool(content.get("wait"))})
        elif kind in _DISPLAYS:
            display_id = (content.get("transient") or {}).get("display_id")
            metadata = content.get("metadata") or {}
            self._send_in_order(
                {
                    "type": "display",
                    **fit_display(content.get("data") or {}, metadata if weight(metadata) <= MAX_DISPLAY_BYTES else {}),
                    "is_result": kind == "execute_result",
                    "update": kind == "update_display_data",
                    "display_id": str(display_id) if display_id else None,
                }
            )

    def forward_background(self, kind: str, content: Message) -> None:
        """Passes on the text of a message that belongs to no running request."""
        text = ""
        if kind == "stream":
            text = content.get("text", "")
        elif kind in _DISPLAYS and "text/plain" in (content.get("data") or {}):
            text = f"{content['data']['text/plain']}\n"
        for start in range(0, len(text), _CHUNK):
            self._front.send({"type": "stream", "name": "background", "text": text[start : start + _CHUNK]})

    def _send_in_order(self, message: Message) -> None:
        """Waits until the front has passed `message` on, so that text written next cannot overtake it."""
        self._front.send({**message, "ack": True})
        self._front.receive()


def _write(descriptor: int, text: str) -> None:
    data = memoryview(text.encode(errors="replace"))
    while data:
        data = data[os.write(descriptor, data[:_CHUNK]) :]


class _KernelEndedError(Exception):
    pass


@dataclass
class _PendingRequest:
    """One Jupyter request. It is over when both its reply and its idle status have come, in either order."""

    id: str
    runs_code: bool
    interruptible: bool = False
    reply: Message | None = None
    idle: bool = False
    last_heard: float = field(default_factory=time.monotonic)

    def is_over(self, lag: float) -> bool:
        signs = (self.reply is not None, self.idle)
        return all(signs) or (any(signs) and time.monotonic() - self.last_heard > lag)


class Bridge:
    def __init__(self, front: Channel, kernel: KernelProcess) -> None:
        self._front = front
        self._kernel = kernel
        self._connection = JupyterConnection(kernel)
        self._output = BridgeOutput(front)
        self._exchange: _PendingRequest | None = None
        self._stop_requested = False

    def serve(self) -> int:
        """Returns the kernel's exit code once it has ended."""
        signal.signal(INTERRUPT_SIGNAL, self._on_interrupt)
        try:
            dialect = self._start()
        except _KernelEndedError:
            raise StartError(f"The Jupyter kernel exited with code {self._kernel.exit_code} as it started.") from None
        self._front.send({"type": "ready", "interrupt_signal": int(INTERRUPT_SIGNAL)})
        try:
            while True:
                request = self._next_request()
                self._stop_requested = False
                self._front.send({"type": "started"})
                self._front.send({**dialect.answer(request), "type": "reply"})
        except _KernelEndedError:
            return self._kernel.exit_code or 0

    def _start(self) -> Dialect:
        # A subscription takes effect unannounced, so ask until an answer shows on both channels.
        while True:
            exchange = _PendingRequest(self._connection.send("kernel_info_request", {}), runs_code=False)
            self._complete(exchange, _TICK_SECONDS)
            if exchange.reply is not None and exchange.idle and self._connection.can_interrupt:
                break
        dialect = Dialect
        if exchange.reply.get("implementation") == "ipython":
            dialect = ipython.IPythonDialect
        elif (exchange.reply.get("language_info") or {}).get("name") == "R":
            dialect = RDialect
        try:
            return dialect(self._ask)
        except ipython.ExtensionError as error:
            raise StartError(str(error)) from error
        finally:
            self._kernel.remove_files()

    def _next_request(self) -> Message:
        while not self._pump(None, self._front.socket.fileno()):
            pass
        return self._front.receive()

    def _ask(self, kind: str, content: Message, metadata: Message | None = None) -> Message:
        exchange = _PendingRequest(self._connection.send(kind, content, metadata), runs_code=kind == "execute_request")
        self._complete(exchange, _LAG_SECONDS)
        reply = exchange.reply or {}
        for payload in reply.get("payload") or []:
            if payload.get("source") == "page":  # Help, as from `obj?`.
                self._output.forward("display_data", payload)
        return reply

    def _complete(self, exchange: _PendingRequest, lag: float) -> None:
        self._exchange, next_interrupt = exchange, 0.0
        while not exchange.is_over(_LAG_AFTER_INTERRUPT_SECONDS if next_interrupt else lag):
            running = exchange.interruptible and exchange.reply is None and not exchange.idle
            if self._stop_requested and running and time.monotonic() >= next_interrupt:
                next_interrupt = time.monotonic() + _RETRY_SECONDS
                self._connection.interrupt()
                # An event loop notices the interrupt only when something wakes it.
                self._connection.send("kernel_info_request", {})
            self._pump(_TICK_SECONDS)
        self._exchange = None

    def _pump(self, seconds: float | None, also: int | None = None) -> bool:
        """Handles what the kernel sends within `seconds`, and returns whether `also` can be read."""
        if self._kernel.exit_code is not None:
            time.sleep(_LAST_WORDS_SECONDS)  # ZeroMQ's own thread may still be reading them.
            while self._route_arrivals():
                pass
            raise _KernelEndedError
        readable = self._connection.wait(seconds, also)
        self._route_arrivals()
        return readable

    def _route_arrivals(self) -> bool:
        arrived = False
        for message in self._connection.receive():
            arrived = True
            kind, content, exchange = message["msg_type"], message["content"] or {}, self._exchange
            if exchange and (message["parent_header"] or {}).get("msg_id") == exchange.id:
                self._route(exchange, kind, content)
                exchange.last_heard = time.monotonic()
            else:
                self._output.forward_background(kind, content)
        return arrived

    def _route(self, exchange: _PendingRequest, kind: str, content: Message) -> None:
        if kind.endswith("_reply"):
            exchange.reply = content
        elif kind == "status":
            exchange.idle = content.get("execution_state") == "idle"
            exchange.interruptible |= not exchange.runs_code
        elif kind == "execute_input":
            exchange.interruptible = True  # A kernel ignores interrupts that come any earlier.
        elif exchange.idle:
            self._output.forward_background(kind, content)
        else:
            self._output.forward(kind, content)

    def _on_interrupt(self, *_: object) -> None:
        self._stop_requested = True
