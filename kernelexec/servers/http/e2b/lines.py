"""A cell's events as the lines of E2B's stream."""

import time
from collections.abc import Iterator
from typing import Any

from kernelexec.kernel import images
from kernelexec.models import Chart, Display, DisplayEvent, ErrorInfo, Event, ExecutionResult, ResultEvent, TextEvent
from kernelexec.servers.http.e2b import charts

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


class Translator:
    """A result cannot be amended once it is sent, and chart data comes only when the cell ends.

    So results are sent at once up to the first image or updatable display, and from there at the end, in order.
    """

    def __init__(self) -> None:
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
        for display in result.displays:
            if display in self._sent:
                self._sent.remove(display)
            else:
                image = images.from_display(display.data, {})
                yield _result(display, drawn.get(image.data) if image else None)
        if result.background_output:
            yield _text("stdout", result.background_output)
        for notice in result.notices:
            yield _text("stderr", f"{notice}\n")
        if result.error:
            yield failure(result.error)
        elif result.status != "ok":
            yield failure(ErrorInfo(name="SystemExit", value=str(result.exit_code), traceback=""))
        yield {"type": "number_of_executions", "execution_count": result.execution_count}


def failure(error: ErrorInfo) -> Line:
    return {"type": "error", "name": error.name, "value": error.value, "traceback": error.traceback}


def _is_final(display: Display) -> bool:
    return display.display_id is None and display.data.keys().isdisjoint(images.RASTER_TYPES)


def _text(stream: str, text: str) -> Line:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def _result(display: Display, chart: Chart | None) -> Line:
    return {
        "type": "result",
        "is_main_result": display.is_result,
        **{_FORMATS[kind]: content for kind, content in display.data.items() if kind in _FORMATS},
        "extra": {kind: content for kind, content in display.data.items() if kind not in _FORMATS},
        "chart": charts.translate(chart) if chart else None,
    }
