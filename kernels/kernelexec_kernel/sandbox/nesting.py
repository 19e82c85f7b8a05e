"""A branch's namespaces, which are nested in its parent's so that a copy of the parent's snapshot can enter them.

All of a PID namespace ends with its first process. So a parent's keeper leaves its front alive for as long as a branch
holds a lease, which is the writing end of the pipe that is that keeper's standard input.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from kernelexec_kernel import processes, syscalls
from kernelexec_kernel.sandbox import namespaces
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers.python.forking import clone_as_sibling

_PID_MAX = Path("/proc/sys/kernel/pid_max")


def offer_leases() -> None:
    """Makes this keeper's standard input a pipe with no writer."""
    reader, writer = os.pipe()
    os.dup2(reader, 0)
    os.close(reader)
    os.close(writer)


def is_leased() -> bool:
    """Tells whether a branch holds a lease on this keeper."""
    return not select.select([0], [], [], 0)[0]


def wait_for_leases() -> None:
    """Returns once no branch holds a lease on this keeper."""
    os.read(0, 1)


def spawn_inside(
    parent: Message, main: Callable[[], object], to_keeper: socket.socket, from_front: socket.socket
) -> int:
    """Runs `main` as the first process of new user and PID namespaces inside the parent's. Returns its pid."""
    folder, most_pids = f"/proc/{parent['keeper']}", _PID_MAX.read_text()
    lease = os.open(f"{folder}/fd/0", os.O_WRONLY | os.O_NONBLOCK)
    for descriptor in [os.open(f"{folder}/ns/{name}", os.O_RDONLY) for name in ("user", "pid_for_children")]:
        _enter(descriptor)
    if parent["is_first_branch"] and namespaces.LINUX_VERSION >= (6, 14):
        _run_unseen(lambda: _PID_MAX.write_text(most_pids))  # A branch's processes have ids in its parent's too.
    processes.set_dumpable(True)
    namespaces.enter_users()

    def start_front() -> None:
        os.close(lease)
        syscalls.call("unshare", namespaces.NEW_PIDS)  # Only a process inside the parent's may do this.
        if clone_as_sibling() == 0:
            processes.run_and_exit(main)

    _run_unseen(start_front)
    to_keeper.close()
    own_pids = socket.recv_fds(from_front, 1, 1)[1]
    if not own_pids:
        raise OSError("the branch's first process could not be started")
    _enter(own_pids[0])  # This is where a branch of this branch will look for it.
    return processes.children(os.getpid())[0]


def _enter(namespace: int) -> None:
    syscalls.call("setns", namespace, 0)
    os.close(namespace)


def _run_unseen(work: Callable[[], object]) -> None:
    """Runs `work` in a child. It is among the parent's processes and has the host's files, so none may look into it."""
    processes.set_dumpable(False)
    os.waitpid(processes.spawn(work), 0)
    processes.set_dumpable(True)


class Entrance:
    """Lets a process into a branch's sandbox, once. The front makes this before its filter forbids that."""

    def __init__(self, keeper: socket.socket) -> None:
        pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
        socket.send_fds(keeper, [b"."], [pids])
        os.close(pids)
        self._front = syscalls.call("pidfd_open", os.getpid(), 0)

    @contextlib.contextmanager
    def opened_to(self, channel: Channel) -> Iterator[None]:
        """Lets the process at the other end of `channel` enter, during the block."""
        processes.set_dumpable(True)  # `setns` needs this, so the pidfd is of no use afterwards.
        try:
            channel.send({"type": "enter", "namespaces": namespaces.ALL}, [self._front])
            yield
        finally:
            processes.set_dumpable(False)
            os.close(self._front)
