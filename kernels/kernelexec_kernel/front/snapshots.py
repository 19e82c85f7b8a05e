"""The front's handles on a worker's snapshots. A snapshot ends when its socket is closed."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Collection

from kernelexec_kernel.front.reactor import Reactor
from kernelexec_kernel.wire import Channel, Message, ProtocolError

_THAW_SECONDS = 4


class Snapshots:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._channels: dict[int, Channel] = {}

    def add(self, number: int, descriptor: int) -> None:
        self._channels[number] = Channel(socket.socket(fileno=descriptor))
        self._channels[number].socket.settimeout(_THAW_SECONDS)

    def keep_only(self, numbers: Collection[int]) -> None:
        for number in [each for each in self._channels if each not in numbers]:
            self._channels.pop(number).close()

    def thaw(self, number: int) -> tuple[int, socket.socket] | None:
        """The pid and socket of a new worker, or None if the snapshot has gone."""
        connection = self._ask(number, {"type": "thaw"})
        with contextlib.suppress(KeyError, OSError, EOFError, ProtocolError):
            while (message := self._channels[number].receive())["type"] != "thawed":
                pass
            return message["pid"], connection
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
