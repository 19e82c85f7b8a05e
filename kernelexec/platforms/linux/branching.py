"""Moves a copy of a snapshot into a branch's sandbox. The copy is untrusted, so the result is checked from outside."""

import contextlib
import functools
import os
import resource
import socket
from pathlib import Path

from kernelexec.background import offload
from kernelexec.errors import KernelStartError
from kernelexec.kernel.connection import START_SECONDS, Kernel
from kernelexec.kernel.limits.tree import FORMER_FRONT, Process, Tree
from kernelexec.platforms.exposure import INSIDE
from kernelexec.workspace.names import WORKSPACE_PATHS
from kernelexec_kernel.processes import has_capabilities

_OWN_FOLDERS = [*WORKSPACE_PATHS, *(INSIDE[name] for name in ("tmp", "shm", "packages"))]


async def make_way(parent: Kernel, snapshot: int, most_tasks: int) -> int:
    """Has a session move out of a snapshot's namespaces, from where it would see into that snapshot's branches.

    Returns the pid of the front that stays there. Raises `KernelStartError` if the session cannot move.
    """
    async with parent.making_way:
        answer = await parent.request({"type": "make_way", "worker": "", "snapshot": snapshot}, START_SECONDS)
        if answer.reply.former_front is None:
            raise KernelStartError("The parent cannot move out of the way of a branch")
        parent.after_thaw = functools.partial(_limit_running, parent, most_tasks)
        return await offload(_make_room, parent, answer.reply.former_front)


def _make_room(parent: Kernel, place: int) -> int:
    """Lifts the limit on tasks for snapshots that were left behind, since Linux counts all that is nested there."""
    listing = Tree(parent.pid).listing()
    former = [each.pid for each in listing.other_fronts if each.name == FORMER_FRONT]
    if place >= len(former):
        raise KernelStartError("The parent's former front has ended")
    _limit_tasks([each for each in listing.frozen if each.parent in former], None)
    return former[place]


def _limit_running(kernel: Kernel, most_tasks: int) -> None:
    _limit_tasks(Tree(kernel.pid).listing().running, most_tasks)


async def move_snapshot(parent: Kernel, snapshot: int, branch: Kernel, workspace: Path, most_tasks: int) -> None:
    """Makes a copy of one of the parent's snapshots the branch's Python worker, or raises `KernelStartError`."""
    one, other = socket.socketpair()
    with one, other:
        parent.tell({"type": "branch", "snapshot": snapshot}, one)
        one.close()
        request = {"type": "adopt", "worker": "python", "folders": _OWN_FOLDERS}
        answer = await branch.request(request, START_SECONDS, attached=other)
    if answer.failure or answer.reply.missing:
        raise KernelStartError("The snapshot did not move to the branch's sandbox")
    await offload(_verify, parent, branch, workspace, most_tasks)


def _verify(parent: Kernel, branch: Kernel, workspace: Path, most_tasks: int) -> None:
    outer, inner = Tree(parent.pid), Tree(branch.pid).listing()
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
    _limit_tasks(arrived, most_tasks)


def _is_entering_another(process: Process, branch: Kernel) -> bool:
    """Tells whether a process is on its way to a sibling of `branch`, whose own check will see to it."""
    try:
        return not os.path.samefile(f"/proc/{process.path}/ns/user", f"/proc/{branch.pid}/ns/user")
    except OSError:  # Linux gives the same error for one that has just ended as for one that hides.
        return not has_capabilities(process.path)


def _limit_tasks(processes: list[Process], most: int | None) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            ceiling = resource.prlimit(process.pid, resource.RLIMIT_NPROC)[1]
            is_below_ceiling = most is not None and (ceiling == resource.RLIM_INFINITY or most < ceiling)
            limit = most if most and is_below_ceiling else ceiling
            resource.prlimit(process.pid, resource.RLIMIT_NPROC, (limit, ceiling))
