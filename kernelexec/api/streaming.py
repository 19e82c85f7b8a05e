"""Runs a cell for a caller that waits, and delivers its events in the caller's own thread or loop."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Callable

from kernelexec.api.waiting import AsyncCaller
from kernelexec.backends.cell import Cell
from kernelexec.errors import OptionError
from kernelexec.models import Event, ExecutionResult, ResultEvent, TextEvent

TextCallback = Callable[[str], object]


async def run(
    caller: AsyncCaller, cell: Cell, on_stdout: TextCallback | None = None, on_stderr: TextCallback | None = None
) -> ExecutionResult:
    """Runs a cell to its end, and passes its output to the callbacks."""
    callbacks = _check_callbacks(on_stdout, on_stderr)
    async with contextlib.aclosing(stream(caller, cell, live=bool(callbacks))) as events:
        async for event in events:
            if isinstance(event, TextEvent) and event.type in callbacks:
                await caller.notify(callbacks[event.type], event.text)
    assert isinstance(event, ResultEvent)
    return event.result


async def stream(caller: AsyncCaller, cell: Cell, *, live: bool = True) -> AsyncGenerator[Event, None]:
    """Yields a cell's events if `live`, and then its result. Leaving before the result stops the cell."""
    execution = caller.session.start(dataclasses.replace(cell, streams=live, loop=caller.loop))
    try:
        async for event in caller.follow(execution):
            yield event
    except BaseException:
        execution.cancel(abandon=True)
        raise
    yield ResultEvent(result=execution.result())


def _check_callbacks(on_stdout: TextCallback | None, on_stderr: TextCallback | None) -> dict[str, TextCallback]:
    callbacks = {name: each for name, each in (("stdout", on_stdout), ("stderr", on_stderr)) if each is not None}
    for name, callback in callbacks.items():
        if not callable(callback):
            raise OptionError(f"Invalid on_{name}: it should be callable")
    return callbacks
