"""Generated from kernelexec/api/streaming.py by scripts/build-blocking-api. Edit that, not this."""

import contextlib
import dataclasses
from collections.abc import Generator

from kernelexec.api.streaming import TextCallback, _check_callbacks
from kernelexec.api.waiting import Caller
from kernelexec.backends.cell import Cell
from kernelexec.models import Event, ExecutionResult, ResultEvent, TextEvent


def run(
    caller: Caller, cell: Cell, on_stdout: TextCallback | None = None, on_stderr: TextCallback | None = None
) -> ExecutionResult:
    """Runs a cell to its end, and passes its output to the callbacks."""
    callbacks = _check_callbacks(on_stdout, on_stderr)
    with contextlib.closing(stream(caller, cell, live=bool(callbacks))) as events:
        for event in events:
            if isinstance(event, TextEvent) and event.type in callbacks:
                caller.notify(callbacks[event.type], event.text)
    assert isinstance(event, ResultEvent)
    return event.result


def stream(caller: Caller, cell: Cell, *, live: bool = True) -> Generator[Event, None]:
    """Yields a cell's events if `live`, and then its result. Leaving before the result stops the cell."""
    execution = caller.session.start(dataclasses.replace(cell, streams=live, loop=caller.loop))
    try:
        yield from caller.follow(execution)
    except BaseException:
        execution.cancel(abandon=True)
        raise
    yield ResultEvent(result=execution.result())
