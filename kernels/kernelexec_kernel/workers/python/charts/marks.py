"""Notes on artists what their geometry does not tell: a slice's value, a box's statistics, a histogram's bins."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from kernelexec_kernel.workers.python import imports

# A plain attribute with plain values, so that a marked figure can be pickled and loaded anywhere.
_ATTRIBUTE = "_kernelexec_mark"
_STATISTICS = {"min": "whislo", "first_quartile": "q1", "median": "med", "third_quartile": "q3", "max": "whishi"}


def install() -> None:
    imports.after_import("matplotlib.axes._axes", _adapt_axes)
    imports.after_import("pandas.plotting._matplotlib.core", _adapt_pandas)


def read(artist: Any) -> dict[str, Any]:
    return getattr(artist, _ATTRIBUTE, {})


def _mark(artist: Any, **facts: Any) -> None:
    setattr(artist, _ATTRIBUTE, facts)


def _after(owner: Any, method: str, note: Callable[..., None]) -> None:
    """`note` gets what the method returned, then the method's own arguments."""
    original = getattr(owner, method, None)
    if original is None:
        return

    @functools.wraps(original)
    def noted(*args: Any, **options: Any) -> Any:
        outcome = original(*args, **options)
        with contextlib.suppress(Exception):  # The chart matters more than its data.
            note(outcome, *args, **options)
        return outcome

    setattr(owner, method, noted)


def _adapt_axes(module: Any) -> None:
    _after(module.Axes, "pie", _note_pie)
    _after(module.Axes, "bxp", _note_boxes)
    _after(module.Axes, "hist", _note_histogram)


def _adapt_pandas(module: Any) -> None:
    _after(module.LinePlot, "_post_plot_logic", _note_index)


def _note_pie(drawn: Any, axes: Any, x: Any, *_: Any, **__: Any) -> None:
    for wedge, value in zip(drawn[0], x):
        _mark(wedge, value=float(value))


def _note_boxes(drawn: Any, axes: Any, bxpstats: Any, *_: Any, **options: Any) -> None:
    horizontal = options.get("orientation") == "horizontal" or options.get("vert") in (False, 0)
    for artists in drawn.values():
        for artist in artists:
            _mark(artist, part_of_box=True)
    for index, (median, statistics) in enumerate(zip(drawn["medians"], bxpstats)):
        _mark(
            median,
            box={name: float(statistics[key]) for name, key in _STATISTICS.items()},
            outliers=statistics.get("fliers", ()),
            horizontal=horizontal,
            body=drawn["boxes"][index] if drawn["boxes"] else median,
        )


def _note_histogram(drawn: Any, axes: Any, *_: Any, **options: Any) -> None:
    counts, edges, groups = drawn
    if counts.ndim == 1:
        counts, groups = [counts], [groups]
    below = 0
    for heights, patches in zip(counts, groups):
        _mark(patches[0], counts=heights - below, edges=edges, horizontal=options.get("orientation") == "horizontal")
        if options.get("stacked") or options.get("histtype") == "barstacked":
            below = heights


def _note_index(_: Any, plot: Any, axes: Any, data: Any) -> None:
    """pandas plots a text index as 0, 1, 2 and labels only some of them."""
    if plot._need_to_set_index:
        _mark(axes.xaxis, names=data.index)
