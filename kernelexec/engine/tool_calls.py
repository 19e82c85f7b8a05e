"""Serves a kernel's calls to host functions, through files in its exchange folder."""

import asyncio
import contextvars
from collections.abc import Mapping
from typing import Any

from kernelexec import background
from kernelexec.backend import tool_running
from kernelexec.background import offload
from kernelexec.client import messages
from kernelexec.client.kernel import Kernel
from kernelexec.client.transfer import Parcel
from kernelexec.tools import Tool
from kernelexec_kernel.wire import Message, ProtocolError

MAX_CONCURRENT_CALLS = 32
_MAX_WAITING_CALLS = 10_000


class ToolCalls:
    """The calls that one cell makes."""

    def __init__(
        self,
        tools: Mapping[str, Tool],
        kernel: Kernel,
        context: contextvars.Context,
        callers_loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._tools = tools
        self._kernel = kernel
        self._context = context
        self._callers_loop = callers_loop
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS)
        self._calls: set[asyncio.Task[None]] = set()

    def start(self, call: messages.Call) -> None:
        if len(self._calls) >= _MAX_WAITING_CALLS:
            raise ProtocolError(f"more than {_MAX_WAITING_CALLS:,} tool calls are waiting")
        task = background.start(self._serve(call))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)

    def abandon(self) -> None:
        """Cancels async tools. A plain function cannot be stopped, and finishes unheard."""
        for task in self._calls:
            task.cancel()

    async def _serve(self, call: messages.Call) -> None:
        answer: Message
        try:
            async with self._slots:
                tool = tool_running.find(self._tools, call.tool)
                args, kwargs = await offload(self._read_arguments, tool, call.file)
                result = await tool_running.run(tool, args, kwargs, self._context, self._callers_loop)
                answer = {"path": await offload(self._write_result, tool, result)}
        except Exception as error:
            answer = {"raised": tool_running.describe(error)}
        self._kernel.tell({"type": "answer", "call": call.number, **answer})

    def _read_arguments(self, tool: Tool, name: str) -> tuple[list[Any], dict[str, Any]]:
        with self._kernel.exchange.open_read(name) as file:
            return tool_running.read_arguments(tool, file)

    def _write_result(self, tool: Tool, result: object) -> str:
        parcel = Parcel(self._kernel)
        try:
            with parcel.create() as file:
                tool_running.write_result(tool, result, file)
        except TypeError:
            parcel.discard()
            raise
        return parcel.path_inside
