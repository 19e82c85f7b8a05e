"""The session's limits, for the libraries that no environment variable can tell."""

from __future__ import annotations

import os

from kernelexec_kernel.platforms.linux import proc

max_memory: float | None = None
"""This is in MB. A template has none."""
_fresh = 0


def begin(megabytes: float | None) -> None:
    """Notes the limit in a worker that has run no code yet."""
    global max_memory, _fresh
    max_memory, _fresh = megabytes, _own_memory()


def used_memory() -> int:
    """Returns roughly the bytes that this process is charged for, or 0 where it cannot tell."""
    return max(0, _own_memory() - _fresh)


def _own_memory() -> int:
    return proc.sizes("self/status").get(b"RssAnon", 0)


def cores() -> int:
    """Returns how many cores the session can keep busy."""
    quota = os.environ.get("PYTHON_CPU_COUNT", "")
    return (int(quota) if quota.isdecimal() else os.cpu_count()) or 1
