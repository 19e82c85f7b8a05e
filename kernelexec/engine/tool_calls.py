"""Host functions that cells can call. Arguments and results cross as data, and nothing else of the host's does."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any

from kernelexec import background
from kernelexec.background import offload
from kernelexec.client import messages
from kernelexec.client.kernel import Kernel
from kernelexec.client.transfer import Parcel
from kernelexec.tools import Tool
from kernelexec_kernel import values
from kernelexec_kernel.wire import Message, ProtocolError

MAX_CONCURRENT_CALLS = 32
_MAX_WAITING_CALLS = 10_000
_LONGEST_MESSAGE = 10_000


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
                if call.tool not in self._tools:
                    raise NameError(f"the host has no tool named {call.tool!r}")
                tool = self._tools[call.tool]
                args, kwargs = await offload(self._read_arguments, tool, call.file)
                result = await asyncio.wrap_future(self._in_thread(lambda: tool.function(*args, **kwargs)))
                if inspect.isawaitable(result):
                    result = await self._await(result)
                answer = {"path": await offload(self._write_result, tool, result)}
        except Exception as error:
            answer = {"raised": _describe(error)}
        self._kernel.tell({"type": "answer", "call": call.number, **answer})

    def _read_arguments(self, tool: Tool, name: str) -> tuple[list[Any], dict[str, Any]]:
        with self._kernel.exchange.open_read(name) as file:
            arguments: Any = values.load(file)
        args, kwargs = arguments
        tool.check(args, kwargs)
        return args, kwargs

    def _write_result(self, tool: Tool, result: object) -> str:
        parcel = Parcel(self._kernel)
        try:
            with parcel.create() as file:
                values.dump(result, file)
        except values.EncodeError as error:
            parcel.discard()
            raise TypeError(f"{tool.name}() returned something that is not data: {error}") from None
        return parcel.path_inside

    def _in_thread(self, call: Callable[[], Any]) -> Future[Any]:
        """A thread of its own, so that a tool that hangs holds up neither the engine nor the interpreter's exit."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(self._context.copy().run(call))
            except BaseException as error:
                future.set_exception(_as_ordinary(error))

        threading.Thread(target=run, name="kernelexec-tool", daemon=True).start()
        return future

    async def _await(self, pending: Awaitable[Any]) -> Any:
        """On an async caller's own loop, to which its clients and locks are bound."""

        async def wait() -> Any:
            try:
                return await pending
            except (SystemExit, KeyboardInterrupt) as error:  # These would stop the loop.
                raise _as_ordinary(error) from error

        loop = self._callers_loop or background.get_loop("tools")
        return await asyncio.wrap_future(self._context.copy().run(asyncio.run_coroutine_threadsafe, wait(), loop))


def _as_ordinary(error: BaseException) -> BaseException:
    fits_a_future = isinstance(error, Exception) and not isinstance(error, StopIteration)
    return error if fits_a_future else RuntimeError(f"the tool raised {type(error).__name__}: {error}")


def _describe(error: Exception) -> Message:
    """Its type and message, but not the host's traceback."""
    # Those built-in types whose constructors want more than a message give way to their bases.
    plain = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    names = (
        kind.__name__ for kind in plain if not kind.__name__.startswith(("Unicode", "Base", "Exception", "object"))
    )
    text = (
        error.args[0] if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str) else str(error)
    )
    return {"name": type(error).__name__, "base": next(names, "Exception"), "arguments": [text[:_LONGEST_MESSAGE]]}
