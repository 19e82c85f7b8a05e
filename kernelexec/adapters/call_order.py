"""Runs a message's calls in order. LangGraph and AG2 start them in parallel, but a cell may need those before it."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Hashable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

_ARRIVAL_SECONDS = 2
"""An earlier call is awaited for this long, since middleware may have answered it in the tool's place."""
_REMEMBERED_CALLS = 4096


@dataclass
class _Progress:
    arrived: Future[None] = field(default_factory=Future)
    ended: Future[None] = field(default_factory=Future)


class CallOrder:
    """A turn goes around a call. It takes what tells the message from others, and its calls' ids up to this one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._call = functools.lru_cache(_REMEMBERED_CALLS)(lambda *_: _Progress())

    @contextlib.contextmanager
    def turn(self, message: Hashable, call_ids: Sequence[Hashable]) -> Iterator[None]:
        with self._join(message, call_ids) as earlier:
            if earlier:
                wait([call.arrived for call in earlier], _ARRIVAL_SECONDS)
                wait([call.ended for call in earlier if call.arrived.done()])
            yield

    @contextlib.asynccontextmanager
    async def aturn(self, message: Hashable, call_ids: Sequence[Hashable]) -> AsyncIterator[None]:
        with self._join(message, call_ids) as earlier:
            if earlier:
                await asyncio.wait([asyncio.wrap_future(call.arrived) for call in earlier], timeout=_ARRIVAL_SECONDS)
            if running := [asyncio.wrap_future(call.ended) for call in earlier if call.arrived.done()]:
                await asyncio.wait(running)
            yield

    @contextlib.contextmanager
    def _join(self, message: Hashable, call_ids: Sequence[Hashable]) -> Iterator[list[_Progress]]:
        with self._lock:
            *earlier, own = [self._call(message, call_id) for call_id in call_ids] or [_Progress()]
            if own.arrived.done():  # A retry, whose place is taken.
                own = _Progress()
            own.arrived.set_result(None)
        try:
            yield earlier
        finally:
            own.ended.set_result(None)
