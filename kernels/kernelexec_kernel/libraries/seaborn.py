"""seaborn: marks on what it draws that tell the data from the rest."""

from __future__ import annotations

from typing import Any

from kernelexec_kernel.libraries.matplotlib.marks import mark, read
from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.library import Library
from kernelexec_kernel.workers.python.tracing.reach import Reach


def _watch_stacks(module: Any) -> None:
    for method in ("plot_univariate_histogram", "plot_univariate_density"):
        patching.observe(module._DistributionPlotter, method, _note_distributions)


def _watch_violins(module: Any) -> None:
    patching.observe(module._CategoricalPlotter, "plot_violins", _note_violins)


def _note_distributions(_: Any, plotter: Any, multiple: str, *__: Any, shrink: float = 1, **___: Any) -> None:
    """seaborn's stacked curves are running totals, and bars that share a bin do not show its edges."""
    for axes in _axes_of(plotter):
        for line in axes.lines if multiple in ("stack", "fill") else ():
            mark(line, is_unsure=True)
        for bar in axes.patches:
            if "place" not in read(bar):
                mark(bar, fills_bin=shrink == 1 and multiple != "dodge")


def _note_violins(_: Any, plotter: Any, *__: Any, **___: Any) -> None:
    """The lines inside a violin are no series."""
    for axes in _axes_of(plotter):
        for line in axes.lines:
            mark(line, is_unsure=True)


def _axes_of(plotter: Any) -> Any:
    return plotter.facets.axes.flat if plotter.ax is None else [plotter.ax]


LIBRARY = Library(
    contents={"seaborn._BaseGrid": lambda reach, grid: [*Reach.hidden(reach, grid), grid.figure]},
    patches={"seaborn.distributions": [_watch_stacks], "seaborn.categorical": [_watch_violins]},
    saved_setters={r"seaborn\..*"},  # Its themes are Matplotlib's settings.
)
