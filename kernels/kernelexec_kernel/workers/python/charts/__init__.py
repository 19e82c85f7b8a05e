"""One raster image for each chart, whichever library made it."""

from __future__ import annotations

from typing import Any

from kernelexec_kernel.workers.python.charts import fonts, marks
from kernelexec_kernel.workers.python.charts.figures import figures
from kernelexec_kernel.workers.python.charts.web import web_charts


def install(shell: Any) -> None:
    fonts.install()
    marks.install()
    figures.install(shell)
    web_charts.install(shell)


def finish_cell() -> list[str]:
    """Shows what is left, and returns the files in which this cell's charts were saved."""
    return web_charts.finish_cell() + figures.finish_cell()
