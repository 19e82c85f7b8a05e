"""A container's first process. It joins the kernel's link to standard input and output, and ends when either does."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable

from kernelexec_kernel import keeper, processes, workers
from kernelexec_kernel.container.memory import KillCounter, SnapshotTrimmer, be_killed_first
from kernelexec_kernel.front import Front
from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.linux import syscalls
from kernelexec_kernel.sandbox.confinement import set_resource_limits
from kernelexec_kernel.sandbox.namespaces import NEW_USERS, map_ids
from kernelexec_kernel.wire import READ_BYTES, Message, encode

_LOOK_SECONDS, _DOZE_SECONDS, _DOZE_AFTER_SECONDS = 0.01, 0.1, 2


def main(argument: str) -> None:
    plan: Message = json.loads(argument)
    if plan["leave_root"]:
        _leave_root()
    set_resource_limits(plan)
    system.adopt_orphans()
    ours, theirs = socket.socketpair()
    processes.spawn(lambda: _become_keeper(ours, theirs, plan["worker"]))
    theirs.close()
    system.set_name("kx-init")
    syscalls.set_dumpable(False)  # So that no cell can hold the lifeline open through /proc.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        _relay(ours, SnapshotTrimmer(plan["memory"] or float("inf"), plan["snapshot_memory"] or float("inf")))
    finally:
        processes.end_descendants()
    os._exit(0)


def _become_keeper(other_end: socket.socket, link: socket.socket, worker: str) -> None:
    other_end.close()
    os.dup2(2, 1)  # What an import prints is not for the link.
    gc.disable()
    workers.prepare(worker)
    gc.freeze()
    keeper.main(link.detach(), lambda host, settings: Front(host, settings, be_killed_first, KillCounter().report))


def _relay(kernel: socket.socket, trimmer: SnapshotTrimmer) -> None:
    ended, end = os.pipe()
    signal.signal(signal.SIGTERM, lambda *_: os.write(end, b"."))
    active_at = time.monotonic()

    def pump(source: int, target: int) -> None:
        nonlocal active_at
        with contextlib.suppress(OSError), open(target, "wb", closefd=False) as output:
            while data := os.read(source, READ_BYTES):
                output.write(data)
                output.flush()
                active_at = time.monotonic()
        os.write(end, b".")

    os.write(1, encode({"type": "listening"}))
    _in_thread(lambda: pump(0, kernel.fileno()))
    _in_thread(lambda: pump(kernel.fileno(), 1))
    events = select.poll()
    events.register(ended, select.POLLIN)
    events.register(0, select.POLLRDHUP)  # A kernel that has stopped reading would hide the end from the pump.
    while not events.poll(
        1000 * (_LOOK_SECONDS if time.monotonic() < active_at + _DOZE_AFTER_SECONDS else _DOZE_SECONDS)
    ):
        if trimmer.look():
            active_at = time.monotonic()


def _in_thread(main: Callable[[], None]) -> None:
    threading.Thread(target=main, daemon=True).start()


def _leave_root() -> None:
    """Gives up being root.

    Where the engine refuses a user namespace, the id stays 0. The capabilities go either way.
    """
    if syscalls.libc.unshare(NEW_USERS) == 0:
        map_ids(0, 0)
    syscalls.drop_capabilities()
