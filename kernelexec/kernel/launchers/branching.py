"""Moves a copy of a snapshot into a branch's sandbox. The copy is untrusted, so the result is checked from outside."""

import contextlib
import os
import re
import resource
import socket
from pathlib import Path

from kernelexec.background import offload
from kernelexec.errors import KernelStartError
from kernelexec.kernel.connection import START_SECONDS, Kernel
from kernelexec.kernel.launchers.exposure import INSIDE
from kernelexec.kernel.limits.tree import Process, Tree
from kernelexec.workspace.names import WORKSPACE_PATHS
from kernelexec_kernel.processes import read_proc

_OWN_FOLDERS = [*WORKSPACE_PATHS, *(INSIDE[name] for name in ("tmp", "shm", "packages"))]
_HAS_CAPABILITIES = re.compile(rb"^Cap(?:Inh|Prm|Eff):\s+0*[1-9a-f]", re.MULTILINE)


def make_room_for_branches(parent: Kernel) -> None:
    """Lifts the hard limit on a kernel's tasks, against which Linux counts its branches'. The soft limit stays."""
    listing = Tree(parent.pid).listing()
    for process in filter(None, [listing.front, *listing.running, *listing.frozen]):
        with contextlib.suppress(OSError):  # It has ended.
            _limit_tasks(process, None)
    parent.has_branches = True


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
    suspects = [each for each in (*left_behind.running, *left_behind.frozen, *arrived) if _has_capabilities(each)]
    privileged = [each for each in suspects if not _is_entering_another(each, branch)]
    outer.kill(privileged)
    if privileged or len(arrived) != 1:
        raise KernelStartError("The snapshot did not move to the branch's sandbox as it should")
    (worker,) = arrived
    has_own_users = os.path.samefile(f"/proc/{worker.path}/ns/user", f"/proc/{branch.pid}/ns/user")
    if not (has_own_users and os.path.samefile(f"/proc/{worker.path}/root{INSIDE['workspace']}", workspace)):
        raise KernelStartError("The snapshot is not in the branch's namespaces")
    _limit_tasks(worker, most_tasks)


def _has_capabilities(process: Process) -> bool:
    return _HAS_CAPABILITIES.search(read_proc(f"{process.path}/status")) is not None


def _is_entering_another(process: Process, branch: Kernel) -> bool:
    """Tells whether a process is on its way to a sibling of `branch`, whose own check will see to it."""
    try:
        return not os.path.samefile(f"/proc/{process.path}/ns/user", f"/proc/{branch.pid}/ns/user")
    except OSError:  # Linux gives the same error for one that has just ended as for one that hides.
        return not _has_capabilities(process)


def _limit_tasks(process: Process, most: int | None) -> None:
    ceiling = resource.prlimit(process.pid, resource.RLIMIT_NPROC)[1]
    is_below_ceiling = most is not None and (ceiling == resource.RLIM_INFINITY or most < ceiling)
    resource.prlimit(process.pid, resource.RLIMIT_NPROC, (most if most and is_below_ceiling else ceiling, ceiling))
