"""Top-level `await`. The loop runs only during such cells, so that other cells can call `asyncio.run()`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Coroutine, Iterator
from typing import Any

_loop: asyncio.AbstractEventLoop | None = None


def session_loop() -> asyncio.AbstractEventLoop:
    global _loop
    if _loop is None or _loop.is_closed():
        _loop = asyncio.new_event_loop()
    return _loop


def current_loop() -> asyncio.AbstractEventLoop | None:
    return _loop


def run_cell_coroutine(cell: Coroutine[Any, Any, Any]) -> Any:
    loop = session_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(cell)
    with nested_runs_allowed():
        try:
            return loop.run_until_complete(task)
        except KeyboardInterrupt:
            # The interrupt stopped the loop, not the cell, which would otherwise resume inside a later one.
            while not task.done():
                task.cancel()
                with contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError):
                    loop.run_until_complete(task)
            if task.cancelled():
                raise
            return task.result()


@contextlib.contextmanager
def nested_runs_allowed() -> Iterator[None]:
    """Lets one cell use both top-level `await` and `asyncio.run()`."""
    original = asyncio.run

    @functools.wraps(original)
    def run(*args: Any, **kwargs: Any) -> Any:
        outer = asyncio._get_running_loop()
        task = outer and asyncio.current_task(outer)
        if outer and task:
            asyncio._leave_task(outer, task)  # Since Python 3.14 a thread has one current task, whatever its loop.
        asyncio._set_running_loop(None)
        try:
            return original(*args, **kwargs)
        finally:
            asyncio._set_running_loop(outer)
            asyncio.set_event_loop(outer)
            if outer and task:
                asyncio._enter_task(outer, task)

    asyncio.run = run
    try:
        yield
    finally:
        asyncio.run = original
