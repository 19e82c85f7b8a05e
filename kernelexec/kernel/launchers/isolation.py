"""Which way into a sandbox this machine offers."""

import functools
import json
import subprocess
import sys
from typing import Literal

from kernelexec.errors import SandboxError
from kernelexec.kernel.launchers.template import ENTRY_POINT

Isolation = Literal["namespaces", "landlock"]

FIXES: dict[Isolation, str] = {
    "namespaces": (
        "allow unprivileged user namespaces (sysctl kernel.apparmor_restrict_unprivileged_userns=0 on Ubuntu; "
        "elsewhere kernel.unprivileged_userns_clone=1 and user.max_user_namespaces above 0)"
    ),
    "landlock": "use Linux 6.2 or later with landlock in the lsm= boot parameter, and Docker 23 or later if in Docker",
}
_PROBE_SECONDS = 30


@functools.cache
def faults() -> dict[Isolation, str | None]:
    """Why each way does not work here, best way first; None for one that does."""
    if sys.platform != "linux":
        return dict.fromkeys(FIXES, "it needs Linux")
    command = [sys.executable, "-I", "-S", str(ENTRY_POINT), "probe"]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_PROBE_SECONDS, env={})
        found: dict[Isolation, str | None] = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"The check of this machine's sandbox support failed to run: {error}") from error
    return found


def choose(wanted: Isolation | Literal["auto"]) -> Isolation:
    candidates = {way: fault for way, fault in faults().items() if wanted in ("auto", way)}
    for way, fault in candidates.items():
        if fault is None:
            return way
    reasons = "".join(f"\n- {way}: {fault}. To fix it, {FIXES[way]}." for way, fault in candidates.items())
    raise SandboxError(
        f"No sandbox is available on this machine, so no code will be run.{reasons}\n"
        "For code that you trust there is UnsafeLocalCodeExecutor, or --executor local."
    )
