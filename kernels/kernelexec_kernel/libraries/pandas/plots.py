"""Marks what pandas has plotted with the values that it stands for."""

from __future__ import annotations

from typing import Any

from kernelexec_kernel.libraries.matplotlib.marks import copy_of, mark, mark_points
from kernelexec_kernel.workers.python.compat import patching


def watch(module: Any) -> None:
    patching.observe(module.MPLPlot, "_append_legend_handles_labels", _note_column)
    patching.observe(module.ScatterPlot, "_make_plot", _note_columns)


def _note_column(_: Any, plot: Any, artist: Any, label: str) -> None:
    """pandas draws running totals for a stack, 0 for a missing bar, periods for dates, and 0, 1, 2 for a text index."""
    if plot._kind not in ("line", "area", "bar", "barh"):
        return
    index, values = plot.data.index, plot.data.iloc[:, len(plot.legend_handles) - 1]
    if plot._kind.startswith("bar"):
        for bar, key, is_missing in zip(artist, index if plot.use_index else range(len(index)), values.isna()):
            mark(bar, key=key, is_missing=is_missing)
        return
    facts = {"y": copy_of(values), "label": label}
    if plot.use_index and plot._need_to_set_index:
        facts["keys"] = index
    elif plot.use_index:
        facts["x"] = index
    mark_points(artist.axes.lines[-1] if plot._kind == "area" else artist, **facts)


def _note_columns(_: Any, plot: Any, *__: Any) -> None:
    """pandas takes the time zone from the columns of a scatter."""
    mark_points(plot.axes[0].collections[-1], x=copy_of(plot.data[plot.x]), y=copy_of(plot.data[plot.y]))
