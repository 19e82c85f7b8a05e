"""Starts kernels warm, under namespaces, Landlock or no sandbox."""

import contextlib
import functools
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

from kernelexec.errors import SandboxError
from kernelexec.kernel.connection import Kernel
from kernelexec.kernel.limits.budget import KernelLimits
from kernelexec.kernel.limits.policy import LimitPolicy
from kernelexec.platforms.linux.guard import LinuxGuard
from kernelexec.platforms.platform import Isolation, Platform
from kernelexec.platforms.template import ENTRY_POINT
from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.wire import Message

_PROBE_SECONDS = 30


class Linux(Platform):
    forks_workers = True

    def isolation_faults(self) -> dict[Isolation, str | None]:
        env = {"LD_LIBRARY_PATH": os.pathsep.join(library_path())} if library_path() else {}
        try:
            done = _run([sys.executable, "-I", "-S", str(ENTRY_POINT), "probe"], env)
            if done.returncode:
                raise OSError(f"{sys.executable} exited with code {done.returncode}. {done.stderr[-1000:]}".strip())
            found: dict[Isolation, str | None] = json.loads(done.stdout)
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise SandboxError(f"The check of this machine's sandbox support failed to run: {error}") from error
        return found

    def guard(self, kernel: Kernel, settings: Message, limits: KernelLimits) -> LimitPolicy:
        return LinuxGuard(kernel, limits, hides_proc=settings.get("sandbox", {}).get("isolation") == "landlock")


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
    loaded = {Path(os.fsdecode(line.split(None, 5)[-1])).parent for line in proc.read("self/maps").splitlines()}
    return [each for each in folders if Path(each).resolve() in loaded]


def _run(command: list[str], env: dict[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_PROBE_SECONDS, env=env, errors="replace"
    )
