"""Keeps the other Python threads still, so that none of them is inside a native library."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

libc_holding_gil = ctypes.PyDLL(None, use_errno=True)

_HOLD_SECONDS = 0.05
_PATIENCE_SECONDS = 0.02
# A thread whose innermost frame is one of these is in a wait, or on its way in or out.
_WAITS = {
    "threading": ("wait", "join", "_wait_for_tstate_lock"),
    "selectors": ("select",),
    "socket": ("accept", "readinto"),
    "concurrent.futures.thread": ("_worker",),
    "multiprocessing.connection": ("_recv",),
}


@contextlib.contextmanager
def gil_kept() -> Iterator[None]:
    """No other thread asks for the GIL for a while, so none can begin a native call."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_HOLD_SECONDS)
    try:
        time.sleep(min(interval, _HOLD_SECONDS))  # Lets the requests that were made under the old interval run out.
        yield
    finally:
        sys.setswitchinterval(interval)


class Rest:
    """Waits briefly, inside `gil_kept`, for the native calls under way to end."""

    def __init__(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._look() and time.monotonic() < deadline:
            libc_holding_gil.usleep(500)

    def lasts(self) -> bool:
        """Whether every thread came to rest, and none has run since."""
        try:
            return self._began and all(time.clock_gettime_ns(clock) == used for clock, used in self._used.items())
        except OSError:  # One has ended.
            return False

    def _look(self) -> bool:
        others = sys._current_frames()
        del others[threading.get_ident()]
        frames = {time.pthread_getcpuclockid(ident): frame for ident, frame in others.items()}
        self._used = {clock: time.clock_gettime_ns(clock) for clock in frames}
        self._began = all(_is_asleep(clock, frame) for clock, frame in frames.items())
        return self.lasts()


def _is_asleep(clock: int, frame: FrameType) -> bool:
    """A clock that stands still proves nothing: the thread may be waiting for a processor."""
    thread_id = ~(clock >> 3)  # That is how Linux numbers a thread's clock.
    stat = libc_holding_gil.open(f"/proc/self/task/{thread_id}/stat".encode(), os.O_RDONLY)
    if stat == -1:  # Landlock hides it.
        return frame.f_code.co_name in _WAITS.get(frame.f_globals.get("__name__", ""), ())
    content = ctypes.create_string_buffer(64)
    libc_holding_gil.read(stat, content, ctypes.c_size_t(len(content)))
    libc_holding_gil.close(stat)
    return content.raw.rpartition(b") ")[2].startswith(b"S")
