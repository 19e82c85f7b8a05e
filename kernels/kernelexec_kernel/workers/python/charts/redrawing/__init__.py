"""Draws a Plotly figure's common traces with Matplotlib, since Plotly's own renderer needs a browser."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style

from kernelexec_kernel.workers.python.charts.redrawing import overlays
from kernelexec_kernel.workers.python.charts.redrawing.page import Page, Spec, type_of
from kernelexec_kernel.workers.python.charts.redrawing.traces import SUPPORTED, Traces


def unsupported(spec: Spec) -> list[str]:
    return sorted({type_of(trace) for trace in spec["data"]} - set(SUPPORTED))


@contextlib.contextmanager
def redrawn(spec: Spec, advice: str) -> Iterator[Any]:
    """Yields the figure, in a style that the session's Matplotlib settings do not affect."""
    traces = [each for each in spec["data"] if type_of(each) in SUPPORTED and each.get("visible", True) is True]
    if not traces and (kinds := unsupported(spec)):
        raise ValueError(f"Plotly traces of type {', '.join(kinds)} cannot be redrawn. {advice}")
    style: Any = ["default", {"text.parse_math": False, "axes.axisbelow": True, "date.converter": "auto"}]
    with matplotlib.style.context(style), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        page = Page(spec.get("layout", {}))
        Traces(page, traces).draw()
        overlays.draw(page)
        yield page.finish()


def export(spec: Spec, kind: str, width: int | None, height: int | None, scale: float, advice: str) -> bytes:
    size = {name: value for name, value in (("width", width), ("height", height)) if value}
    content = io.BytesIO()
    with redrawn({**spec, "layout": {**spec.get("layout", {}), **size}}, advice) as figure:
        figure.savefig(content, format=kind.lower(), dpi=100 * scale, bbox_inches="tight")
    return content.getvalue()
