"""Turns a Matplotlib figure into a display: its picture, and its data."""

from __future__ import annotations

import contextlib
import contextvars
import io
import warnings
from collections.abc import Iterator
from typing import Any

from kernelexec_kernel.libraries.matplotlib import fonts

LONGEST_EDGE = 4000
_MARGIN_INCHES = 0.1
_FARTHEST_INCHES = 40
_STRAY = "Something in a chart lies far outside it, and was cut off. Check the coordinates of its text and annotations."

Display = tuple[dict[str, Any], dict[str, Any]]
"""A display is its data and its metadata."""

is_watched = contextvars.ContextVar("is_watched", default=True)
"""This is true if a save is the cell's own. The ways to save call one another, and only the outermost counts."""


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    token = is_watched.set(False)
    try:
        yield
    finally:
        is_watched.reset(token)


def render(figure: Any) -> Display:
    image, notices = io.BytesIO(), []
    own_dpi, engine = figure.dpi, figure.get_layout_engine()
    with unwatched():
        try:
            figure.dpi = min(own_dpi, LONGEST_EDGE / max(figure.get_size_inches()))
            box = _extent(figure)
            if any(box.size > figure.get_size_inches() + _FARTHEST_INCHES):
                box, notices = box.intersection(box, figure.bbox_inches.padded(2)) or figure.bbox_inches, [_STRAY]
            figure._layout_engine = None  # The layout is done, and any engine would cost another drawing.
            dpi = min(figure.dpi, LONGEST_EDGE / max(box.size))
            figure.canvas.print_figure(image, format="png", dpi=dpi, bbox_inches=box)
        finally:
            figure.dpi, figure._layout_engine = own_dpi, engine
    data, metadata = describe(figure, "image/png", image.getvalue())
    metadata["kernelexec"]["notices"] += notices
    return data, metadata


def describe(figure: Any, mime_type: str, content: bytes) -> Display:
    """Returns a figure's display. `content` is a picture of the figure as it is now."""
    # In the metadata, which is all that a stock kernel's display has room for.
    extras: dict[str, Any] = {"notices": fonts.take_notices()}
    with contextlib.suppress(Exception), warnings.catch_warnings():  # The picture matters more than its data.
        warnings.simplefilter("ignore")
        from kernelexec_kernel.libraries.matplotlib.reading import read_figure

        extras["chart"] = read_figure(figure)
    return {mime_type: content, "text/plain": repr(figure)}, {"kernelexec": extras}


def _extent(figure: Any) -> Any:
    """Returns what `bbox_inches="tight"` finds, without its trial drawing where everything is in place before one."""
    from matplotlib.backends.backend_agg import RendererAgg
    from matplotlib.layout_engine import PlaceHolderLayoutEngine

    lays_out = not isinstance(figure.get_layout_engine(), (PlaceHolderLayoutEngine, type(None)))
    if lays_out or any(axes.name != "rectilinear" for axes in figure.axes):
        figure.draw_without_rendering()
    ruler = RendererAgg(1, 1, figure.dpi)  # type: ignore[no-untyped-call]
    return figure.get_tightbbox(ruler).padded(_MARGIN_INCHES)
