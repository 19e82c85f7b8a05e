"""A cell's events as the lines of E2B's stream."""

import time
from collections.abc import Iterator
from typing import Any

from kernelexec.kernel import images
from kernelexec.models import Chart, Display, DisplayEvent, ErrorInfo, Event, ExecutionResult, ResultEvent, TextEvent
from kernelexec.models.charts import Axis
from kernelexec.models.outcome import remarks
from kernelexec.models.tables import TablePage
from kernelexec_kernel.wire import MAX_TABLE_VALUES, TABLE

Line = dict[str, Any]

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
}
_BOX_FIELDS = {"min", "first_quartile", "median", "third_quartile", "max", "outliers"}


class LineMaker:
    """Turns events into E2B's lines.

    A result cannot be amended once sent, and chart data comes only when the cell ends.

    So results are sent at once up to the first image or updatable display, and from there at the end, in order.
    """

    def __init__(self, *, lends_files: bool) -> None:
        """`lends_files` says that other contexts work in the folder that this one's rollback restores."""
        self._lends_files = lends_files
        self._sent: list[Display] = []
        self._is_holding = False

    def lines(self, event: Event) -> Iterator[Line]:
        if isinstance(event, TextEvent):
            yield _text(event.type, event.text)
        elif isinstance(event, ResultEvent):
            yield from self._conclude(event.result)
        elif isinstance(event, DisplayEvent) and not self._is_holding and _is_final(event.display):
            self._sent.append(event.display)
            yield _result(event.display, None)
        else:
            self._is_holding = True

    def _conclude(self, result: ExecutionResult) -> Iterator[Line]:
        drawn = {image.data: image.chart for image in result.images}
        shown: set[str] = set()
        for display in result.displays:
            if display in self._sent:
                self._sent.remove(display)
            elif image := images.from_display(display.data, {}):
                shown.add(image.data)
                yield _result(display, drawn.get(image.data))
            else:
                yield _result(display, None)
        for saved in result.images:
            if saved.data not in shown:
                yield _result(Display(data={saved.mime_type: saved.data}), saved.chart)
        if result.background_output:
            yield _text("stdout", result.background_output)
        for notice in remarks(result):
            yield _text("stderr", f"{notice}\n")
        if any((table := each.table) and not _is_whole(table) for each in result.displays):
            yield _text("stderr", f"A table of more than {MAX_TABLE_VALUES:,} values is shown without its data.\n")
        if self._lends_files and result.state == "rolled_back":
            yield _text("stderr", "What other contexts wrote to the files while this cell ran went back too.\n")
        if result.error:
            yield failure(result.error)
        elif result.status != "ok":
            yield failure(ErrorInfo(name="SystemExit", value=str(result.exit_code), traceback=""))
        yield {"type": "number_of_executions", "execution_count": result.execution_count}


def failure(error: ErrorInfo) -> Line:
    return {"type": "error", "name": error.name, "value": error.value, "traceback": error.traceback}


def _is_final(display: Display) -> bool:
    return display.display_id is None and display.data.keys().isdisjoint(images.RASTER_TYPES)


def _is_whole(table: TablePage) -> bool:
    """E2B's form of a table cannot say that rows are left out."""
    return len(table.rows) == table.total_rows


def _text(stream: str, text: str) -> Line:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def _result(display: Display, chart: Chart | None) -> Line:
    formats = {_FORMATS[kind]: content for kind, content in display.data.items() if kind in _FORMATS}
    if isinstance(text := formats.get("text"), str) and len(text) > 1 and text[0] == text[-1] in "'\"":
        formats["text"] = text[1:-1]
    if (table := display.table) and _is_whole(table):
        formats["data"] = {name: [row[n] for row in table.rows] for n, name in enumerate(table.columns)}
    return {
        "type": "result",
        "is_main_result": display.is_result,
        **formats,
        "extra": {kind: content for kind, content in display.data.items() if kind not in (*_FORMATS, TABLE)},
        "chart": _translate_chart(chart) if chart else None,
    }


def _translate_chart(chart: Chart) -> dict[str, Any]:
    """Returns a chart in E2B's schema. That has one kind of element, so a line over bars is left out."""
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
            return _chart(chart, "superchart", [_translate_chart(each) for each in chart.subplots])
    return _chart(chart, "unknown", [])


def _chart(chart: Chart, kind: str, elements: list[dict[str, Any]]) -> dict[str, Any]:
    return {"type": kind, "title": chart.title, "elements": elements}


def _axes(chart: Chart, *fields: str) -> dict[str, Any]:
    axes = {"x": chart.x_axis or Axis(), "y": chart.y_axis or Axis()}
    return {f"{name}_{field}": getattr(axis, field) for name, axis in axes.items() for field in fields}
