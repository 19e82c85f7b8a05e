"""What a front needs to hand its session to a successor in a nested sandbox. `sandbox/nesting.py` says why it does."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import NoReturn, Protocol

from kernelexec_kernel import processes
from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.linux import proc, syscalls
from kernelexec_kernel.platforms.process import AUTOSAVER, SNAPSHOT
from kernelexec_kernel.wire import Channel


class FrontDoors(Protocol):
    def admit(self, newcomer: Channel, *, is_from_parent: bool) -> int: ...
    def successor(self) -> contextlib.AbstractContextManager[Channel]: ...


def has_other_processes(worker: int | None) -> bool:
    """Tells whether anything but `worker` runs below this front. It could not move, and would see into branches."""
    return any(_is_running(pid) for pid in processes.descendants(os.getpid()) if pid != worker)


def _is_running(pid: int) -> bool:
    lines = proc.read(f"{pid}/status").splitlines()
    status = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    if not status or status[b"Name"] in (SNAPSHOT, AUTOSAVER):
        return False
    is_killed = int(status[b"ShdPnd"], 16) & 1 << signal.SIGKILL - 1
    has_ended = status[b"State"].startswith((b"Z", b"X")) and int(status[b"Threads"]) <= 1
    return not (is_killed or has_ended)


def become_former() -> None:
    """Marks this front as one that the session has left. A branch's keeper has to be able to open its namespaces."""
    system.set_name("kx-former")
    syscalls.set_dumpable(True)


def only_reap() -> NoReturn:
    """Lets go of everything, and stays for the sake of the namespaces that are nested in this process's."""
    processes.unwatch_children()
    processes.close_descriptors_except([])
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    while True:
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        signal.sigwait([signal.SIGCHLD])
