"""Chooses the platform and the kind of isolation that work on this machine, and says what to do about the others."""

import errno
import functools
import os
from typing import Literal

from kernelexec.errors import SandboxError
from kernelexec.platforms.linux.launcher import Linux
from kernelexec.platforms.platform import Isolation, Platform
from kernelexec.platforms.portable.launcher import Portable
from kernelexec_kernel.platforms import IS_LINUX

_NATIVE = Linux() if IS_LINUX else Portable()

ISOLATION_FIXES: dict[Isolation, str] = {
    "namespaces": (
        "allow unprivileged user namespaces (sysctl kernel.apparmor_restrict_unprivileged_userns=0 on Ubuntu; "
        "elsewhere kernel.unprivileged_userns_clone=1 and user.max_user_namespaces above 0)"
    ),
    "landlock": "use Linux 6.2 or later with landlock in the lsm= boot parameter, and Docker 23 or later if in Docker",
    "portable": "use macOS, or Linux 6.12 or later with Landlock",
}
_IN_GVISOR = (
    "This looks like gVisor, inside which no built-in sandbox can start. Let gVisor be the sandbox: run one container "
    "for each tenant, with UnsafeLocalCodeExecutor or --executor local in it. See docs/platforms.md."
)
_GVISOR_VERSION = "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # It reports this whatever the host has.
_LISTENER_TAKEN = (
    "another program supervises this process's system calls, as WSL2's mirrored networking does. "
    "Set networkingMode=NAT in .wslconfig, or use namespaces"
)


def choose_platform(isolation: str) -> Platform:
    return Portable() if isolation == "portable" or _is_in_gvisor() else _NATIVE


@functools.cache
def isolation_faults() -> dict[Isolation, str | None]:
    """Returns why each kind that `auto` may choose does not work here, or None if it does. The best comes first."""
    return _NATIVE.isolation_faults()


def _is_in_gvisor() -> bool:
    return os.uname().version == _GVISOR_VERSION


def explain(way: Isolation, fault: str) -> str:
    """Returns a fault with what to do about it."""
    if _is_in_gvisor():
        return f"{fault}."
    if way == "landlock" and "seccomp" in fault and os.strerror(errno.EBUSY) in fault:
        return f"{_LISTENER_TAKEN}."
    return f"{fault}. To fix it, {ISOLATION_FIXES[way]}."


def advice_without_sandbox() -> str:
    if _is_in_gvisor():
        return _IN_GVISOR
    return "For code that you trust there is UnsafeLocalCodeExecutor, or --executor local."


def choose_isolation(wanted: Isolation | Literal["auto"]) -> Isolation:
    faults = Portable().isolation_faults() if wanted == "portable" else isolation_faults()
    candidates = {way: fault for way, fault in faults.items() if wanted in ("auto", way)}
    for way, fault in candidates.items():
        if fault is None:
            return way
    reasons = "".join(f"\n- {way}: {explain(way, str(fault))}" for way, fault in candidates.items())
    reasons = reasons or f" isolation={wanted!r} needs Linux, so leave it out."
    raise SandboxError(
        f"No sandbox is available on this machine, so no code will be run.{reasons}\n{advice_without_sandbox()}"
    )
