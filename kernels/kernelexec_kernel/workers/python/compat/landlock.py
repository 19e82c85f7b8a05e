"""Lets libraries work under Landlock, where /dev/shm and /proc/self cannot be opened.

The patches apply to the worker, and through `child_site/sitecustomize.py` to every Python that a cell starts.
"""

from __future__ import annotations

from typing import Any

from kernelexec_kernel.workers.python import imports
from kernelexec_kernel.workers.python.compat import shared_memory


def install() -> None:
    imports.after_import("_multiprocessing", shared_memory.patch_semaphores)
    imports.after_import("_posixshmem", shared_memory.patch_shared_memory)
    imports.after_import("threadpoolctl", _ask_the_linker)
    imports.after_import("joblib.externals.loky.process_executor", _avoid_psutil)


def _ask_the_linker(threadpoolctl: Any) -> None:
    """scikit-learn lists the loaded libraries with it, by default from /proc/self/maps."""
    controller = getattr(threadpoolctl, "ThreadpoolController", None)
    if controller and hasattr(controller, "_find_libraries_with_dl_iterate_phdr"):
        controller._find_libraries_with_linux = controller._find_libraries_with_dl_iterate_phdr


def _avoid_psutil(loky: Any) -> None:
    """joblib's workers would read their own memory use from /proc."""
    loky._USE_PSUTIL = False
