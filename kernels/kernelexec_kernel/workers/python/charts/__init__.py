"""One raster image for each chart, whichever library made it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from kernelexec_kernel.workers.python.charts import cell_end


def finish_cell(workspace: str) -> list[str]:
    """Shows what is left, and returns the files in which this cell's charts were saved, relative to `workspace`."""
    files: list[str] = []
    if cell_end.steps:
        with contextlib.ExitStack() as every:  # Even after one has failed.
            while cell_end.steps:
                every.callback(lambda step: files.extend(step()), cell_end.steps.popitem()[0])
    return [_relative(path, workspace) for path in files]


def _relative(path: str, workspace: str) -> str:
    """Compares folders and not their names, since the workspace is mounted at several paths."""
    with contextlib.suppress(OSError):
        for folder in Path(path).parents:
            if folder.samefile(workspace):
                return os.path.relpath(path, folder)
    return path
