"""The front's handle on one worker process."""

from __future__ import annotations

import contextlib
import functools
import os
import selectors
import signal
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from kernelexec_kernel import processes, wire
from kernelexec_kernel.front.output import Pipe
from kernelexec_kernel.front.reactor import Reactor
from kernelexec_kernel.platforms import system
from kernelexec_kernel.wire import Channel, Message, ProtocolError

STREAMS = ("stdout", "stderr")
_PIPE_BYTES = 2**16


class Listener(Protocol):
    def on_message(self, worker: WorkerProcess, message: Message) -> None: ...
    def on_text(self, worker: WorkerProcess | None, stream: str, text: str) -> None: ...


class WorkerProcess:
    def __init__(self, name: str, reactor: Reactor, listener: Listener, connection: socket.socket) -> None:
        self.name = name
        self.pid = 0
        self.exit_code: int | None = None
        # A worker states these when it is ready.
        self.interrupt_signal: int = signal.SIGINT
        self.takes_pipes = False
        self.stack_pipe: int | None = None
        """A worker that has one writes to it on `LAST_WORDS`."""
        self.last_words = ""
        self._reactor = reactor
        self._listener = listener
        self._channel = Channel(connection)
        self._outbox: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._pipes: list[Pipe] = []
        self._connected = True
        connection.setblocking(False)
        reactor.watch(connection.fileno(), self._on_ready)

    @classmethod
    def start(cls, name: str, reactor: Reactor, listener: Listener, main: Callable[[Channel], None]) -> WorkerProcess:
        ours, theirs = socket.socketpair()
        worker = cls(name, reactor, listener, ours)
        writers = worker._open_pipes()
        try:
            worker.pid = processes.spawn(lambda: _become_worker(theirs, writers, main))
        except OSError:
            worker.disconnect()
            raise
        finally:
            theirs.close()
            _close_all(writers)
        return worker

    @classmethod
    def adopt(
        cls, name: str, reactor: Reactor, listener: Listener, pid: int, connection: socket.socket
    ) -> WorkerProcess:
        """Returns the handle of a worker that a snapshot has made. It has no pipes until its first request."""
        worker = cls(name, reactor, listener, connection)
        worker.pid, worker.takes_pipes = pid, True
        return worker

    def take_descriptor(self) -> int | None:
        return self._channel.descriptors.popleft() if self._channel.descriptors else None

    def request(self, message: Message, *, pipes_shared: bool) -> None:
        """Sends a request, with new pipes if the old ones are closed or other processes could write to them."""
        usable = self._pipes and not any(pipe.closed for pipe in self._pipes)
        self.send(message, self._open_pipes() if self.takes_pipes and (pipes_shared or not usable) else ())

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """Sends a message without blocking, since the worker may be stuck. It takes ownership of `descriptors`."""
        self._outbox.append((memoryview(wire.encode(message)), descriptors))
        self._write()
        if self._outbox:
            self._reactor.watch(
                self._channel.socket.fileno(), self._on_ready, selectors.EVENT_READ | selectors.EVENT_WRITE
            )

    def drain_output(self, *, final: bool = False) -> None:
        for pipe in self._pipes:
            pipe.drain()
            if final:
                pipe.end_text()

    def drain_messages(self) -> None:
        """Delivers what a worker said before it ended."""
        while self._connected and self._read():
            pass

    def kill(self) -> None:
        if self.exit_code is None:
            processes.send_signal([system.kill_target(self.pid)], signal.SIGKILL)

    def disconnect(self) -> None:
        pipe, self.stack_pipe = self.stack_pipe, None
        if pipe is not None:
            with contextlib.suppress(OSError):
                os.set_blocking(pipe, False)
                self.last_words = os.read(pipe, _PIPE_BYTES).decode("ascii", "replace")
            os.close(pipe)
        if self._connected:
            self._connected = False
            self._reactor.forget(self._channel.socket.fileno())
            self._channel.close()
        while self._outbox:
            _close_all(self._outbox.pop()[1])

    def _open_pipes(self) -> list[int]:
        for stream, pipe in zip(STREAMS, self._pipes):
            pipe.on_text = functools.partial(self._listener.on_text, None, stream)
        self._pipes = [Pipe(self._reactor, functools.partial(self._listener.on_text, self, name)) for name in STREAMS]
        return [pipe.writer for pipe in self._pipes]

    def _on_ready(self) -> None:
        if self._outbox:
            self._write()
            if not self._outbox and self._connected:
                self._reactor.watch(self._channel.socket.fileno(), self._on_ready)
        if self._connected:
            self._read()

    def _read(self) -> bool:
        try:
            for message in self._channel.read():
                self._listener.on_message(self, message)
        except BlockingIOError:
            return False
        except (EOFError, ProtocolError) as error:
            if isinstance(error, ProtocolError):
                # The word that it had started may have gone with the damage, and no cell may run twice.
                self._listener.on_message(self, {"type": "started"})
                self._listener.on_text(self, "stderr", f"The kernel's connection was damaged: {error}.\n")
            self.disconnect()
            # An exiting worker closes its socket first, and the delay lets it report its own exit code.
            self._reactor.schedule(0.2, self.kill)
        return True

    def _write(self) -> None:
        while self._outbox:
            data, descriptors = self._outbox[0]
            try:
                sent = self._channel.socket.sendmsg([data], wire.rights(descriptors))
            except BlockingIOError:
                return
            except OSError:
                sent = len(data)  # The worker has gone, and reaping it will say so.
            _close_all(descriptors)
            self._outbox[0] = (data[sent:], ())
            if sent == len(data):
                self._outbox.popleft()


def _become_worker(connection: socket.socket, writers: list[int], main: Callable[[Channel], None]) -> None:
    processes.unwatch_children()
    os.setsid()
    system.set_name("kx-worker")
    os.dup2(writers[0], 1)
    os.dup2(writers[1], 2)
    processes.close_descriptors_except([connection.fileno()])
    with contextlib.suppress(EOFError, ConnectionError):
        main(Channel(connection))


def _close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
