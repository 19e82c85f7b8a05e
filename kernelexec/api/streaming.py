"""Runs a cell for a blocking or an async caller, and delivers its events in the caller's own thread or loop."""

import asyncio
import contextlib
import inspect
import queue
from collections.abc import AsyncGenerator, Callable, Generator

from kernelexec.api.handles import SessionHandle
from kernelexec.backends.cell import Cell
from kernelexec.errors import OptionError
from kernelexec.models import Event, ExecutionResult, ResultEvent, TextEvent

TextCallback = Callable[[str], object]


def run(
    session: SessionHandle, cell: Cell, on_stdout: TextCallback | None, on_stderr: TextCallback | None
) -> ExecutionResult:
    """Runs a cell to its end, and passes its output to the callbacks."""
    callbacks = _check_callbacks(on_stdout, on_stderr)
    with contextlib.closing(stream(session, cell, live=bool(callbacks))) as events:
        for event in events:
            if isinstance(event, TextEvent) and event.type in callbacks:
                callbacks[event.type](event.text)
    assert isinstance(event, ResultEvent)
    return event.result


def stream(session: SessionHandle, cell: Cell, *, live: bool = True) -> Generator[Event, None, None]:
    """Yields a cell's events if `live`, and then its result. Closing the generator early stops the cell."""
    events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
    cell.on_event = events.put if live else None
    result = session.run(cell)
    try:
        result.add_done_callback(lambda _: events.put(None))
        yield from iter(events.get, None)
    except BaseException:
        session.abandon(cell, result)
        raise
    yield ResultEvent(result=result.result())


async def run_async(
    session: SessionHandle, cell: Cell, on_stdout: TextCallback | None, on_stderr: TextCallback | None
) -> ExecutionResult:
    """Runs a cell to its end, and passes its output to the callbacks, which may be async."""
    callbacks = _check_callbacks(on_stdout, on_stderr)
    async with contextlib.aclosing(stream_async(session, cell, live=bool(callbacks))) as events:
        async for event in events:
            if isinstance(event, TextEvent) and event.type in callbacks:
                returned = callbacks[event.type](event.text)
                if inspect.isawaitable(returned):
                    await returned
    assert isinstance(event, ResultEvent)
    return event.result


async def stream_async(session: SessionHandle, cell: Cell, *, live: bool = True) -> AsyncGenerator[Event, None]:
    """Yields a cell's events if `live`, and then its result. Closing or cancelling it early stops the cell."""
    loop = asyncio.get_running_loop()
    events: asyncio.Queue[Event | None] = asyncio.Queue()

    def deliver(event: Event | None) -> None:
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(events.put_nowait, event)

    cell.on_event, cell.loop = deliver if live else None, loop
    result = session.run(cell)
    try:
        result.add_done_callback(lambda _: deliver(None))
        while event := await events.get():
            yield event
    except BaseException:
        session.abandon(cell, result)
        raise
    yield ResultEvent(result=result.result())


def _check_callbacks(on_stdout: TextCallback | None, on_stderr: TextCallback | None) -> dict[str, TextCallback]:
    callbacks = {name: each for name, each in (("stdout", on_stdout), ("stderr", on_stderr)) if each is not None}
    for name, callback in callbacks.items():
        if not callable(callback):
            raise OptionError(f"Invalid on_{name}: it should be callable")
    return callbacks
