"""What Plotly draws on top of the data: labels, error bars, shapes and annotations."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
from matplotlib.patches import Ellipse, PathPatch, Rectangle
from matplotlib.path import Path
from matplotlib.transforms import blended_transform_factory

from kernelexec_kernel.workers.python.charts.redrawing.page import (
    Page,
    Spec,
    is_array,
    to_array,
    to_colour,
    to_dash,
    to_label,
)
from kernelexec_kernel.workers.python.charts.summaries import plain

_MOST_LABELS = 200


def draw(page: Page) -> None:
    for key, draw_one in (("shapes", _draw_shape), ("annotations", _draw_note)):
        for each in page.layout.get(key, ())[:_MOST_LABELS]:
            with contextlib.suppress(KeyError, TypeError, ValueError):  # The data matters more than its trimmings.
                draw_one(page, each)


def draw_labels(axes: Any, trace: Spec, x: Any, y: Any) -> None:
    for label, *point in zip(_labels(trace.get("text"), len(x)), x, y):
        axes.annotate(label, point, (0, 5), textcoords="offset points", ha="center", fontsize="small")


def draw_bar_labels(axes: Any, trace: Spec, bars: Any) -> None:
    labels = _labels(trace.get("text", list(bars.datavalues) if "texttemplate" in trace else None), len(bars))
    if len(labels) == len(bars) and trace.get("textposition") != "none":
        place = "edge" if trace.get("textposition") == "outside" else "center"
        axes.bar_label(bars, labels, label_type=place, fontsize="small")


def draw_error_bars(axes: Any, trace: Spec, x: Any, y: Any, colour: Any) -> None:
    for letter in "xy":
        error = trace.get(f"error_{letter}", {})
        if "array" in error and error.get("visible", True):
            spans = [abs(to_array(each)) for each in (error.get("arrayminus", error["array"]), error["array"])]
            if all(len(each) == len(x) for each in spans):
                axes.errorbar(x, y, **{f"{letter}err": spans}, fmt="none", ecolor=colour, capsize=3)


def _labels(text: Any, count: int) -> list[str]:
    if text is None or count > _MOST_LABELS:
        return []
    given = to_array(text).tolist() if isinstance(text, dict) else text if is_array(text) else [text] * count
    return [plain(f"{each:.6g}" if isinstance(each, float) else to_label(each or "")) for each in given]


def _locate(page: Page, owner: Spec, xs: list[Any], ys: list[Any]) -> tuple[Any, Any, Any, Any]:
    """Returns what to draw on, the transform, and the coordinates, each of which is in data, on the axes or on the
    paper.
    """
    references = [owner.get(f"{letter}ref", letter) for letter in "xy"]
    names = [letter if each == "paper" else each.split()[0] for letter, each in zip("xy", references)]
    axes = None if references == ["paper"] * 2 else page.plot(*names)
    paper = page.place(None, None)
    transforms, coordinates = [], []
    for side, (reference, values) in enumerate(zip(references, map(to_array, (xs, ys)))):
        if reference == "paper" or not axes:
            transform, values = page.figure.transFigure, paper[side] + paper[side + 2] * values
        elif reference.endswith(" domain"):
            transform = axes.transAxes
        else:
            transform, values = axes.transData, page.positions(dict(zip(("xaxis", "yaxis"), names)), side, values)
            axes.update_datalim(np.column_stack([values, values]), updatex=not side, updatey=bool(side))
            axes.autoscale_view()
        transforms.append(transform)
        coordinates.append(values)
    return axes or page.figure, blended_transform_factory(*transforms), coordinates[0], coordinates[1]


def _draw_shape(page: Page, shape: Spec) -> None:
    owner, transform, (x0, x1), (y0, y1) = _locate(page, shape, [shape["x0"], shape["x1"]], [shape["y0"], shape["y1"]])
    patch = {
        "line": PathPatch(Path([(x0, y0), (x1, y1)])),
        "rect": Rectangle((x0, y0), x1 - x0, y1 - y0),
        "circle": Ellipse(((x0 + x1) / 2, (y0 + y1) / 2), x1 - x0, y1 - y0),
    }[shape.get("type", "rect")]
    line = shape.get("line", {})
    patch.set(transform=transform, facecolor=to_colour(shape.get("fillcolor")) or "none", alpha=shape.get("opacity"))
    patch.set(
        edgecolor=to_colour(line.get("color")) or "0.2", linewidth=line.get("width", 1.5), linestyle=to_dash(line)
    )
    owner.add_artist(patch)


def _draw_note(page: Page, note: Spec) -> None:
    """Titles of subplots and facets are annotations too."""
    owner, transform, (x,), (y,) = _locate(page, note, [note.get("x", 0.5)], [note.get("y", 0.5)])
    anchors = {"ha": note.get("xanchor"), "va": note.get("yanchor")}
    style = {key: each if each in ("left", "right", "top", "bottom") else "center" for key, each in anchors.items()}
    style["rotation"] = -float(note.get("textangle", 0))
    text = plain(note.get("text", ""))
    if note.get("showarrow", True) and owner is not page.figure:
        offset = note.get("ax", -10), -note.get("ay", -30)
        owner.annotate(text, (x, y), offset, transform, "offset pixels", {"arrowstyle": "->"}, **style)
    else:
        owner.text(x, y, text, transform=transform, **style)
