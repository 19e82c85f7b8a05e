"""Keeps a kernel with many busy threads from taking more of a busy machine than one with a single thread."""

import contextlib
import errno
import functools
import logging
import math
import os
import time
from pathlib import Path

from kernelexec.kernel.limits.sampler import Listing
from kernelexec.platforms.linux.sampler import runnable_threads
from kernelexec_kernel.platforms.process import WORKER

_LOOK_SECONDS = 0.25
# Linux gives a thread this many times the share of one that is a step nicer.
_WEIGHT_STEP = 1.25
_PREFIX = "kernelexec-"
# This empty group says that a host has turned the CPU controller on, so that whichever is last can turn it off.
_MARK = f"{_PREFIX}cpu"
_log = logging.getLogger("kernelexec")


def method() -> str:
    """Says how this process shares the processors among its kernels."""
    parent = _delegated_group()
    return f"a control group for each busy session, in {parent}" if parent else "lower priorities for busy sessions"


@functools.cache
def _delegated_group() -> Path | None:
    """Returns this process's control group, if it may make groups in there that have a share of the CPU."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(f"/sys/fs/cgroup/{controllers}{name}")
            has_cpu = "cpu" in controllers.split(",") if controllers else _is_delegated_with_cpu(group)
            if has_cpu and os.access(group, os.W_OK):
                return group
    return None


def _is_delegated_with_cpu(group: Path) -> bool:
    """Tells whether a version 2 group is ours to divide. Root can write to any, so it goes by systemd's mark."""
    with contextlib.suppress(OSError):
        is_ours = os.geteuid() != 0 or any(name.endswith(".delegate") for name in os.listxattr(group))
        return is_ours and "cpu" in (group / "cgroup.controllers").read_text().split()
    return False


class ProcessorShare:
    """One kernel's share. Nothing is done until it keeps several threads busy, since joining a group is slow."""

    def __init__(self, keeper: int) -> None:
        self._parent = _delegated_group()
        self._name = f"{_PREFIX}{os.getpid()}-{keeper}"
        self._members: set[tuple[int, float]] = set()
        self._busy: set[int] = set()
        self._due = time.monotonic() + _LOOK_SECONDS

    def look(self, listing: Listing) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _LOOK_SECONDS
        has_several = sum(each.threads for each in listing.running) > 1
        earlier = self._busy
        self._busy = {thread for each in listing.running if has_several for thread in runnable_threads(each)}
        if len(self._busy) < 2 or len(earlier) < 2:
            return
        if self._parent:
            try:
                self._join_group(self._parent, listing)
            except OSError as error:
                _log.debug("A kernel could not get a control group, and gets lower priorities instead: %s", error)
                self.release()
                self._parent = None
        else:
            self._lower_priorities(listing)

    def release(self) -> bool:
        """Removes the kernel's group. Returns False if that has to be tried again, once its processes have gone."""
        try:
            if self._parent and self._members:
                _remove_group(self._parent / self._name)
        except OSError as error:
            return error.errno != errno.EBUSY
        return True

    def _join_group(self, parent: Path, listing: Listing) -> None:
        group = parent / self._name
        if not self._members:
            _make_group(group)
            _log.debug("A kernel with %d busy threads gets the control group %s", len(self._busy), group)
        everyone = [*listing.running, *listing.frozen]  # Not the front, which has to be able to stop the others.
        earlier, self._members = self._members, {each.identity for each in everyone}
        for process in everyone:
            if process.identity not in earlier:
                with contextlib.suppress(ProcessLookupError):
                    (group / "cgroup.procs").write_text(str(process.pid))

    def _lower_priorities(self, listing: Listing) -> None:
        """Gives the busy threads together the share of one. That cannot be undone, so a worker's first is left out."""
        nice = os.getpriority(os.PRIO_PROCESS, 0) + round(math.log(len(self._busy), _WEIGHT_STEP))
        front = listing.front.pid if listing.front else 0
        for thread in self._busy - {
            each.pid for each in listing.running if (each.name, each.parent) == (WORKER, front)
        }:
            with contextlib.suppress(OSError):
                if os.getpriority(os.PRIO_PROCESS, thread) < nice:
                    os.setpriority(os.PRIO_PROCESS, thread, nice)


def _make_group(group: Path) -> None:
    _remove_abandoned_groups(group.parent)
    group.mkdir(exist_ok=True)
    if (group / "cgroup.type").exists():
        try:
            # In version 2, only a threaded group may be beside the host's own process.
            (group / "cgroup.type").write_text("threaded")
            if "cpu" not in (control := group.parent / "cgroup.subtree_control").read_text().split():
                (group.parent / _MARK).mkdir(exist_ok=True)
                control.write_text("+cpu")
        except OSError:
            _remove_group(group)
            raise


def _remove_group(group: Path) -> None:
    """Removes a kernel's group. After the last, the host's own is as it was found."""
    group.rmdir()
    if (mark := group.parent / _MARK).exists():
        _remove_abandoned_groups(group.parent)
        if not _kernels_groups(group.parent):
            with contextlib.suppress(OSError):  # Another program may have come to depend on the controller.
                (group.parent / "cgroup.subtree_control").write_text("-cpu")
                mark.rmdir()


def _remove_abandoned_groups(parent: Path) -> None:
    for group in _kernels_groups(parent):
        if not Path("/proc", group.name.split("-")[1]).exists():  # Its host has ended.
            with contextlib.suppress(OSError):
                group.rmdir()


def _kernels_groups(parent: Path) -> list[Path]:
    return list(parent.glob(f"{_PREFIX}*-*"))
