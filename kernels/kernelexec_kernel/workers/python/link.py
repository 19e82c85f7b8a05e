"""The worker's end of its link to the front, and the interrupts that must not tear a message in two."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.process import LAST_WORDS
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers.requests import take_pipes

# A signal of our own, because `os.system` ignores SIGINT while it waits and libraries take it over.
INTERRUPT_SIGNAL = system.SPARE_SIGNAL


class WorkerLink:
    def __init__(self) -> None:
        self._channel: Channel | None = None
        self._stack_pipe = -1
        self._sending = threading.RLock()
        self._main_thread = 0
        self._armed = False
        self._deferring = False
        self._deferred = False

    @property
    def connected(self) -> bool:
        """Tells whether this is the worker itself, rather than the template or a process that a cell forked."""
        return self._channel is not None

    def connect(self, channel: Channel) -> None:
        self._channel = channel
        self._main_thread = threading.get_ident()
        self._sending = threading.RLock()
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(INTERRUPT_SIGNAL, self._on_interrupt)
        if not callable(signal.getsignal(signal.SIGALRM)):  # A snapshot may have a cell's handler.
            signal.signal(signal.SIGALRM, self._on_interrupt)  # A timer that a cell left running must not end us.
        self.send({"type": "ready", "interrupt_signal": INTERRUPT_SIGNAL, "takes_pipes": True})

    def offer_last_words(self) -> None:
        """Gives the front a pipe, to which `LAST_WORDS` has this process write its stack before it ends."""
        reader, self._stack_pipe = os.pipe()
        os.set_blocking(self._stack_pipe, False)
        faulthandler.register(LAST_WORDS, self._stack_pipe, chain=True)
        self.send({"type": "stack_pipe"}, [reader])
        os.close(reader)

    def disconnect(self) -> None:
        if self._channel:
            self._channel.close()
        if self._stack_pipe >= 0:
            faulthandler.unregister(LAST_WORDS)
            with contextlib.suppress(OSError):  # A cell has closed it.
                os.close(self._stack_pipe)
        self._channel, self._stack_pipe = None, -1

    def descriptors(self) -> list[int]:
        return [self._channel.socket.fileno(), self._stack_pipe] if self._channel else []

    def next_request(self) -> Message:
        assert self._channel
        request = self._channel.receive()
        take_pipes(self._channel)
        return request

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        self._uninterrupted(self._send, message, descriptors)

    def send_in_order(self, message: Message) -> None:
        """Waits until the front has passed `message` on, so that text printed next cannot overtake it."""
        if self._armed and threading.get_ident() == self._main_thread:
            self._uninterrupted(self._send_and_wait, message)
        else:
            self.send(message)

    def arm(self) -> None:
        """Makes an interrupt raise KeyboardInterrupt, from now until `disarm`."""
        if _signal.getsignal(INTERRUPT_SIGNAL) != self._on_interrupt:  # The wrapper in `signal` is slow.
            signal.signal(INTERRUPT_SIGNAL, self._on_interrupt)
        self._armed, self._deferred = True, False
        self.send({"type": "started"})

    def disarm(self) -> None:
        self._armed = False

    def _on_interrupt(self, *_: object) -> None:
        if self._armed and self._deferring:
            self._deferred = True
        elif self._armed:
            raise KeyboardInterrupt

    def _send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        with self._sending:
            if self._channel:
                self._channel.send(message, descriptors)

    def _send_and_wait(self, message: Message) -> None:
        if self._channel:
            self._send({**message, "ack": True})
            self._channel.receive()

    def _uninterrupted(self, action: Callable[..., None], *arguments: Any) -> None:
        if self._deferring or threading.get_ident() != self._main_thread:
            action(*arguments)
            return
        self._deferring = True
        try:
            action(*arguments)
        finally:
            self._deferring = False
        if self._deferred:
            self._deferred = False
            raise KeyboardInterrupt


link = WorkerLink()
os.register_at_fork(after_in_child=link.disconnect)
