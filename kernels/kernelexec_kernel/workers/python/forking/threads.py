"""Keeps the other Python threads still, so that none of them is inside a native library."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from kernelexec_kernel import syscalls

libc_holding_gil = ctypes.PyDLL(None, use_errno=True)

_FUTEX = syscalls.number("futex") if syscalls.MACHINE in syscalls.MACHINES else None
_HOLD_SECONDS = 0.05
_PATIENCE_SECONDS = 0.02
# A thread whose innermost frame is in one of these is between jobs, except in the functions that call a job.
_PLUMBING = {"threading", "concurrent", "multiprocessing", "queue", "selectors", "socket", "asyncio"}
_JOB_CALLERS = {"run", "_run", "worker", "mapstar", "starmapstar"}


class _Thread(NamedTuple):
    is_asleep: bool
    is_waiting: bool
    """For something other than the GIL, which it could want in the middle of anything."""


class Standstill:
    """The other Python threads, as they are now."""

    def __init__(self) -> None:
        own = threading.get_ident()
        native_ids = {thread.ident: thread.native_id for thread in threading.enumerate() if thread.ident != own}
        # The clocks come first, so that whatever a thread does from here on shows.
        used = {clock: _cpu_seconds(clock) for clock in map(_clock, filter(None, native_ids.values()))}
        self._used = {clock: seconds for clock, seconds in used.items() if seconds is not None}
        frames = sys._current_frames()
        del frames[own]
        self._threads = [_describe(native_ids.get(ident), frame) for ident, frame in frames.items()]

    def is_complete(self) -> bool:
        """Whether each is asleep, and has not run since."""
        try:
            return all(each.is_asleep for each in self._threads) and next(self.whether_it_lasts())
        except OSError:
            return False

    def whether_it_lasts(self) -> Iterator[bool]:
        """One answer, found when it is asked for and without bytecode. Raises OSError if a thread has ended."""
        readings = map(list, [map(time.clock_gettime, self._used)])
        return map(operator.eq, readings, [list(self._used.values())])

    def has_interrupted_work(self) -> bool:
        return not all(each.is_waiting for each in self._threads)


@contextlib.contextmanager
def standstill() -> Iterator[Standstill]:
    """Keeps the GIL, so that no thread can begin a native call, and waits briefly for those under way to end."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_HOLD_SECONDS)
    try:
        time.sleep(min(interval, _HOLD_SECONDS))  # Lets the requests that were made under the old interval run out.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (still := Standstill()).is_complete() and time.monotonic() < deadline:
            libc_holding_gil.usleep(500)
        yield still
    finally:
        sys.setswitchinterval(interval)


def threads_are_at_work() -> bool:
    if len(sys._current_frames()) == 1:
        return False
    with standstill() as still:
        return still.has_interrupted_work()


def _clock(native_id: int) -> int:
    """What pthread_getcpuclockid(3) gives, which would crash if the thread had gone."""
    return ~native_id << 3 | 6


def _cpu_seconds(clock: int) -> float | None:
    try:
        return time.clock_gettime(clock)
    except OSError:
        return None


def _describe(native_id: int | None, frame: FrameType) -> _Thread:
    """Asks Linux, since a clock that stands still is no proof: its thread may be waiting for a processor."""
    if native_id is None:  # It was started without `threading`.
        return _Thread(is_asleep=False, is_waiting=False)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in _PLUMBING and frame.f_code.co_name not in _JOB_CALLERS:
        return _Thread(is_asleep=True, is_waiting=True)
    is_asleep = _read(native_id, "stat").rpartition(b") ")[2].startswith(b"S")
    call = _read(native_id, "syscall").partition(b" ")[0]
    return _Thread(is_asleep, is_waiting=is_asleep and call.isdigit() and int(call) != _FUTEX)


def _read(native_id: int, name: str) -> bytes:
    """The start of a thread's file in /proc, or nothing under Landlock. Python's `open` would let go of the GIL."""
    file = libc_holding_gil.open(f"/proc/self/task/{native_id}/{name}".encode(), os.O_RDONLY)
    if file == -1:
        return b""
    content = ctypes.create_string_buffer(64)
    libc_holding_gil.read(file, content, ctypes.c_size_t(len(content)))
    libc_holding_gil.close(file)
    return content.raw
