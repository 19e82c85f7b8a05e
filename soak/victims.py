"""Finds and signals the processes of a host that this process started. No other process is ever looked at."""

import contextlib
import os
import signal
from pathlib import Path

from kernelexec.platforms.linux.sampler import send
from kernelexec_kernel import processes
from kernelexec_kernel.platforms import system
from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.platforms.process import ProcessRecord
from soak.plan import Victim
from soak.reports import FAMILIES

_TEMPLATE, _KEEPER, _FRONT = b"kx-template", b"kx-keeper", b"kx-front"


def below(pid: int) -> list[ProcessRecord]:
    return [process for each in processes.descendants(pid) if (process := proc.describe(each))]


def templates(host: int) -> list[ProcessRecord]:
    """Returns the host's templates. A larger one whose parent has ended has been adopted by this process."""
    found = [each for parent in (host, os.getpid()) for each in _children(parent) if each.name == _TEMPLATE]
    for parent in found:
        found += [each for each in _children(parent.pid) if each.name == _TEMPLATE]
    return found


def of_session(host: int, workspace: Path, victim: Victim) -> list[ProcessRecord]:
    # The keepers of a killed template have been adopted by this process.
    for parent in (*(each.pid for each in templates(host)), os.getpid()):
        for keeper in _children(parent):
            for front in _children(keeper.pid) if keeper.name == _KEEPER else ():
                if front.name == _FRONT and _works_in(front, workspace):
                    inside = [each for each in _children(front.pid) if each.is_frozen == (victim == "snapshot")]
                    return {"keeper": [keeper], "front": [front]}.get(victim, inside)
    return []


def families_at_stake(process: ProcessRecord, victim: Victim) -> tuple[str, ...]:
    """Returns the languages whose state the death of `process` may cost."""
    if victim == "snapshot":
        return ("python",)
    if victim == "worker" and process.name in (b"node", b"MainThread", b"node-MainThread"):
        return ("javascript",)
    is_bash = victim == "worker" and any(each.name == b"bash" for each in _children(process.pid))
    return ("bash",) if is_bash else FAMILIES


def kill(process: ProcessRecord) -> bool:
    return send(process, signal.SIGKILL)


def kill_template(process: ProcessRecord) -> None:
    """Spares a keeper that had just been forked when it was listed, and so still had its template's name."""
    if freeze(process):
        now = proc.describe(process.pid)
        send(process, signal.SIGKILL if now and now.name == _TEMPLATE else signal.SIGCONT)


def freeze(process: ProcessRecord) -> bool:
    return send(process, signal.SIGSTOP)


def reap_orphans(sparing: int) -> None:
    """Does for adopted processes what init would."""
    for pid in set(system.children(os.getpid())) - {sparing}:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def _children(pid: int) -> list[ProcessRecord]:
    return [process for each in system.children(pid) if (process := proc.describe(each)) and not process.is_zombie]


def _works_in(process: ProcessRecord, folder: Path) -> bool:
    try:
        return os.path.samefile(f"/proc/{process.pid}/cwd", folder)
    except OSError:
        return False
