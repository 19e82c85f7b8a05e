"""Forks a worker without hanging it, whatever its cells' threads are doing. This works only on Linux."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import itertools
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from kernelexec_kernel.platforms.linux import proc, syscalls
from kernelexec_kernel.platforms.linux.syscalls import libc
from kernelexec_kernel.workers.python import library

_RTLD_DI_LINKMAP = 2
libc_holding_gil = ctypes.PyDLL(None, use_errno=True)

_FUTEX = syscalls.number("futex") if syscalls.MACHINE in syscalls.MACHINES else None
_HOLD_SECONDS = 0.05
_PATIENCE_SECONDS = 0.02
# A thread whose innermost frame is in one of these is between jobs, except in the functions that call a job.
_PLUMBING = {"threading", "concurrent", "multiprocessing", "queue", "selectors", "socket", "asyncio"}
_JOB_CALLERS = {"run", "_run", "worker", "mapstar", "starmapstar"}
_PR_GET_TID_ADDRESS = 40
_CLONE_PARENT, _CLONE_CHILD_CLEARTID, _CLONE_CHILD_SETTID = 0x8000, 0x200000, 0x1000000
_MOST_ATTEMPTS = 3

_has_lost_pools = False
_has_lost_locks = False


class _ListLink(ctypes.Structure):
    _fields_ = (
        ("base", ctypes.c_void_p),
        ("path", ctypes.c_char_p),
        ("dynamic_section", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def loaded_libraries(name: str) -> list[Any]:
    """Returns the loaded shared libraries with `name` in their file's name."""
    return _search(name, len(sys.modules))


@functools.lru_cache(maxsize=4)
def _search(name: str, module_count: int) -> list[Any]:
    """Searches for libraries. They arrive with modules, so the result is cached until there are new ones."""
    # Not `dl_iterate_phdr`: its callback would wait for the GIL under a lock that another thread's import needs.
    first = ctypes.c_void_p()
    libc.dlinfo(ctypes.c_void_p(libc._handle), _RTLD_DI_LINKMAP, ctypes.byref(first))
    paths, address = [], first.value
    while address:
        link = _ListLink.from_address(address)
        paths.append(os.fsdecode(link.path or b""))
        address = link.next
    return [ctypes.CDLL(path) for path in paths if name in os.path.basename(path)]


class _Thread(NamedTuple):
    is_asleep: bool
    is_waiting: bool
    """This is true if the thread waits for something other than the GIL, which it could want in the middle of
    anything.
    """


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
        """Tells whether each of the other threads is asleep, and has not run since."""
        try:
            return all(each.is_asleep for each in self._threads) and next(self.whether_it_lasts())
        except OSError:
            return False

    def whether_it_lasts(self) -> Iterator[bool]:
        """Returns an iterator that checks the threads when asked, without bytecode.

        It raises OSError if one has ended.
        """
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


def native_thread_times() -> dict[int, float | None]:
    """Returns the CPU time that each thread but the main one has used."""
    return {each: _cpu_seconds(_clock(each)) for each in map(int, os.listdir("/proc/self/task")) if each != os.getpid()}


def _clock(native_id: int) -> int:
    """Returns a thread's CPU clock, as pthread_getcpuclockid(3) does. That would crash if the thread had gone."""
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
    thread = proc.parse_stat(_read(native_id, "stat"))
    is_asleep = thread is not None and thread.state == b"S"
    call = _read(native_id, "syscall").partition(b" ")[0]
    return _Thread(is_asleep, is_waiting=is_asleep and call.isdigit() and int(call) != _FUTEX)


def _read(native_id: int, name: str) -> bytes:
    """Reads a thread's file in /proc, or nothing under Landlock. Python's `open` would release the GIL."""
    file = libc_holding_gil.open(f"/proc/self/task/{native_id}/{name}".encode(), os.O_RDONLY)
    if file == -1:
        return b""
    content = ctypes.create_string_buffer(2048)
    libc_holding_gil.read(file, content, ctypes.c_size_t(len(content)))
    libc_holding_gil.close(file)
    return content.value


def is_unfit() -> bool:
    """Tells whether this is a copy whose libraries may wait for threads that it lacks.

    It can only save its variables.
    """
    return _has_lost_pools or _has_lost_locks


def fork() -> int:
    """Forks this process. Python's own hooks run only where there are Python threads to clear up after."""
    global _has_lost_pools, _has_lost_locks
    if len(sys._current_frames()) == 1:
        return _checked(_native_call(bare=_has_lost_pools)())
    has_blas, attempts, pid = bool(loaded_libraries("openblas")), 0, None
    while pid is None:
        attempts += 1
        with standstill() as still:
            bare = has_blas and (attempts > _MOST_ATTEMPTS or not still.is_complete())
            condition = still.whether_it_lasts() if has_blas and not bare else [True]
            pid = _between_hooks(_native_call(bare=bare), condition)
    if pid == 0:
        _has_lost_pools, _has_lost_locks = bare, still.has_interrupted_work()
        for module, forks in library.in_use(library.known.forks):
            forks.free_locks(module)
    return pid


def clone_as_sibling() -> int | None:
    """Clones a process with one thread, at a third of a fork's cost. Returns None if this machine does not allow it."""
    arguments = _clone_arguments(_CLONE_PARENT)
    return _checked(libc_holding_gil.syscall(*arguments)) if arguments else None


def _native_call(*, bare: bool) -> Callable[[], int]:
    if not bare:
        return libc_holding_gil.fork
    arguments = _clone_arguments(0)
    if not arguments:
        raise OSError(errno.EBUSY, "another thread may be using BLAS, which a fork would hang")
    return functools.partial(libc_holding_gil.syscall, *arguments)


def _between_hooks(native_call: Callable[[], int], condition: Iterable[bool]) -> int | None:
    """Runs a native fork between the hooks that `os.fork` runs. Returns None if the condition fails at the last moment.

    The steps are chained in C. Any bytecode among them could hand the GIL to another thread, which in the original
    might then enter BLAS, and in the copy does not exist.
    """
    python, run = ctypes.pythonapi, operator.methodcaller("__call__")
    calls = itertools.chain([python.PyOS_BeforeFork], itertools.compress([native_call], condition))
    pid, same_pid = itertools.tee(itertools.islice(map(run, calls), 1, None))
    afterwards = map({0: python.PyOS_AfterFork_Child}.get, same_pid, [python.PyOS_AfterFork_Parent])
    try:
        next(map(run, afterwards))
    except (StopIteration, OSError):
        python.PyOS_AfterFork_Parent()
        return None
    return _checked(next(pid))


def _checked(pid: int) -> int:
    if pid == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


@functools.cache
def _clone_arguments(flags: int) -> tuple[ctypes.c_long, ...] | None:
    address = ctypes.c_void_p()
    if syscalls.MACHINE not in syscalls.MACHINES or libc_holding_gil.prctl(_PR_GET_TID_ADDRESS, ctypes.byref(address)):
        return None
    if not address.value or ctypes.c_int.from_address(address.value).value != os.getpid():
        return None
    flags |= _CLONE_CHILD_CLEARTID | _CLONE_CHILD_SETTID | signal.SIGCHLD
    # The C library keeps the thread's id there. Architectures differ on which of the last two arguments names it.
    return tuple(map(ctypes.c_long, (syscalls.number("clone") or 0, flags, 0, 0, address.value, address.value)))
