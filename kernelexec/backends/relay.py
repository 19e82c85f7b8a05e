"""A client's functions as host tools on a server. Each call goes back to the client, which checks it and runs it."""

import asyncio
import builtins
import dataclasses
import functools
import io
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from kernelexec import background
from kernelexec.backends.cell import Cell
from kernelexec.background import offload
from kernelexec.errors import OptionError
from kernelexec.models.jobs import RaisedError, ToolAnswer, ToolCall
from kernelexec.tools import Tool, ToolDescription
from kernelexec_kernel import values

MAX_ARGUMENT_BYTES = 100 * 2**20


class Relay:
    """Gives one cell a client's tools, and holds its calls until they are answered."""

    def __init__(self, descriptions: Iterable[ToolDescription], on_call: Callable[[], None]) -> None:
        self.unanswered: dict[int, ToolCall] = {}
        self._answers: dict[int, asyncio.Future[ToolAnswer]] = {}
        self._numbers = itertools.count(1)
        self._on_call = on_call
        try:
            self._tools = {
                each.name: _RelayedTool(each, functools.partial(self._call, each.name)) for each in descriptions
            }
        except ValueError as error:
            raise OptionError(f"Invalid tools: {error!s:.500}") from None

    def lend_to(self, cell: Cell) -> Cell:
        """Returns the cell with the client's tools."""
        return dataclasses.replace(cell, tools=self._tools, loop=background.get_loop()) if self._tools else cell

    def calls_after(self, number: int) -> list[ToolCall]:
        """Returns the unanswered calls with a higher number, in order. Any thread may call this."""
        return [call for call in list(self.unanswered.values()) if call.number > number]

    def answer(self, answer: ToolAnswer) -> None:
        """Takes an answer, on the engine's loop. A repeated or late one is ignored."""
        if (awaited := self._answers.get(answer.number)) and not awaited.done():
            awaited.set_result(answer)

    def give_up(self, reason: str) -> None:
        """Has each unanswered call raise `ConnectionError` in the cell."""
        for number in list(self.unanswered):
            raised = RaisedError(name="ConnectionError", base="ConnectionError", message=reason)
            self.answer(ToolAnswer(number=number, raised=raised))

    async def _call(self, tool: str, /, *args: Any, **kwargs: Any) -> object:
        arguments = io.BytesIO()
        await offload(values.dump, [list(args), kwargs], arguments)
        if arguments.tell() > MAX_ARGUMENT_BYTES:
            raise ValueError(f"{tool}() takes up to {MAX_ARGUMENT_BYTES >> 20} MB of arguments")
        call = ToolCall(number=next(self._numbers), tool=tool, arguments=arguments.getvalue())
        self.unanswered[call.number], self._answers[call.number] = call, asyncio.Future()
        try:
            self._on_call()
            answer = await self._answers[call.number]
        finally:
            del self.unanswered[call.number], self._answers[call.number]
        if answer.raised:
            raise _rebuild(answer.raised)
        return await offload(values.load, io.BytesIO(answer.result))


class _RelayedTool(Tool):
    def __init__(self, description: ToolDescription, function: Callable[..., Any]) -> None:
        super().__init__(description.name, function)
        self._description = description

    def describe(self) -> dict[str, Any]:
        return self._description.model_dump()


def _rebuild(raised: RaisedError) -> Exception:
    base = getattr(builtins, raised.base, None)
    if not (isinstance(base, type) and issubclass(base, Exception)):
        base = Exception
    error: Exception = type(raised.name, (base,), {})(raised.message)
    return error
