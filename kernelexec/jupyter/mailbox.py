"""Calls handed to a thread that sleeps in a poll."""

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import ParamSpec

P = ParamSpec("P")


class Mailbox:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._lock = threading.RLock()  # A signal handler may post in the middle of a post.

    def fileno(self) -> int:
        return self._reader.fileno()

    def post(self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Safe from any thread. Does nothing once the mailbox is closed."""
        with self._lock:
            if self._writer.fileno() >= 0:
                self._calls.append(partial(function, *args, **kwargs))
                with contextlib.suppress(BlockingIOError):  # The reader has enough to wake it.
                    self._writer.send(b"\0")

    def take(self) -> Iterator[Callable[[], object]]:
        """The calls posted so far. Later ones wait, so that a flood cannot starve the reader's other work."""
        self._reader.recv(65536)
        for _ in range(len(self._calls)):
            yield self._calls.popleft()

    def close(self) -> None:
        with self._lock:
            self._writer.close()
            self._reader.close()
            self._calls.clear()
