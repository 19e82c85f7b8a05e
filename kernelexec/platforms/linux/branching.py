"""Moves a copy of a snapshot into a branch's sandbox. The copy is untrusted, so the result is checked from outside."""

import os
import socket
from pathlib import Path

from kernelexec.background import offload
from kernelexec.errors import KernelStartError
from kernelexec.kernel import requests
from kernelexec.kernel.connection import START_SECONDS, Kernel
from kernelexec.platforms.exposure import INSIDE
from kernelexec.platforms.linux.guard import LinuxGuard
from kernelexec.platforms.linux.sampler import ProcSampler
from kernelexec.workspace.names import TEMPORARY_PATHS, WORKSPACE_PATHS
from kernelexec_kernel.platforms.linux.proc import has_capabilities
from kernelexec_kernel.platforms.process import FORMER_FRONT, ProcessRecord

_OWN_FOLDERS = [*WORKSPACE_PATHS, *TEMPORARY_PATHS, INSIDE["shm"], INSIDE["packages"]]


async def make_way(parent: LinuxGuard, snapshot: int) -> int:
    """Has a session move out of a snapshot's namespaces, from where it would see into that snapshot's branches.

    Returns the pid of the front that stays there. Raises `KernelStartError` if the session cannot move.
    """
    async with parent.making_way:
        answer = await parent.kernel.request(requests.MakeWay(snapshot), "", START_SECONDS)
        if answer.reply.former_front is None:
            raise KernelStartError("The parent cannot move out of the way of a branch")
        return await offload(_make_room, parent, answer.reply.former_front)


def _make_room(parent: LinuxGuard, place: int) -> int:
    listing = parent.sampler.listing()
    former = [each.pid for each in listing.other_fronts if each.name == FORMER_FRONT]
    parent.lift_task_limit([each for each in listing.frozen if each.parent in former])
    if place >= len(former):
        raise KernelStartError("The parent's former front has ended")
    return former[place]


async def move_snapshot(parent: LinuxGuard, snapshot: int, branch: Kernel, workspace: Path) -> None:
    """Makes a copy of one of the parent's snapshots the branch's Python worker, or raises `KernelStartError`."""
    one, other = socket.socketpair()
    with one, other:
        parent.kernel.tell(requests.Branch(snapshot), one)
        one.close()
        answer = await branch.request(requests.Adopt(_OWN_FOLDERS), "python", START_SECONDS, attached=other)
    if answer.failure or answer.reply.missing:
        raise KernelStartError("The snapshot did not move to the branch's sandbox")
    await offload(_verify, parent, branch, workspace)


def _verify(parent: LinuxGuard, branch: Kernel, workspace: Path) -> None:
    outer, inner = parent.sampler, ProcSampler(branch.pid).listing()
    left_behind, arrived = outer.listing(), inner.running + inner.frozen
    # Entering a user namespace gives capabilities there, and each copy has to have dropped them.
    suspects = [each for each in (*left_behind.running, *left_behind.frozen, *arrived) if has_capabilities(each.path)]
    privileged = [each for each in suspects if not _is_entering_another(each, branch)]
    outer.kill(privileged)
    if privileged or len(arrived) != 1:
        raise KernelStartError("The snapshot did not move to the branch's sandbox as it should")
    (worker,) = arrived
    has_own_users = os.path.samefile(f"/proc/{worker.path}/ns/user", f"/proc/{branch.pid}/ns/user")
    if not (has_own_users and os.path.samefile(f"/proc/{worker.path}/root{INSIDE['workspace']}", workspace)):
        raise KernelStartError("The snapshot is not in the branch's namespaces")
    parent.limit_tasks(arrived)


def _is_entering_another(process: ProcessRecord, branch: Kernel) -> bool:
    """Tells whether a process is on its way to a sibling of `branch`, whose own check will see to it."""
    try:
        return not os.path.samefile(f"/proc/{process.path}/ns/user", f"/proc/{branch.pid}/ns/user")
    except OSError:  # Linux gives the same error for one that has just ended as for one that hides.
        return not has_capabilities(process.path)
