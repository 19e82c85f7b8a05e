"""What drawn bars stand for: their values, and their labels or their bins."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kernelexec_kernel.libraries.matplotlib import marks
from kernelexec_kernel.libraries.matplotlib.scales import (
    Scale,
    UnsureError,
    check_exact,
    is_time,
    numbers,
    times,
    to_label,
)

Data = dict[str, Any]


def _as_given(bar: Any) -> dict[str, Any]:
    """Returns the marks of a bar, unless it has since been moved or resized."""
    mark = marks.read(bar)
    return mark if np.array_equal(mark.get("drawn", ()), bar.get_bbox().bounds, equal_nan=True) else {}


def value_of(bar: Any, length: float) -> float:
    """The drawn length has been added to the bar's base and taken off again, which costs digits."""
    mark = _as_given(bar)
    check_exact([mark.get("value")])
    return math.nan if mark.get("is_missing") or math.isnan(length) else float(mark.get("value", length))


def are_bins(scale: Scale, patches: list[Any], starts: Any, ends: Any) -> bool:
    """seaborn draws a histogram as bars that touch, and so do people."""
    mark = marks.read(patches[0])
    if "fills_bin" in mark and not scale.is_categorical:
        if not mark["fills_bin"]:
            raise UnsureError
        return True
    if len(starts) < 3 or scale.is_categorical or "key" in mark or (is_time(mark.get("place")) and not mark["is_edge"]):
        return False
    return bool((abs(starts[1:] - ends[:-1]) <= abs(ends - starts)[1:] * 1e-6).all())


def bin_places(scale: Scale, starts: Any, ends: Any) -> list[Data]:
    if scale.has_categories:  # The bins cut across the categories' numbers.
        raise UnsureError
    edges = zip(*((scale.values if scale.is_time else numbers)(each) for each in (starts, ends)))
    return [{"label": _range(start, end), "start": start, "end": end} for start, end in edges]


def _range(start: Any, end: Any) -> str:
    if isinstance(start, str):
        return f"{start} to {end}"
    # Enough digits to tell narrow bins of large numbers apart.
    digits = max(6, 3 + math.ceil(math.log10(max(abs(start), abs(end)) / abs(end - start)))) if start != end else 6
    return f"{start:.{digits}g} to {end:.{digits}g}"


def bar_places(scale: Scale, patches: list[Any], starts: Any, ends: Any) -> list[Data]:
    """A bar is known by its tick's label, or else by its row's key, or else by where it was put."""
    middles, given = (starts + ends) / 2, [_as_given(bar) for bar in patches]
    if all("key" in each for each in given):
        places = [each["key"] for each in given]
    elif all("place" in each for each in given):
        places = [each["place"] for each in given]
        if scale.is_time and not is_time(places[0]):
            places = scale.values(np.array(places, float))
    else:
        places = [float(f"{each:.12g}") if isinstance(each, float) else each for each in scale.values(middles)]
    if all(map(is_time, places)):
        places = times(places)
    return [{"label": name or to_label(place)} for name, place in zip(scale.names(middles), places)]
