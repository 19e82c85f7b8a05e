"""What Plotly draws on top of the data: labels, error bars, shapes and annotations."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.patches import PathPatch, Rectangle
from matplotlib.path import Path
from matplotlib.transforms import blended_transform_factory

from kernelexec_kernel.libraries.plotly.redrawing.page import (
    POINTS,
    Page,
    Spec,
    faded,
    is_array,
    to_colour,
    to_dash,
    to_label,
    to_list,
    to_numbers,
)
from kernelexec_kernel.libraries.plotly.rules import PLACEHOLDER, require
from kernelexec_kernel.workers.python.charts import plain

_MOST_LABELS = 400


def draw(page: Page) -> None:
    for key, draw_one in (("shapes", _draw_shape), ("annotations", _draw_note)):
        require(len(page.layout.get(key, ())) <= _MOST_LABELS, f"it has over {_MOST_LABELS} {key}")
        for each in page.layout.get(key, ()):
            draw_one(page, each)


def labels(trace: Spec, x: list[Any], y: list[Any]) -> list[str]:
    """Returns the text of each point, or nothing."""
    if "text" not in trace and not trace.get("texttemplate"):
        return []
    require(len(x) <= _MOST_LABELS, f"it has over {_MOST_LABELS} text labels")
    text = trace.get("text", "")
    fields = {"x": x, "y": y, "text": to_list(text) if is_array(text) else [text] * len(x)}

    def fill(index: int, found: re.Match[str]) -> str:
        value = fields[found[1]][index]
        if value is None or value != value:
            return ""
        if found[2]:
            return format(float(value), found[2])
        return f"{float(f'{value:.7g}'):.15g}" if isinstance(value, float) and abs(value) < 1e5 else to_label(value)

    template = plain(trace.get("texttemplate") or "%{text}")
    return [PLACEHOLDER.sub(partial(fill, index), template) for index in range(len(x))]


def _locate(page: Page, owner: Spec, xs: list[Any], ys: list[Any]) -> tuple[Any, Any, Any, Any]:
    """Returns what to draw on, the transform, and the coordinates, each of which is in data, on the axes or on the
    paper.
    """
    references = [owner.get(f"{letter}ref", letter) for letter in "xy"]
    names = [letter if each == "paper" else each.split()[0] for letter, each in zip("xy", references)]
    axes = None if references == ["paper"] * 2 else page.plot(*names)
    paper = page.place(None, None)
    transforms, coordinates = [], []
    for side, (reference, values) in enumerate(zip(references, (xs, ys))):
        if reference == "paper" or not axes:
            transform, values = page.figure.transFigure, paper[side] + paper[side + 2] * to_numbers(values)
        elif reference.endswith(" domain"):
            transform, values = axes.transAxes, to_numbers(values)
        else:
            transform, values = axes.transData, page.places((names[0], names[1]), side, values)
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
    }[shape.get("type", "rect")]
    theme = page.theme.get("shapedefaults", {})
    shape, line = {**theme, **shape}, {**theme.get("line", {}), **shape.get("line", {})}
    fill, edge = to_colour(shape.get("fillcolor")), to_colour(line.get("color")) or rcParams["text.color"]
    patch.set(transform=transform, linewidth=line.get("width", 2) * POINTS, linestyle=to_dash(line))
    patch.set(facecolor=faded(fill or (0, 0, 0, 0), shape), edgecolor=faded(edge, shape))
    patch.set_zorder(0.6 if shape.get("layer") == "below" else 3)
    owner.add_artist(patch)


def _draw_note(page: Page, note: Spec) -> None:
    """Titles of subplots and facets are annotations too."""
    owner, transform, (x,), (y,) = _locate(page, note, [note["x"]], [note["y"]])
    for letter in "xy":  # Plotly's versions disagree on whether these are logarithms.
        reference = note.get(f"{letter}ref", letter)
        require(page.settings(reference).get("type") != "log", "it has an annotation on a log axis")
    anchors = {"ha": note.get("xanchor"), "va": note.get("yanchor")}
    style = {key: each if each in ("left", "right", "top", "bottom") else "center" for key, each in anchors.items()}
    style["rotation"] = -float(note.get("textangle", 0))
    style["color"] = to_colour(note.get("font", {}).get("color")) or rcParams["text.color"]
    style["bbox"] = {"facecolor": to_colour(note.get("bgcolor")) or "none", "linewidth": 0}
    text = plain(note.get("text", ""))
    if note.get("showarrow", True):
        require(owner is not page.figure, "it has an arrow outside its axes")
        offset = note.get("ax", -10), -note.get("ay", -30)
        owner.annotate(
            text,
            (x, y),
            offset,
            transform,
            "offset pixels",
            {"arrowstyle": "->", "color": rcParams["text.color"]},
            **style,
        )
    else:
        owner.text(x, y, text, transform=transform, **style)
