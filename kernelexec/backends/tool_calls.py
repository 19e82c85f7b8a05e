"""Runs host functions for a cell. Arguments and results cross as data, and nothing else of the host's does."""

import asyncio
import contextvars
import inspect
import io
import reprlib
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, BinaryIO

from kernelexec import background
from kernelexec.backends.audit import Record
from kernelexec.backends.execution import Execution
from kernelexec.background import offload
from kernelexec.errors import KernelExecError, LimitError
from kernelexec.models.jobs import RaisedError, ToolAnswer, ToolCall
from kernelexec.network.secrets import Scrubber
from kernelexec.tools import Tool
from kernelexec_kernel import values
from kernelexec_kernel.wire import ProtocolError

MAX_CONCURRENT_CALLS = 32
_MAX_WAITING_CALLS = 10_000
_LONGEST_MESSAGE = 10_000

Opener = Callable[[], AbstractContextManager[BinaryIO]]


class ToolCalls:
    """The calls that one cell makes to host functions."""

    def __init__(
        self, tools: Mapping[str, Tool], execution: Execution, scrubber: Callable[[], Scrubber | None] = lambda: None
    ) -> None:
        """Begins with no calls. `scrubber` returns one where results enter the sandbox."""
        self._scrubber = scrubber
        self._tools = {**tools, **execution.cell.tools}
        self._served: set[int] = set()
        self._execution = execution
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS)
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, serve: Coroutine[Any, Any, None]) -> None:
        """Starts a coroutine that awaits `call` and sends its answer to the cell."""
        if len(self._tasks) >= _MAX_WAITING_CALLS:
            serve.close()
            raise ProtocolError(f"more than {_MAX_WAITING_CALLS:,} tool calls are waiting")
        background.start(serve, self._tasks)

    def abandon(self) -> None:
        """Cancels async tools. A plain function cannot be stopped, so it finishes and its result is dropped."""
        for task in self._tasks:
            task.cancel()

    async def call(self, name: str, open_arguments: Opener, open_result: Opener) -> RaisedError | None:
        """Reads a tool's arguments, runs it, and writes its result. Returns the error for the cell, if there is one."""
        context = self._execution.cell.context.copy()

        async def call(record: Record | None) -> None:
            if name not in self._tools:
                raise NameError(f"the host has no tool named {name!r}")
            tool = self._tools[name]
            args, kwargs = await offload(_read_arguments, tool, open_arguments)
            if record:
                record.fields["arguments"] = await offload(_show_arguments, args, kwargs, record.scrubber)
            await offload(
                _write_result, tool, await self._run(tool, args, kwargs, context), open_result, self._scrubber()
            )

        try:
            async with self._slots:
                if record := self._execution.record and self._execution.record.begin_tool(name[:200], context):
                    await record.unless_it_fails(call(record))
                    await record.end()
                else:
                    await call(None)
        except Exception as error:
            return _describe(error, self._scrubber())
        return None

    def serve(self, call: ToolCall, send: Callable[[ToolAnswer], Awaitable[object]]) -> None:
        """Starts to answer a call that a server has passed on. One that is passed on twice is answered once."""

        async def serve() -> None:
            result = io.BytesIO()
            raised = await self.call(call.tool, lambda: io.BytesIO(call.arguments), lambda: nullcontext(result))
            with suppress(KernelExecError):  # The cell's own call meets the same trouble, and reports it.
                try:
                    await send(
                        ToolAnswer(number=call.number, result=b"" if raised else result.getvalue(), raised=raised)
                    )
                except LimitError as error:
                    await send(ToolAnswer(number=call.number, raised=_describe(error)))

        if call.number not in self._served:
            self._served.add(call.number)
            self.start(serve())

    async def _run(self, tool: Tool, args: list[Any], kwargs: dict[str, Any], context: contextvars.Context) -> object:
        result = await background.start_thread("tool", lambda: context.copy().run(_call, tool, args, kwargs))
        if not inspect.isawaitable(result):
            return result
        # An async caller's clients and locks are bound to its own loop.
        loop = self._execution.cell.loop or background.get_loop("tools")
        return await context.copy().run(background.run_on, loop, _wait(result))


def _read_arguments(tool: Tool, open_file: Opener) -> tuple[list[Any], dict[str, Any]]:
    with open_file() as file:
        arguments: Any = values.load(file)
    args, kwargs = arguments
    tool.check(args, kwargs)
    return args, kwargs


def _show_arguments(args: list[Any], kwargs: dict[str, Any], scrubber: Scrubber) -> str:
    class Short(reprlib.Repr):
        def repr_str(self, text: str, level: int) -> str:
            return super().repr_str(scrubber.scrub_text(text), level)  # First, since half a secret would not be found.

    short = Short()
    short.maxstring = short.maxother = _LONGEST_MESSAGE // 5
    shown = [*map(short.repr, args[:100]), *(f"{name}={short.repr(value)}" for name, value in kwargs.items())]
    return ", ".join(shown)[:_LONGEST_MESSAGE]


def _write_result(tool: Tool, result: object, open_file: Opener, scrubber: Scrubber | None) -> None:
    try:
        with open_file() as file:
            if scrubber:
                values.dump(result, whole := io.BytesIO())
                file.write(scrubber.mask(whole.getvalue()))
            else:
                values.dump(result, file)
    except values.EncodeError as error:
        raise TypeError(f"{tool.name}() returned something that is not data: {error}") from None


def _describe(error: Exception, scrubber: Scrubber | None = None) -> RaisedError:
    """Returns an error's type and message, without the host's traceback."""
    # Those built-in types whose constructors want more than a message give way to their bases.
    plain = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    names = (
        kind.__name__ for kind in plain if not kind.__name__.startswith(("Unicode", "Base", "Exception", "object"))
    )
    text = (
        error.args[0] if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str) else str(error)
    )
    # The cut comes after the scrubbing, here or on a server, since half a secret would not be found.
    text = scrubber.scrub_text(text)[:_LONGEST_MESSAGE] if scrubber is not None else text[: 10 * _LONGEST_MESSAGE]
    message = text.encode(errors="replace").decode()
    return RaisedError(name=type(error).__name__[:200], base=next(names, "Exception"), message=message)


def _call(tool: Tool, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return tool.function(*args, **kwargs)
    except BaseException as error:
        raise _as_ordinary(error) from None


async def _wait(pending: Awaitable[Any]) -> Any:
    try:
        return await pending
    except (SystemExit, KeyboardInterrupt) as error:  # These would stop the loop.
        raise _as_ordinary(error) from error


def _as_ordinary(error: BaseException) -> BaseException:
    fits_a_future = isinstance(error, Exception) and not isinstance(error, StopIteration)
    return error if fits_a_future else RuntimeError(f"the tool raised {type(error).__name__}: {error}")
