"""A chart's data in E2B's schema, where every key has to be present."""

from typing import Any

from kernelexec.models.charts import Axis, Chart

_BOX_FIELDS = {"min", "first_quartile", "median", "third_quartile", "max", "outliers"}


def translate(chart: Chart) -> dict[str, Any]:
    """E2B's charts have one kind of element, so a line over bars is left out."""
    match chart.type:
        case "line" | "scatter":
            series = [{"label": each.label, "points": each.points} for each in chart.series]
            return _chart(chart, chart.type, series) | _axes(chart, "label", "unit", "scale", "ticks", "tick_labels")
        case "bar" | "histogram":
            bars = [bar.model_dump(include={"label", "group", "value"}) for bar in chart.bars]
            return _chart(chart, "bar", bars) | _axes(chart, "label", "unit")
        case "box":
            boxes = [{"label": box.label, **box.model_dump(include=_BOX_FIELDS)} for box in chart.boxes]
            return _chart(chart, "box_and_whisker", boxes) | _axes(chart, "label", "unit")
        case "pie":
            return _chart(
                chart, "pie", [each.model_dump(include={"label", "angle", "radius"}) for each in chart.slices]
            )
        case "subplots":
            return _chart(chart, "superchart", [translate(each) for each in chart.subplots])
    return _chart(chart, "unknown", [])


def _chart(chart: Chart, kind: str, elements: list[dict[str, Any]]) -> dict[str, Any]:
    return {"type": kind, "title": chart.title, "elements": elements}


def _axes(chart: Chart, *fields: str) -> dict[str, Any]:
    axes = {"x": chart.x_axis or Axis(), "y": chart.y_axis or Axis()}
    return {f"{name}_{field}": getattr(axis, field) for name, axis in axes.items() for field in fields}
