"""joblib. Its patches for Landlock are in `compat/landlock.py`, since child processes need them too."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from kernelexec_kernel.workers.python.library import Forks, Library


def _forget_pool(module: Any) -> Iterable[int]:
    from kernelexec_kernel.workers.python.snapshots import repair  # A stock ipykernel has no snapshots.

    return getattr(repair.abandon(module.__name__, "_executor", None), "_processes", None) or ()


LIBRARY = Library(
    forks={"joblib.externals.loky.reusable_executor": Forks(forget_helpers=_forget_pool)},
    helper_threads={"joblib"},
    resource_trackers={"joblib.externals.loky.backend.resource_tracker"},
)
