"""One request while a worker serves it: its output, and the steps that stop it."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import socket
from collections.abc import Callable

from kernelexec_kernel import processes, wire
from kernelexec_kernel.front.output import PendingText
from kernelexec_kernel.front.reactor import Reactor
from kernelexec_kernel.front.worker import STREAMS, WorkerProcess
from kernelexec_kernel.platforms.process import LAST_WORDS
from kernelexec_kernel.wire import Message

BATCH_SECONDS = 0.02
INSIST_AFTER_SECONDS = 0.75
KILL_AFTER_SECONDS = 2.0
_LAST_WORDS_SECONDS = 0.3

_call_numbers = itertools.count(1)


class FrontJob:
    def __init__(
        self,
        request: Message,
        worker: WorkerProcess,
        reactor: Reactor,
        send: Callable[[list[Message]], None],
        max_output: int,
        is_bystander: Callable[[int], bool],
    ) -> None:
        """Begins a job. `is_bystander` tells which processes are not its own, and are spared when it is stopped."""
        self.request = request
        self.worker = worker
        self._reactor = reactor
        self._send = send
        self._is_bystander = is_bystander
        self._streams = {name: PendingText(name, max_output) for name in STREAMS}
        self._callers: dict[int, socket.socket] = {}
        self._started = False
        self.is_stopped = False

    def write(self, stream: str, text: str) -> None:
        self._streams[stream].write(text)
        self._reactor.schedule(BATCH_SECONDS, self._send_live_output)

    def forward(self, message: Message) -> None:
        """Sends `message` to the host after all that was printed before it."""
        self.worker.drain_output()
        self._send([*self._take_output(), message])

    def call(self, message: Message, descriptor: int) -> None:
        """Passes on a call to a host function, whose answer is to go to `descriptor`."""
        number = next(_call_numbers)
        self._callers[number] = socket.socket(fileno=descriptor)
        self.forward({**message, "number": number})

    def answer(self, message: Message) -> None:
        if caller := self._callers.pop(message["call"], None):
            with caller, contextlib.suppress(OSError):  # It was interrupted, or is not reading.
                caller.setblocking(False)
                caller.send(wire.encode(message))

    def start(self) -> None:
        """Notes that the worker can now be interrupted. A signal sent any earlier would have been lost."""
        self._started = True
        if self.is_stopped:
            self._interrupt(signal.SIGINT)

    def stop(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            self._interrupt(signal.SIGINT)
            self._reactor.schedule(INSIST_AFTER_SECONDS, self._insist)
            self._reactor.schedule(KILL_AFTER_SECONDS, self._kill)

    def finish(self, reply: Message) -> list[Message]:
        """Returns the job's last messages."""
        died = self.worker.exit_code
        while self._callers:
            self._callers.popitem()[1].close()
        if self.is_stopped or died is not None:
            processes.send_signal(self._children(), signal.SIGKILL)
        self.worker.drain_output(final=True)
        self._reactor.cancel(self._send_live_output, self._insist, self._kill, self.worker.kill)
        ending = {"type": "reply", "started": self._started, "stopped": self.is_stopped, "died": died}
        if self.worker.last_words:
            ending["last_words"] = self.worker.last_words
        return [*self._take_output(), {**reply, **ending}]

    def _insist(self) -> None:
        self._interrupt(signal.SIGKILL)

    def _kill(self) -> None:
        if self.worker.stack_pipe is not None and self.request["type"] == "execute":
            processes.send_signal([self.worker.pid], LAST_WORDS)
            self._reactor.schedule(_LAST_WORDS_SECONDS, self.worker.kill)
        else:
            self.worker.kill()

    def _interrupt(self, signal_for_children: int) -> None:
        if self._started:
            # The worker first: once its child has ended it would otherwise carry on with the cell.
            processes.send_signal([self.worker.pid], self.worker.interrupt_signal)
            processes.send_signal(self._children(), signal_for_children)

    def _children(self) -> list[int]:
        if not self._started:
            return []
        return [pid for pid in processes.descendants(os.getpid(), self._is_bystander) if pid != self.worker.pid]

    def _take_output(self) -> list[Message]:
        return [message for stream in self._streams.values() for message in stream.take()]

    def _send_live_output(self) -> None:
        self._send([message for stream in self._streams.values() if stream.is_live for message in stream.take()])
