"""Takes the place of `seatbelt` on Linux, so that the portable sandbox can be tested there."""

from __future__ import annotations

import os

from kernelexec_kernel.platforms.linux import syscalls
from kernelexec_kernel.sandbox import policy, seccomp

READABLE = ("/proc", "/sys/fs/cgroup")


def apply(grants: list[tuple[str, bool]], *, network: bool) -> None:
    import nono_py

    capabilities = nono_py.CapabilitySet()
    for path, is_writable in grants:
        allow = capabilities.allow_path if os.access(f"{path}/.", os.F_OK) else capabilities.allow_file
        allow(path, nono_py.AccessMode.READ_WRITE if is_writable else nono_py.AccessMode.READ)
    if not network:
        capabilities.block_network()
    nono_py.apply(capabilities)
    # nono leaves UDP and Unix sockets open.
    syscalls.forbid_new_privileges()
    seccomp.install(policy.rules(internet_sockets=network, unix_sockets=False))
