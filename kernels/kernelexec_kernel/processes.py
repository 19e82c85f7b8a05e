"""Forking, finding and ending processes."""

from __future__ import annotations

import contextlib
import os
import signal
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from kernelexec_kernel.platforms import system

may_fork = system.CAN_FORK_A_WORKER
"""This is also False in a worker that has started cold."""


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
    if pid == 0:
        run_and_exit(main)
    system.note_child(pid)
    return pid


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


def reap() -> Iterator[tuple[int, int]]:
    """Reaps each child that has ended, and yields its pid and its wait status."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended


def exit_code(returncode: int) -> int:
    """Returns an exit code as a shell reports it: 128 + the signal for a killed process."""
    return returncode if returncode >= 0 else 128 - returncode


def in_session(leader: int) -> list[int]:
    """Returns the descendants of this process that `leader` started, apart from those that set up on their own."""
    found = []
    for pid in descendants(os.getpid()):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                found.append(pid)
    return found


def descendants(pid: int, is_spared: Callable[[int], bool] = lambda pid: False) -> list[int]:
    """Returns all processes below `pid`, parents first, without the subtrees of those that are spared."""
    found = [pid]
    for parent in found:
        found.extend(child for child in system.children(parent) if not is_spared(child))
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
