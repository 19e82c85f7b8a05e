"""Namespaces that are nested in those of a snapshot, so that a copy of it can enter them.

A process sees into all the namespaces below its own, so no cell may run above a branch. Before a session gets one, it
moves on to a nested sandbox with a new front, and leaves only its snapshots and its former front behind. The branch is
then built beside it.

All of a PID namespace ends with its first process. So a keeper leaves its former fronts alive for as long as a branch
holds a lease, which is the writing end of the pipe that is that keeper's standard input.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelexec_kernel import processes
from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.linux import proc, syscalls
from kernelexec_kernel.sandbox import namespaces
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers.python.forking import clone_as_sibling

_PID_MAX = Path("/proc/sys/kernel/pid_max")
# What a front tells its keeper about a successor.
_WANTED, _TOOK_OVER, _GIVEN_UP = b"?", b"+", b"-"


class NestedFront(NamedTuple):
    pid: int
    own_pids: int
    """This is a descriptor of its PID namespace."""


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


def join(parent: Message) -> None:
    """Takes a lease on the parent's keeper for good, and joins the namespaces of one of its former fronts."""
    most_pids = _PID_MAX.read_text()
    os.open(f"/proc/{parent['keeper']}/fd/0", os.O_WRONLY | os.O_NONBLOCK)
    for descriptor in [os.open(f"/proc/{parent['front']}/ns/{name}", os.O_RDONLY) for name in ("user", "pid")]:
        enter(descriptor)
    if namespaces.LINUX_VERSION >= (6, 14):
        _run_unseen(lambda: _PID_MAX.write_text(most_pids))  # All the processes that are nested here have ids here too.


def spawn_nested(
    main: Callable[[], object], others: int, to_keeper: socket.socket, from_front: socket.socket
) -> NestedFront:
    """Runs `main` as the first process of new user and PID namespaces, and `others`, inside this keeper's."""
    syscalls.set_dumpable(True)
    namespaces.enter_users(others)

    def start_front() -> None:
        syscalls.call("unshare", namespaces.NEW_PIDS)  # Only a process inside the outer one may do this.
        if clone_as_sibling() == 0:
            with open("/proc/self/ns/pid", "rb") as own_pids:
                socket.send_fds(to_keeper, [b"."], [own_pids.fileno()])
            processes.run_and_exit(main)

    _run_unseen(start_front)
    to_keeper.close()
    own_pids = socket.recv_fds(from_front, 1, 1)[1]
    if not own_pids:
        raise OSError("the sandbox's first process could not be started")
    return NestedFront(system.children(os.getpid())[-1], own_pids[0])


def enter(namespace: int) -> None:
    """Enters the namespace that a descriptor stands for, and closes that."""
    syscalls.call("setns", namespace, 0)
    os.close(namespace)


def _run_unseen(work: Callable[[], object]) -> None:
    """Runs `work` in a child. It is among a sandbox's processes and has the host's files, so none may look into it."""
    syscalls.set_dumpable(False)
    try:
        os.waitpid(processes.spawn(work), 0)
    finally:
        syscalls.set_dumpable(True)


class Fronts:
    """A keeper's fronts: the present one, and those that the session has left behind."""

    def __init__(self, first: int) -> None:
        self.present = first
        self.former: list[int] = []
        self._successor: NestedFront | None = None

    def answer(self, requests: socket.socket, spawn_successor: Callable[[int], NestedFront]) -> None:
        """Takes the present front's next word. `spawn_successor` is given the socket that leads to that front."""
        word, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
        successor, self._successor = self._successor, None
        if successor and word == _TOOK_OVER:
            enter(successor.own_pids)
            self.former.append(self.present)
            self.present = successor.pid
        elif successor:
            os.close(successor.own_pids)
            processes.send_signal({successor.pid} & set(system.children(os.getpid())), signal.SIGKILL)
        for predecessor in descriptors:
            with contextlib.suppress(OSError):  # Namespaces nest no deeper. The front sees its socket close.
                self._successor = spawn_successor(predecessor)
            os.close(predecessor)
        if word != _WANTED:
            syscalls.drop_capabilities()


class SandboxDoors:
    """A front's ways into and out of its sandbox. The front makes this before its filter forbids that."""

    def __init__(self, keeper: socket.socket) -> None:
        self._keeper = keeper
        self._front = syscalls.call("pidfd_open", os.getpid(), 0)

    def admit(self, newcomer: Channel, *, is_from_parent: bool) -> int:
        """Lets the process at the other end of `newcomer` in, and returns its pid."""
        kinds = namespaces.ALL if is_from_parent else namespaces.ALL_BUT_NETWORK
        syscalls.set_dumpable(True)  # `setns` needs this, so the pidfd is of no use afterwards.
        try:
            newcomer.send({"type": "enter", "namespaces": kinds}, [self._front])
            pid: int = newcomer.receive()["pid"]
        finally:
            syscalls.set_dumpable(False)
            # Entering a user namespace gives capabilities there, which the newcomer has to have dropped.
            privileged = [each for each in proc.numbers_in("") if proc.has_capabilities(each)]
            processes.send_signal(privileged, signal.SIGKILL)
        if privileged:
            raise OSError("the newcomer has kept its capabilities")
        return pid

    @contextlib.contextmanager
    def successor(self) -> Iterator[Channel]:
        """Yields the way to a new front in a nested sandbox. Unless the block fails, the session is then that one's."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._keeper, [_WANTED], [theirs.fileno()])
        try:
            yield Channel(ours)
        except BaseException:
            ours.close()
            self._keeper.send(_GIVEN_UP)
            raise
        self._keeper.send(_TOOK_OVER)
