"""Plotly's JSON values as NumPy and Matplotlib want them."""

from __future__ import annotations

import base64
import contextlib
import re
from typing import Any

import numpy as np
from matplotlib.colors import is_color_like

_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")
_DASHES = {"dash": "--", "longdash": "--", "dot": ":", "dashdot": "-."}

Spec = dict[str, Any]


def to_dash(line: Spec) -> str:
    return _DASHES.get(line.get("dash", ""), "-")


def is_array(value: Any) -> bool:
    return isinstance(value, (list, dict))


def to_label(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def type_of(trace: Spec) -> str:
    return str(trace.get("type", "scatter"))


def to_array(values: Any) -> Any:
    """Numbers, dates or text."""
    if isinstance(values, dict):
        flat = np.frombuffer(base64.b64decode(values["bdata"]), values["dtype"]).astype(float)
        return flat.reshape([int(side) for side in str(values.get("shape", -1)).split(",")])
    sample = next((each for each in values if isinstance(each, (str, bool))), None)
    if sample is None:
        return np.array(values, float)
    if _DATE.match(str(sample)):
        with contextlib.suppress(ValueError, TypeError):
            return np.array([each and re.sub(r"Z$|[+-]\d\d:\d\d$", "", each) for each in values], "datetime64[ms]")
    return np.array([str(each) for each in values])


def to_colour(value: Any) -> Any:
    if not isinstance(value, str):
        return None
    if value.startswith("rgb"):
        red, green, blue, *alpha = map(float, re.findall(r"[\d.]+", value))
        return (red / 255, green / 255, blue / 255, *alpha)
    return value if is_color_like(value) else None


def coordinates_of(trace: Spec) -> tuple[Any, Any]:
    count = np.arange(len(to_array(trace.get("y", trace.get("x", [])))), dtype=float)
    x, y = (to_array(trace[name]) if name in trace else count for name in "xy")
    return x[: len(y)], y[: len(x)]
