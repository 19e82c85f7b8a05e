"""From a worker's pipes to the host: decoded, cleaned, batched and capped."""

from __future__ import annotations

import codecs
import os
from collections.abc import Callable

from kernelexec_kernel.front.reactor import Reactor
from kernelexec_kernel.text import BoundedText, TerminalCleaner
from kernelexec_kernel.wire import READ_BYTES, Message

# The most that a pipe can hold without privileges. A drain stops here, so that a flood cannot prolong it.
LARGEST_PIPE = 2**20


class Pipe:
    """The reading end of a process's stdout or stderr. It closes itself after the last writer."""

    def __init__(self, reactor: Reactor, on_text: Callable[[str], None]) -> None:
        self.on_text = on_text
        self.closed = False
        self._reader, self.writer = os.pipe()
        self._reactor = reactor
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        os.set_blocking(self._reader, False)
        # One read at a time, so that text which is slow to clean does not hold up an interrupt.
        reactor.watch(self._reader, lambda: self.drain(READ_BYTES))

    def drain(self, budget: int = LARGEST_PIPE) -> None:
        """Delivers all that has been written so far, up to about `budget` bytes."""
        while budget > 0 and not self.closed:
            try:
                data = os.read(self._reader, READ_BYTES)
            except BlockingIOError:
                return
            budget -= len(data)
            self._deliver(self._decoder.decode(data))
            if not data:
                self.end_text()
                self.closed = True
                self._reactor.forget(self._reader)
                os.close(self._reader)
            elif len(data) < READ_BYTES:
                return

    def end_text(self) -> None:
        """Gives up on an unfinished character, which must not spill into the next cell."""
        self._deliver(self._decoder.decode(b"", final=True))

    def _deliver(self, text: str) -> None:
        if text:
            self.on_text(text)


class PendingText:
    """Text on its way to the host. After `limit` characters it is no longer live, and only its ends are kept."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._cleaner = TerminalCleaner()
        self._pending = BoundedText(limit)
        self._sent = 0

    @property
    def is_live(self) -> bool:
        return self._sent < self._limit

    def write(self, text: str) -> None:
        self._pending.add(self._cleaner.feed(text))

    def take(self) -> list[Message]:
        if not self._pending:
            return []
        head, omitted, tail = self._pending.parts()
        self._pending = BoundedText(self._limit)
        # A redrawn progress bar takes no more room, so it stays live.
        if not head.startswith("\r") or "\n" in head or omitted:
            self._sent += len(head) + omitted + len(tail)
        message = {"type": "stream", "name": self._name, "text": head, "omitted": omitted, "tail": tail}
        return [{**message, "has_guessed": True} if self._cleaner.take_guess() else message]
