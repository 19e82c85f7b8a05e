"""Running a host function for a cell. Arguments and results cross as data, and nothing else of the host's does."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any, BinaryIO

from kernelexec import background
from kernelexec.tools import Tool
from kernelexec_kernel import values
from kernelexec_kernel.wire import Message

_LONGEST_MESSAGE = 10_000


def find(tools: Mapping[str, Tool], name: str) -> Tool:
    if name not in tools:
        raise NameError(f"the host has no tool named {name!r}")
    return tools[name]


def read_arguments(tool: Tool, file: BinaryIO) -> tuple[list[Any], dict[str, Any]]:
    arguments: Any = values.load(file)
    args, kwargs = arguments
    tool.check(args, kwargs)
    return args, kwargs


def write_result(tool: Tool, result: object, file: BinaryIO) -> None:
    try:
        values.dump(result, file)
    except values.EncodeError as error:
        raise TypeError(f"{tool.name}() returned something that is not data: {error}") from None


async def run(
    tool: Tool,
    args: list[Any],
    kwargs: dict[str, Any],
    context: contextvars.Context,
    callers_loop: asyncio.AbstractEventLoop | None,
) -> object:
    """Cancelling it cancels an async tool. A plain function cannot be stopped, and finishes unheard."""
    result = await asyncio.wrap_future(_in_thread(lambda: tool.function(*args, **kwargs), context))
    if not inspect.isawaitable(result):
        return result
    # An async caller's clients and locks are bound to its own loop.
    loop = callers_loop or background.get_loop("tools")
    return await asyncio.wrap_future(context.copy().run(asyncio.run_coroutine_threadsafe, _wait(result), loop))


def describe(error: Exception) -> Message:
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


def _in_thread(call: Callable[[], Any], context: contextvars.Context) -> Future[Any]:
    """A thread of its own, so that a tool that hangs holds up neither the engine nor the interpreter's exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(context.copy().run(call))
        except BaseException as error:
            future.set_exception(_as_ordinary(error))

    threading.Thread(target=work, name="kernelexec-tool", daemon=True).start()
    return future


async def _wait(pending: Awaitable[Any]) -> Any:
    try:
        return await pending
    except (SystemExit, KeyboardInterrupt) as error:  # These would stop the loop.
        raise _as_ordinary(error) from error


def _as_ordinary(error: BaseException) -> BaseException:
    fits_a_future = isinstance(error, Exception) and not isinstance(error, StopIteration)
    return error if fits_a_future else RuntimeError(f"the tool raised {type(error).__name__}: {error}")
