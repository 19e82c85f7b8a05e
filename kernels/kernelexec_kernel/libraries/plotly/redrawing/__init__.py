"""Draws a plain Plotly figure with Matplotlib, since Plotly's own renderer needs a browser.

`rules` lists the attributes that may be set. What depends on the data is refused where it is met.
"""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style

from kernelexec_kernel.libraries.plotly import rules
from kernelexec_kernel.libraries.plotly.redrawing import overlays
from kernelexec_kernel.libraries.plotly.redrawing.page import Page, Spec, style_of
from kernelexec_kernel.libraries.plotly.redrawing.traces import Traces


@contextlib.contextmanager
def redrawn(spec: Spec) -> Iterator[Any]:
    """Yields the figure, in a style that the session's settings do not affect, or raises `UnfaithfulError`."""
    try:
        rules.check(spec)
        layout = spec.get("layout", {})
        with matplotlib.style.context("default"), matplotlib.rc_context(style_of(layout)), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            page = Page(layout)
            Traces(page, spec["data"]).draw()
            overlays.draw(page)
            yield page.finish()
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise rules.UnfaithfulError("its data has an unusual form") from error


def export(spec: Spec, kind: str, width: int | None, height: int | None, scale: float) -> bytes:
    size = {name: value for name, value in (("width", width), ("height", height)) if value}
    content = io.BytesIO()
    if kind.lower() not in ("png", "jpg", "jpeg", "webp", "svg", "pdf", "eps"):
        raise ValueError(f"Invalid format {kind!r}. Use png, jpg, webp, svg or pdf")
    with redrawn({**spec, "layout": {**spec.get("layout", {}), **size}}) as figure:
        figure.savefig(content, format=kind.lower(), dpi=100 * scale, bbox_inches="tight")
    return content.getvalue()
