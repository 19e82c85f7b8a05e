"""Python imports this at start-up. Under Landlock its folder is on PYTHONPATH, so a cell's scripts get the patches."""

import contextlib
import importlib.machinery
import os
import runpy
import sys


def _patch() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    # This file hides the interpreter's own, if it has one.
    own = importlib.machinery.PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != here])
    if own and own.origin:
        with contextlib.suppress(PermissionError):
            runpy.run_path(own.origin, run_name=__name__)
    if sys.version_info >= (3, 9) and "KERNELEXEC_SHARED_MEMORY" in os.environ:
        runpy.run_path(os.path.normpath(os.path.join(here, "../../../../__main__.py")), run_name="import_only")
        importlib.import_module("kernelexec_kernel.workers.python.compat.landlock").install()


_patch()
