"""A request in progress on a host, which its driver follows by asking for updates."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from kernelexec import background
from kernelexec.backend.cell import Cell
from kernelexec.backend.interface import SessionBackend
from kernelexec.models import Event
from kernelexec.services.ray.messages import Request, ToolAnswer, ToolCall, Update, heartbeat


class Call:
    def __init__(self, request: Request, forget: Callable[[], object]) -> None:
        self.request = request
        self.cell: Cell | None = None
        self.session: SessionBackend | None = None
        """Set for the length of the call's turn."""
        self.stop_requested = False
        self._forget = forget
        self._news: list[Event | ToolCall] = []
        self._outcome: tuple[Any, Exception | None] | None = None
        self._changed = asyncio.Event()
        self._lease: asyncio.TimerHandle | None = None
        self._answers: dict[int, asyncio.Future[ToolAnswer]] = {}
        self._numbers = itertools.count()

    def publish(self, item: Event | ToolCall) -> None:
        self._news.append(item)
        self._changed.set()

    def finish(self, value: object = None, error: Exception | None = None) -> None:
        self._outcome = value, error
        self._changed.set()

    async def update(self) -> Update:
        if self._lease:
            self._lease.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(heartbeat(self.request.patience)):
                await self._changed.wait()
        self._changed.clear()
        news, self._news = self._news, []
        if self._outcome:
            self._forget()
            return Update(news, True, *self._outcome)
        self._await_driver()
        return Update(news)

    def stop(self, *, abandoned: bool) -> None:
        self.stop_requested = True
        if self.cell:
            self.cell.stop_requested = True
            self.cell.abandoned |= abandoned
        if self.session:
            self.session.interrupt()

    async def ask_driver(self, tool: str, arguments: bytes) -> ToolAnswer:
        number = next(self._numbers)
        answer: asyncio.Future[ToolAnswer] = background.get_loop().create_future()
        self._answers[number] = answer
        try:
            self.publish(ToolCall(number, tool, arguments))
            return await answer
        finally:
            del self._answers[number]

    def answer(self, answer: ToolAnswer) -> None:
        if (awaited := self._answers.get(answer.number)) and not awaited.done():
            awaited.set_result(answer)

    def _await_driver(self) -> None:
        self._lease = background.get_loop().call_later(self.request.patience, self._lose_driver)

    def _lose_driver(self) -> None:
        """The outcome is kept a while longer, in case the driver was only stalled."""
        if self._outcome and self.stop_requested:
            self._forget()
        else:
            self.stop(abandoned=True)
            self._await_driver()
