"""Moves the worker to a nested sandbox, so that the snapshots that it leaves behind can have branches.

Only a new process can be in another PID namespace, so a copy takes the worker's place. Unlike a snapshot, it keeps
every descriptor. A worker that would lose anything on the way stays where it is.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import random
import signal
import sys
import threading
from typing import Any

from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.linux import syscalls
from kernelexec_kernel.wire import Channel
from kernelexec_kernel.workers.python import forking, library
from kernelexec_kernel.workers.python.introspection import package_of
from kernelexec_kernel.workers.python.link import link
from kernelexec_kernel.workers.python.snapshots import branching, descriptors, frozen, runtimes

_JOIN_SECONDS = 2
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


def move(shell: Any) -> None:
    """Sends the front a last snapshot and the way to a copy, or neither. The copy raises `Thawed` once it has moved."""
    sockets: list[int] = []
    try:
        if _can_move(shell):
            sockets.append(frozen.freeze(shell)[0])
            sockets.append(_start_copy(closing=sockets[0]))
    except Exception:
        _close_all(sockets)
    link.send({"type": "moving"}, sockets)
    _close_all(sockets)


def _close_all(sockets: list[int]) -> None:
    while sockets:
        os.close(sockets.pop())


def _can_move(shell: Any) -> bool:
    if syscalls.has_children():
        return False
    _stop_script_loop(shell)
    helpers = sum(package_of(type(each)) in library.known.helper_threads for each in threading.enumerate())
    return not (
        len(sys._current_frames()) > 1 + helpers
        or any(signal.getitimer(each)[0] for each in _TIMERS)
        or library.are_unfit_for_forks()
        or runtimes.have_own_threads()
    )


def _stop_script_loop(shell: Any) -> None:
    """Ends the thread that `%%bash` and its kin leave behind. The next of them starts another."""
    scripts = shell.magics_manager.registry.get("ScriptMagics")
    if not (loop := getattr(scripts, "event_loop", None)):
        return
    threads = [each for each in threading.enumerate() if getattr(each, "_target", None) == loop.run_forever]
    scripts.event_loop = None
    loop.call_soon_threadsafe(loop.stop)
    for thread in threads:
        thread.join(_JOIN_SECONDS)
    loop.close()


def _start_copy(closing: int) -> int:
    """Returns the socket on which a copy of this process waits to be let in."""
    directory, random_state = os.getcwd(), random.getstate()
    runtimes.pause_openmp()
    pause = library.pause()
    try:
        if not pause.is_complete:
            raise OSError("a library's threads cannot be stopped")
        held = descriptors.survey(sparing=(closing, *link.descriptors()))
        ours, theirs = _socket.socketpair()
        with contextlib.closing(ours), contextlib.closing(theirs):
            if frozen.clone_by_fork() == 0:
                os.close(closing)
                ours.close()
                front = Channel.on(theirs.detach())
                _arrive(front, held, directory)
                random.setstate(random_state)  # A fork reseeds it.
                raise frozen.Thawed(front, lambda _: {})
            theirs.close()
            ours.setblocking(True)  # Whatever default timeout a cell has set.
            if not ours.recv(1):
                raise OSError("the copy of the worker has ended")
            return ours.detach()
    finally:
        pause.resume()


def _arrive(front: Channel, held: list[descriptors.Descriptor], directory: str) -> None:
    """Returns in the new sandbox, once the worker that this is a copy of has ended. Otherwise this process ends."""
    try:
        system.set_name("kx-snapshot")
        link.disconnect()
        if forking.is_unfit():
            os._exit(0)
        front.socket.send(b".")
        branching.enter(front)
        os.chdir(directory)
        descriptors.reopen_folders(held)
        front.send({"type": "thawed", "pid": os.getpid()})
        front.receive()
        system.set_name("kx-worker")
        descriptors.take_locks(held)
        main_thread: Any = threading.main_thread()
        main_thread._native_id = os.getpid()
    except BaseException:
        os._exit(0)
