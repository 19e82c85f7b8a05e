"""Forking, finding and ending processes. Off Linux there is no /proc, so `tracking` finds them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from kernelexec_kernel.platforms.portable.tracking import Tracker

IS_LINUX = sys.platform == "linux"

_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_CAPABILITIES = re.compile(rb"^Cap(?:Inh|Prm|Eff):\s+0*[1-9a-f]", re.MULTILINE)

may_fork = True
"""This is False in a worker that has imported its libraries itself. On macOS, some of those crash in a fork."""

libc = ctypes.CDLL(None, use_errno=True)


def prctl(option: int, *arguments: int) -> None:
    padded = [ctypes.c_ulong(argument) for argument in (*arguments, 0, 0, 0, 0)[:4]]
    if libc.prctl(option, *padded) == -1:
        raise OSError(ctypes.get_errno(), f"prctl({option}): {os.strerror(ctypes.get_errno())}")


def set_name(name: str) -> None:
    """Names this process for `ps` and `top`."""
    if IS_LINUX:
        libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def set_dumpable(is_dumpable: bool) -> None:
    """Says whether the user's other processes may look into this one, through /proc or otherwise."""
    prctl(_PR_SET_DUMPABLE, is_dumpable)


def return_free_memory() -> None:
    """Returns free memory to the system. glibc keeps what a drawing has freed, and an idle session would hold it."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def adopt_orphans(mark: str | None = None) -> None:
    """Keeps daemons among this process's descendants, where they can be found and ended.

    Off Linux they cannot be adopted, and are known by a `mark` in their environment.
    """
    if IS_LINUX:
        with contextlib.suppress(OSError):  # gVisor may lack it.
            prctl(_PR_SET_CHILD_SUBREAPER, 1)
    else:
        _tracker(os.getpid()).mark = mark


def watch_children() -> int:
    """Returns a descriptor that becomes readable when a child ends."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reader


def unwatch_children() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def spawn(main: Callable[[], object]) -> int:
    """Runs `main` in a forked child that never returns into its parent's code."""
    with warnings.catch_warnings():
        # The only other threads are native pools, whose libraries handle a fork themselves.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid and _tracker.cache_info().currsize:
        _tracker(os.getpid()).expect_session(pid)
    return pid or run_and_exit(main)


@functools.lru_cache(maxsize=1)
def _tracker(own_pid: int) -> Tracker:
    from kernelexec_kernel.platforms.portable.tracking import Tracker

    return Tracker(own_pid)


def run_and_exit(main: Callable[[], object]) -> NoReturn:
    code = 1
    try:
        main()
        code = 0
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(code)


def close_descriptors_except(keep: Iterable[int]) -> None:
    start = 3
    for descriptor in sorted(keep):
        if descriptor >= start:
            os.closerange(start, descriptor)
            start = descriptor + 1
    # One call on current systems; elsewhere a loop, which a huge limit would make endless.
    os.closerange(start, min(os.sysconf("SC_OPEN_MAX"), 2**20))


def exit_code(wait_status: int) -> int:
    """Returns an exit code as a shell reports it: 128 + the signal for a killed process."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def read_proc(path: str) -> bytes:
    """Returns a file under /proc, or nothing if its process has gone or is hidden."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def list_proc(path: str) -> list[str]:
    """Returns the numbered entries of a folder under /proc, or none if its process has gone or is hidden."""
    try:
        return [name for name in os.listdir(f"/proc/{path}") if name.isdigit()]
    except OSError:
        return []


def has_capabilities(folder: str) -> bool:
    """Tells whether the process with this folder in /proc has any capability."""
    return _CAPABILITIES.search(read_proc(f"{folder}/status")) is not None


def children(pid: int) -> list[int]:
    if not IS_LINUX:
        return [process.pid for process, parent in _tracker(os.getpid()).scan().items() if parent == pid]
    if _KERNEL_LISTS_CHILDREN:
        listings = (read_proc(f"{pid}/task/{thread}/children") for thread in list_proc(f"{pid}/task"))
        return [int(child) for listing in listings for child in listing.split()]
    parent = [str(pid).encode()]
    return [int(name) for name in list_proc("") if read_proc(f"{name}/stat").rpartition(b")")[2].split()[1:2] == parent]


def thread_count() -> int:
    """Counts this process's threads, native ones included."""
    return len(list_proc("self/task"))


def has_children() -> bool:
    if sys.platform != "linux":
        raise OSError("this needs Linux")
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def in_session(leader: int) -> list[int]:
    """Returns the descendants of this process that `leader` started, apart from those that set up on their own."""
    found = []
    for pid in descendants(os.getpid()):
        with contextlib.suppress(OSError):
            found += [pid] * (os.getsid(pid) == leader)
    return found


def descendants(pid: int, is_spared: Callable[[int], bool] = lambda pid: False) -> list[int]:
    """Returns all processes below `pid`, parents first, without the subtrees of those that are spared."""
    found = [pid]
    for parent in found:
        found.extend(child for child in children(parent) if not is_spared(child))
    return found[1:]


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        while True:
            try:
                os.kill(pid, number)
            except InterruptedError:  # Under Landlock it waits for the supervisor, and a signal can cut that short.
                continue
            except (ProcessLookupError, PermissionError):
                pass
            break


def end_descendants() -> None:
    """Kills and reaps everything below this process, including what is forked meanwhile."""
    while pids := descendants(os.getpid()):
        send_signal(pids, signal.SIGKILL)
        try:
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
