"""Notes on artists what their geometry does not tell: a slice's value, a box's statistics, a histogram's bins."""

from __future__ import annotations

from typing import Any

# A plain attribute with plain values, so that a marked figure can be pickled and loaded anywhere.
_ATTRIBUTE = "_kernelexec_mark"
_STATISTICS = {"min": "whislo", "first_quartile": "q1", "median": "med", "third_quartile": "q3", "max": "whishi"}


def read(artist: Any) -> dict[str, Any]:
    return getattr(artist, _ATTRIBUTE, {})


def _mark(artist: Any, **facts: Any) -> None:
    setattr(artist, _ATTRIBUTE, facts)


def note_pie(drawn: Any, axes: Any, x: Any, *_: Any, **__: Any) -> None:
    for wedge, value in zip(drawn[0], x):
        _mark(wedge, value=float(value))


def note_boxes(drawn: Any, axes: Any, bxpstats: Any, *_: Any, **options: Any) -> None:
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


def note_histogram(drawn: Any, axes: Any, *_: Any, **options: Any) -> None:
    counts, edges, groups = drawn
    if counts.ndim == 1:
        counts, groups = [counts], [groups]
    below = 0
    for heights, patches in zip(counts, groups):
        _mark(patches[0], counts=heights - below, edges=edges, horizontal=options.get("orientation") == "horizontal")
        if options.get("stacked") or options.get("histtype") == "barstacked":
            below = heights


def note_index(_: Any, plot: Any, axes: Any, data: Any) -> None:
    """pandas plots a text index as 0, 1, 2 and labels only some of them."""
    if plot._need_to_set_index:
        _mark(axes.xaxis, names=data.index)
