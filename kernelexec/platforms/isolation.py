"""Finds out which kinds of isolation work on this machine, and what to do about the others."""

import contextlib
import errno
import functools
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

from kernelexec.errors import SandboxError
from kernelexec.extras import requiring
from kernelexec.platforms.template import ENTRY_POINT

Isolation = Literal["namespaces", "landlock", "portable"]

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
_PROBE_SECONDS = 30


@functools.cache
def isolation_faults() -> dict[Isolation, str | None]:
    """Returns why each kind that `auto` may choose does not work here, or None if it does. The best comes first."""
    if sys.platform != "linux":
        return {"portable": _portable_fault()}
    env = {"LD_LIBRARY_PATH": os.pathsep.join(library_path())} if library_path() else {}
    try:
        done = _run([sys.executable, "-I", "-S", str(ENTRY_POINT), "probe"], env)
        if done.returncode:
            raise OSError(f"{sys.executable} exited with code {done.returncode}. {done.stderr[-1000:]}".strip())
        found: dict[Isolation, str | None] = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"The check of this machine's sandbox support failed to run: {error}") from error
    return found


def is_in_gvisor() -> bool:
    return os.uname().version == _GVISOR_VERSION


def explain(way: Isolation, fault: str) -> str:
    """Returns a fault with what to do about it."""
    if is_in_gvisor():
        return f"{fault}."
    if way == "landlock" and "seccomp" in fault and os.strerror(errno.EBUSY) in fault:
        return f"{_LISTENER_TAKEN}."
    return f"{fault}. To fix it, {ISOLATION_FIXES[way]}."


def advice_without_sandbox() -> str:
    if is_in_gvisor():
        return _IN_GVISOR
    return "For code that you trust there is UnsafeLocalCodeExecutor, or --executor local."


def choose_isolation(wanted: Isolation | Literal["auto"]) -> Isolation:
    if wanted == "portable":
        candidates: dict[Isolation, str | None] = {wanted: _portable_fault()}
    else:
        candidates = {way: fault for way, fault in isolation_faults().items() if wanted in ("auto", way)}
    for way, fault in candidates.items():
        if fault is None:
            return way
    reasons = "".join(f"\n- {way}: {explain(way, str(fault))}" for way, fault in candidates.items())
    reasons = reasons or f" isolation={wanted!r} needs Linux, so leave it out."
    raise SandboxError(
        f"No sandbox is available on this machine, so no code will be run.{reasons}\n{advice_without_sandbox()}"
    )


@functools.cache
def library_path() -> list[str]:
    """Returns the folders in LD_LIBRARY_PATH that the host's interpreter needs, since it cannot start without them."""
    folders = [each for each in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if os.path.isabs(each)]
    if not folders or not _run([sys.executable, "-I", "-S", "-c", "import ctypes, sqlite3, ssl"], {}).returncode:
        return []
    # Cells will see these folders, so only those count from which this process has loaded something.
    for module in ("sqlite3", "ssl"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    loaded = {Path(line.split(None, 5)[-1]).parent for line in Path("/proc/self/maps").read_text().splitlines()}
    return [each for each in folders if Path(each).resolve() in loaded]


def _portable_fault() -> str | None:
    """Says whether the portable sandbox can work here at all. Each kernel then probes its own."""
    if os.uname().sysname == "Darwin":
        return None
    with requiring("portable", "nono-py"):
        import nono_py
    support = nono_py.support_info()
    return None if support.is_supported else support.details


def _run(command: list[str], env: dict[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_PROBE_SECONDS, env=env, errors="replace"
    )
