"""The front's handles on a worker's snapshots. A snapshot ends when its socket is closed."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Collection

from kernelexec_kernel.front.job import KILL_AFTER_SECONDS
from kernelexec_kernel.front.reactor import Reactor
from kernelexec_kernel.front.worker import Worker
from kernelexec_kernel.wire import Channel, Message, ProtocolError

_FREEZE_SECONDS = 30
_THAW_SECONDS = 20  # A snapshot that has gone says so at once, so only a stalled machine waits this long.


class Freezing:
    """A snapshot that a worker takes straight after a cell, while the result is on its way."""

    def __init__(self, worker: Worker, number: int, reactor: Reactor, *, is_spoilt: bool) -> None:
        self.worker = worker
        self.number = number
        self.is_spoilt = is_spoilt
        self._reactor = reactor
        reactor.schedule(_FREEZE_SECONDS, self._give_up)

    def hurry(self) -> None:
        self._reactor.schedule(KILL_AFTER_SECONDS, self.worker.kill)

    def end(self) -> None:
        self._reactor.cancel(self._give_up, self.worker.kill)

    def _give_up(self) -> None:
        self.worker.kill()


class Snapshots:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._channels: dict[int, Channel] = {}
        self.pids: set[int] = set()
        """Those that are known, until they are reaped."""

    def __contains__(self, number: int) -> bool:
        return number in self._channels

    def add(self, number: int, descriptor: int, pid: int | None) -> None:
        self._channels[number] = Channel(socket.socket(fileno=descriptor))
        self._channels[number].socket.settimeout(_THAW_SECONDS)
        if pid:
            self.pids.add(pid)

    def keep_only(self, numbers: Collection[int]) -> None:
        for number in [each for each in self._channels if each not in numbers]:
            self._channels.pop(number).close()

    def thaw(self, number: int) -> tuple[int, socket.socket] | None:
        """The pid and socket of a new worker, or None if the snapshot has gone."""
        connection = self._ask(number, {"type": "thaw"})
        with contextlib.suppress(KeyError, OSError, EOFError, ProtocolError):
            return self._channels[number].receive()["pid"], connection
        connection.close()
        self.keep_only(self._channels.keys() - {number})
        return None

    def save(self, request: Message, report: Callable[[Message], None]) -> None:
        """Has a snapshot write its variables to a file, while the worker goes on with other requests."""
        saver = Channel(self._ask(request["snapshot"], {**request, "type": "save"}))

        def read() -> None:
            try:
                messages = saver.read()
            except (EOFError, ProtocolError):
                messages = [{"type": "reply", "died": 1}]
            if messages:
                self._reactor.forget(saver.socket.fileno())
                saver.close()
                report({"type": "saved", "reply": messages[0]})

        self._reactor.watch(saver.socket.fileno(), read)

    def _ask(self, number: int, request: Message) -> socket.socket:
        """If the snapshot has gone, the socket that this returns is simply at its end."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(KeyError, OSError):
            self._channels[number].send(request, [theirs.fileno()])
        return ours
