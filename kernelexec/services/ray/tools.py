"""Host tools across the cluster: a cell calls a stand-in on its node, and the function runs in the driver."""

import asyncio
import builtins
import contextvars
import io
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from kernelexec import background
from kernelexec.backend import tool_running
from kernelexec.backend.cell import Cell
from kernelexec.background import offload
from kernelexec.services.ray.calls import Call
from kernelexec.services.ray.messages import ToolAnswer, ToolCall
from kernelexec.tools import Tool
from kernelexec_kernel import values

current_call: contextvars.ContextVar[Call] = contextvars.ContextVar("current_call")


class StandIn(Tool):
    """Takes any arguments, which the real tool checks."""

    def __init__(self, description: dict[str, Any]) -> None:
        async def relay(*args: Any, **kwargs: Any) -> object:
            answer = await current_call.get().ask_driver(self.name, await offload(_dump, [list(args), kwargs]))
            if raised := answer.raised:
                raise type(raised["name"], (getattr(builtins, raised["base"]),), {})(*raised["arguments"])
            return await offload(values.load, io.BytesIO(answer.result))

        super().__init__(description["name"], relay)
        self._description = description

    def describe(self) -> dict[str, Any]:
        return self._description


class DriverTools:
    """Serves the calls that one cell makes."""

    def __init__(self, tools: Mapping[str, Tool], cell: Cell, reply: Callable[[ToolAnswer], Awaitable[None]]) -> None:
        self._tools = tools
        self._cell = cell
        self._reply = reply
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, call: ToolCall) -> None:
        task = background.start(self._serve(call))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def abandon(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _serve(self, call: ToolCall) -> None:
        try:
            tool, result = tool_running.find(self._tools, call.tool), io.BytesIO()
            args, kwargs = await offload(tool_running.read_arguments, tool, io.BytesIO(call.arguments))
            returned = await tool_running.run(tool, args, kwargs, self._cell.context, self._cell.loop)
            await offload(tool_running.write_result, tool, returned, result)
            answer = ToolAnswer(call.number, result.getvalue())
        except Exception as error:
            answer = ToolAnswer(call.number, raised=tool_running.describe(error))
        await self._reply(answer)


def _dump(value: object) -> bytes:
    file = io.BytesIO()
    values.dump(value, file)
    return file.getvalue()
