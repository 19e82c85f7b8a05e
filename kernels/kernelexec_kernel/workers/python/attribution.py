"""Which cell the running code belongs to, so that an earlier cell's threads cannot pollute this one's output.

`compat/standard_library.py` passes the owner on to new threads and to the tasks of thread pools.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any

_owner: contextvars.ContextVar[object] = contextvars.ContextVar("cell")
_running: object = None
_is_last = False


def begin_cell(*, is_last: bool = False) -> None:
    """A program's last cell takes the output of every thread, which no later result could report."""
    global _running, _is_last
    _running, _is_last = object(), is_last
    _owner.set(_running)


def end_cell() -> None:
    global _running
    _running = None


def in_running_cell() -> bool:
    return _running is not None and (_is_last or current_owner() is _running)


def current_owner() -> object:
    # A native thread that calls back into Python has no owner, and most likely works for the running cell.
    return _owner.get(None) or getattr(threading.current_thread(), "_kernelexec_cell", None) or _running


def run_for(owner: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _owner.set(owner)
    try:
        return function(*args, **kwargs)
    finally:
        _owner.reset(token)
