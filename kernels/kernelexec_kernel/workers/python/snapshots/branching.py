"""Moves a copy of a process into a nested sandbox."""

from __future__ import annotations

import os
import time

from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.linux import syscalls
from kernelexec_kernel.wire import Channel
from kernelexec_kernel.workers.python import forking
from kernelexec_kernel.workers.python.snapshots import mappings

_FRONT = 1


def enter(front: Channel) -> None:
    """Returns in a new process, which is a child of `front` in its sandbox. This process ends."""
    request, entrance = front.receive(), front.descriptors.popleft()
    syscalls.call("setns", entrance, request["namespaces"])
    os.close(entrance)
    syscalls.drop_capabilities()
    # Only a child is in the new PID namespace, and only its orphan goes to the first process there.
    if forking.clone_as_sibling() != 0 or forking.fork() != 0:
        os._exit(0)
    os.setsid()
    while os.getppid() != _FRONT:
        time.sleep(0.0005)


def become_branch(front: Channel) -> list[mappings.Mapping]:
    """Enters a branch's sandbox as its worker. Returns the mappings that still lead to the parent."""
    memory_map = mappings.read_map()
    enter(front)
    system.set_name("kx-worker")
    front.send({"type": "thawed", "pid": os.getpid()})
    return mappings.of_parent(memory_map, front.receive()["folders"])
