"""A minimal event loop. Unlike asyncio's, it leaves nothing behind in a forked worker."""

from __future__ import annotations

import selectors
import time
from collections.abc import Callable

Callback = Callable[[], None]


class Reactor:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: dict[Callback, float] = {}

    def watch(self, descriptor: int, callback: Callback, events: int = selectors.EVENT_READ) -> None:
        """Calls `callback` when `descriptor` can be read or written, as `events` choose."""
        self.forget(descriptor)
        self._selector.register(descriptor, events, callback)

    def forget(self, descriptor: int) -> None:
        if descriptor in self._selector.get_map():
            self._selector.unregister(descriptor)

    def schedule(self, delay: float, callback: Callback) -> None:
        """Calls `callback` after `delay` seconds, unless it is scheduled already."""
        self._timers.setdefault(callback, time.monotonic() + delay)

    def cancel(self, *callbacks: Callback) -> None:
        for callback in callbacks:
            self._timers.pop(callback, None)

    def run_once(self) -> None:
        timeout = max(0.0, min(self._timers.values()) - time.monotonic()) if self._timers else None
        for key, _ in self._selector.select(timeout):
            # An earlier callback of this round may have closed the descriptor.
            if self._selector.get_map().get(key.fd) is key:
                key.data()
        now = time.monotonic()
        for callback in [callback for callback, due in self._timers.items() if due <= now]:
            if self._timers.pop(callback, None) is not None:
                callback()
