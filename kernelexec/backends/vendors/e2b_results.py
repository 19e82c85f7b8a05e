"""E2B's results and chart data, in our form."""

import contextlib
from typing import Any

from pydantic import ValidationError

from kernelexec.kernel import messages

_FORMATS = {
    "text": "text/plain",
    "html": "text/html",
    "markdown": "text/markdown",
    "svg": "image/svg+xml",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "pdf": "application/pdf",
    "latex": "text/latex",
    "json": "application/json",
    "javascript": "application/javascript",
}
_CHART_TYPES = {"box_and_whisker": "box", "superchart": "subplots"}
_ELEMENTS = {"bar": "bars", "pie": "slices", "box": "boxes"}


def to_display(result: Any) -> messages.Shown:
    data = {kind: value for name, kind in _FORMATS.items() if (value := getattr(result, name)) is not None}
    data |= result.extra if isinstance(result.extra, dict) else {}
    is_result = bool(result.is_main_result)
    try:
        shown = messages.Shown(type="display", data=data, is_result=is_result)
    except ValidationError:
        return messages.Shown(type="display", data={"text/plain": str(result.text)}, is_result=is_result, dropped=["*"])
    if result.chart:
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):
            return shown.model_copy(update={"metadata": {"kernelexec": {"chart": _chart(result.chart.to_dict())}}})
    return shown


def _chart(given: dict[str, Any]) -> dict[str, Any]:
    kind, elements = _CHART_TYPES.get(given["type"], given["type"]), given["elements"]
    chart = {"type": kind, "title": given["title"]}
    for axis in "xy":
        if f"{axis}_label" in given:
            parts = {part: given.get(f"{axis}_{part}") for part in ("label", "unit", "scale", "ticks", "tick_labels")}
            chart[f"{axis}_axis"] = {part: value for part, value in parts.items() if value is not None}
    if kind == "subplots":
        chart["subplots"] = [_chart(each) for each in elements]
    elif kind in ("line", "scatter"):
        chart["series"] = [_series(kind, each["label"], each["points"]) for each in elements if each["points"]]
    elif kind in _ELEMENTS:
        chart[_ELEMENTS[kind]] = elements
    return chart


def _series(kind: str, label: str | None, points: list[Any]) -> dict[str, Any]:
    x, y = zip(*points, strict=True)
    return {"type": kind, "label": label, "x": list(x), "y": list(y), "length": len(points)}
