"""For a host whose files belong to the container's root: keeps their ownership, and gives up being root."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from pathlib import Path

from kernelexec_kernel import processes

_USER = 1000
_CLONE_NEWUSER = 0x10000000
_PR_CAPBSET_DROP = 24
_CAPABILITY_VERSION = 0x20080522


def leave_root() -> None:
    """Where the engine refuses a user namespace, the id stays 0. The capabilities go either way."""
    if processes.libc.unshare(_CLONE_NEWUSER) == 0:
        Path("/proc/self/setgroups").write_text("deny")
        for name in ("uid_map", "gid_map"):
            Path("/proc/self", name).write_text(f"{_USER} 0 1")
    with contextlib.suppress(OSError):
        for capability in itertools.count():
            processes.prctl(_PR_CAPBSET_DROP, capability)
    if processes.libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()):
        raise OSError(ctypes.get_errno(), "The capabilities could not be dropped")
