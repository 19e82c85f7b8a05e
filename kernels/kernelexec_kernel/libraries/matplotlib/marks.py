"""Notes on artists what their geometry does not tell: the values that they were given, a box's statistics, bins."""

from __future__ import annotations

import inspect
import numbers
import sys
import traceback
from typing import Any

# A plain attribute with no class of ours in it, so that a marked figure can be pickled and loaded anywhere.
_ATTRIBUTE = "_kernelexec_mark"
_STATISTICS = {"min": "whislo", "first_quartile": "q1", "median": "med", "third_quartile": "q3", "max": "whishi"}


def read(artist: Any) -> dict[str, Any]:
    return getattr(artist, _ATTRIBUTE, {})


def mark(artist: Any, **facts: Any) -> None:
    setattr(artist, _ATTRIBUTE, {**read(artist), **facts})


def mark_points(artist: Any, **facts: Any) -> None:
    """Notes facts about a line's or a scatter's points, which hold until it is given other points."""
    mark(artist, points=facts, drawn=_geometry(artist))


def read_points(artist: Any) -> dict[str, Any]:
    found = read(artist)
    is_current = "points" in found and all(then is now for then, now in zip(found["drawn"], _geometry(artist)))
    return found["points"] if is_current else {}


def _geometry(artist: Any) -> tuple[Any, ...]:
    return (artist.get_offsets(),) if hasattr(artist, "get_offsets") else artist.get_data()


def copy_of(values: Any) -> Any:
    """Returns a flat array. One from pandas stays so, since NumPy's has no time zone."""
    import numpy as np

    if getattr(getattr(values, "dtype", None), "tz", None):
        return getattr(values, "array", values).copy()
    return np.array(values).ravel()


def is_exact(value: Any) -> bool:
    """Tells whether a float can hold a value."""
    return not isinstance(value, numbers.Integral) or int(float(value)) == int(value)


def note_scatter(dots: Any, axes: Any, x: Any, y: Any, *_: Any, data: Any = None, **__: Any) -> None:
    given = (copy_of(data[each] if data is not None and isinstance(each, str) else each) for each in (x, y))
    mark_points(dots, **{name: each for name, each in zip("xy", given) if each.dtype.kind != "f"})


def note_bars(bars: Any, axes: Any, x: Any, height: Any, width: Any = None, bottom: Any = None, **options: Any) -> None:
    given = (bottom, width) if bars.orientation == "horizontal" else (x, height)
    data = options.get("data")
    places, values = (copy_of(data[each] if data is not None and isinstance(each, str) else each) for each in given)
    # seaborn works out its bars' edges, and what they stand for is in their middle.
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe(1)))
    is_seaborn = next(name for name in callers if not name.startswith(("matplotlib", "kernelexec"))).startswith(
        "seaborn"
    )
    for index, bar in enumerate(bars):
        mark(bar, value=values[index % len(values)], drawn=bar.get_bbox().bounds)
        if not is_seaborn:
            mark(bar, place=places[index % len(places)], is_edge=options.get("align") == "edge")


def note_pie(drawn: Any, axes: Any, x: Any, *_: Any, **__: Any) -> None:
    for wedge, value in zip(drawn[0], x):
        mark(wedge, value=float(value) if is_exact(value) else None)


def note_boxes(drawn: Any, axes: Any, bxpstats: Any, *_: Any, **options: Any) -> None:
    for artists in drawn.values():
        for artist in artists:
            mark(artist, part_of_box=True)
    for index, (median, statistics) in enumerate(zip(drawn["medians"], bxpstats)):
        mark(
            median,
            box={name: float(statistics[key]) for name, key in _STATISTICS.items()},
            outliers=statistics.get("fliers", ()),
            horizontal=options.get("orientation") == "horizontal" or options.get("vert") in (False, 0),
            body=drawn["boxes"][index] if drawn["boxes"] else median,
        )


def note_histogram(drawn: Any, axes: Any, *args: Any, **options: Any) -> None:
    options = inspect.signature(axes.hist).bind(*args, **options).arguments
    counts, edges, groups = drawn
    if counts.ndim == 1:
        counts, groups = [counts], [groups]
    below = 0
    for heights, patches in zip(counts, groups):
        mark(patches[0], counts=heights - below, edges=edges, horizontal=options.get("orientation") == "horizontal")
        if options.get("stacked") or options.get("histtype") == "barstacked":
            below = heights
