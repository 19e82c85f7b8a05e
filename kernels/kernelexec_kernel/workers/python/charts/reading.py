"""Reads a drawn Matplotlib figure as data, in the shape of the host's `Chart`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgb
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Wedge

from kernelexec_kernel.workers.python.charts import marks
from kernelexec_kernel.workers.python.charts.scales import Scale, number, numbers, text

MAX_POINTS = 500
MAX_SERIES = 50
MAX_OUTLIERS = 20
MAX_SUBPLOTS = 50
MAX_ITEMS = 5000
"""A figure's data has at most this many points, bars, slices and boxes. Its subplots get equal shares."""
_FEWEST_POINTS = 10

Data = dict[str, Any]


def read_figure(figure: Any) -> Data:
    every = [axes for axes in figure.axes if axes.get_visible() and axes.has_data() and not hasattr(axes, "_colorbar")]
    plots = [_read_axes(axes, MAX_ITEMS // min(len(every), MAX_SUBPLOTS)) for axes in every[:MAX_SUBPLOTS]]
    title = text(figure._suptitle.get_text()) if figure._suptitle else None
    if len(plots) == 1:
        return {**plots[0], "title": ": ".join(filter(None, (title, plots[0]["title"]))) or None}
    kind = "subplots" if plots else "unknown"
    return {"type": kind, "title": title, "subplots": plots, "truncated": len(every) > len(plots)}


def _read_axes(axes: Any, room: int) -> Data:
    title = text(axes.get_title() or axes.get_title("left") or axes.get_title("right"))
    try:
        return {"title": title, **(_Plot(axes, room).read() if axes.name != "3d" else {"type": "unknown"})}
    except Exception:  # Libraries put all sorts of artists on axes, and one odd subplot should cost no other.
        return {"title": title, "type": "unknown"}


def thin(values: Any, most: int) -> Any:
    """Returns the indices to keep: the first, the last, and the lowest and highest of each stretch."""
    count = len(values)
    if count <= most:
        return np.arange(count)
    width = math.ceil(count / max(1, (most - 2) // 2))
    starts = np.arange(0, count, width)
    kept = [np.array([0, count - 1])]
    for extreme in (np.fmin, np.fmax):
        hits = np.flatnonzero(values == np.repeat(extreme.reduceat(values, starts), width)[:count])
        # A stretch with no number in it keeps its start, so that the gap still shows.
        first = np.append(hits, count)[np.searchsorted(hits, starts)]
        kept.append(np.where(first < np.minimum(starts + width, count), first, starts))
    return np.unique(np.concatenate(kept))


class _Plot:
    def __init__(self, axes: Any, room: int) -> None:
        self._axes = axes
        self._room = room
        self._x, self._y = Scale(axes.xaxis), Scale(axes.yaxis)
        self._legend = _legend_colours(axes)
        self._horizontal = False
        self._truncated = False

    def read(self) -> Data:
        slices, boxes, bars = self._slices(), self._boxes(), self._bars()
        series = self._series(beside_bars=bool(bars))
        kinds = {"pie": slices, "box": boxes, "histogram": bars and "start" in bars[0], "bar": bars}
        kind = next((kind for kind, found in kinds.items() if found), series[0]["type"] if series else "unknown")
        chart = {"type": kind, "series": series, "bars": bars, "slices": slices, "boxes": boxes}
        if not slices:
            chart.update(x_axis=self._x.describe(), y_axis=self._y.describe())
        return {**chart, "horizontal": self._horizontal, "truncated": self._truncated}

    def _first(self, items: list[Any], most: int) -> list[Any]:
        self._truncated |= len(items) > most
        return items[:most]

    def _thinned(self, groups: list[Any]) -> Iterator[tuple[Any, Any]]:
        """Yields each group, whose last member is its values, with the indices of those that there is room for."""
        groups = self._first(groups, min(MAX_SERIES, self._room // _FEWEST_POINTS))
        most = min(MAX_POINTS, self._room // max(1, len(groups)))
        for group in groups:
            kept = thin(group[-1], most)
            self._truncated |= len(kept) < len(group[-1])
            self._room -= len(kept)
            yield group, kept

    def _name(self, artist: Any, owner: Any = None) -> str | None:
        """Returns an artist's label, or else the legend's entry of the same colour, which is all that seaborn
        leaves.
        """
        labels = (str(each.get_label() or "_") for each in (owner, artist) if each is not None)
        return next((text(label) for label in labels if label[0] != "_"), self._legend.get(_colour(artist)))

    def _along(self, horizontal: bool) -> Scale:
        self._horizontal = horizontal
        return self._y if horizontal else self._x

    def _slices(self) -> list[Data]:
        wedges = [patch for patch in self._axes.patches if isinstance(patch, Wedge)]
        wedges = self._first(wedges, min(MAX_POINTS, self._room))
        self._room -= len(wedges)
        return [
            {
                "label": self._name(wedge),
                "value": marks.read(wedge).get("value"),
                "angle": round(float(abs(wedge.theta2 - wedge.theta1)), 4),
                "radius": float(wedge.r),
            }
            for wedge in wedges
        ]

    def _boxes(self) -> list[Data]:
        boxes = []
        medians = [line for line in self._axes.lines if "box" in marks.read(line)]
        for median in self._first(medians, self._room // MAX_OUTLIERS):
            mark = marks.read(median)
            outliers = np.sort(np.asarray(mark["outliers"], float))
            self._truncated |= len(outliers) > MAX_OUTLIERS
            position = median.get_xydata()[:, int(mark["horizontal"])].mean()
            boxes.append(
                {
                    "label": self._along(mark["horizontal"]).labels([position])[0],
                    "group": self._name(mark["body"]),
                    "outliers": [each for each in numbers(outliers[thin(outliers, MAX_OUTLIERS)]) if each is not None],
                    **{name: number(value) for name, value in mark["box"].items()},
                }
            )
        self._room -= len(boxes) * MAX_OUTLIERS
        return boxes

    def _bars(self) -> list[Data]:
        bars = []
        for (name, scale, is_histogram, starts, ends, values), kept in self._thinned(list(self._bar_groups())):
            starts, ends, values = starts[kept], ends[kept], numbers(values[kept])
            if is_histogram:
                for start, end, value in zip(scale.values(starts), scale.values(ends), values):
                    label = " to ".join(f"{each:.6g}" if isinstance(each, float) else each for each in (start, end))
                    bars.append({"label": label, "group": name, "value": value, "start": start, "end": end})
            else:
                labels = scale.labels((starts + ends) / 2)
                bars += [{"label": label, "group": name, "value": value} for label, value in zip(labels, values)]
        return bars

    def _bar_groups(self) -> Iterator[tuple[Any, ...]]:
        for patch in self._axes.patches:
            if "edges" in (mark := marks.read(patch)):
                scale, edges = self._along(mark["horizontal"]), mark["edges"]
                yield self._name(patch), scale, True, edges[:-1], edges[1:], mark["counts"]
        for container in self._axes.containers:
            if not (isinstance(container, BarContainer) and container.patches) or marks.read(container[0]):
                continue
            shapes = [(bar.get_x(), bar.get_y(), bar.get_width(), bar.get_height()) for bar in container if bar.axes]
            horizontal = container.orientation == "horizontal"
            columns = [1, 3, 2] if horizontal else [0, 2, 3]
            starts, widths, values = np.array(shapes, float).reshape(-1, 4).T[columns]
            if not widths.any():  # seaborn's stand-ins for the legend.
                continue
            scale, ends = self._along(horizontal), starts + widths
            # seaborn draws a histogram as bars that touch.
            touch = len(starts) > 2 and bool((abs(starts[1:] - ends[:-1]) <= abs(widths[1:]) * 1e-6).all())
            name = self._name(container[0], container)
            yield name, scale, touch and not scale.is_categorical, starts, ends, values

    def _series(self, beside_bars: bool) -> list[Data]:
        groups = [*self._lines(beside_bars), *self._scatters()]
        series = []
        for (kind, name, x, y), kept in self._thinned(groups):
            points = {"x": self._x.values(x[kept]), "y": self._y.values(y[kept])}
            series.append({"type": kind, "label": name, "length": len(x), **points})
        return series

    def _lines(self, beside_bars: bool) -> Iterator[tuple[Any, ...]]:
        with_errors = [each for each in self._axes.containers if isinstance(each, ErrorbarContainer)]
        owners = {container.lines[0]: container for container in with_errors}
        caps = {cap for container in with_errors for cap in container.lines[1]}
        for line in self._axes.lines:
            is_data = line.get_visible() and line.get_transform() == self._axes.transData
            if not is_data or line in caps or marks.read(line):
                continue
            x, y = line.get_xydata().T
            along = y if self._horizontal else x
            is_error_bar = beside_bars and len(x) < 10 and (np.isnan(along).any() or len(set(along)) == 1)
            if len(x) and not is_error_bar:
                kind = "scatter" if line.get_linestyle() == "None" else "line"
                yield kind, self._name(line, owners.get(line)), x, y

    def _scatters(self) -> Iterator[tuple[Any, ...]]:
        for dots in self._axes.collections:
            if not (isinstance(dots, PathCollection) and dots.get_visible() and np.size(dots.get_offsets())):
                continue
            x, y = np.ma.filled(np.ma.asarray(dots.get_offsets(), float), np.nan).T
            colours = np.asarray(dots.get_facecolor())
            groups = {}
            if len(colours) == len(x) > 1:
                rgb = (colours[:, :3] * 255).round() @ _RGB
                groups = {name: rgb == colour for colour, name in self._legend.items()}
            if groups and sum(map(np.count_nonzero, groups.values())) == len(x):
                yield from (("scatter", name, x[own], y[own]) for name, own in groups.items() if own.any())
            else:
                yield "scatter", self._name(dots), x, y


_RGB = np.array([65536, 256, 1])


def _colour(artist: Any) -> float | None:
    if isinstance(artist, Line2D):
        colour: Any = artist.get_color() if artist.get_linestyle() != "None" else artist.get_markerfacecolor()
    elif isinstance(artist, Patch):
        colour = artist.get_facecolor()
    elif isinstance(artist, PathCollection) and len(np.unique(np.asarray(artist.get_facecolor())[:99], axis=0)) == 1:
        colour = artist.get_facecolor()[0]
    else:
        return None
    return float((np.array(to_rgb(colour)) * 255).round() @ _RGB)


def _legend_colours(axes: Any) -> dict[Any, str | None]:
    """Returns the legend's entries that have a colour to themselves."""
    legend = axes.get_legend() or next(iter(axes.figure.legends), None)
    entries: dict[Any, list[str]] = {}
    for handle, label in zip(getattr(legend, "legend_handles", ())[:MAX_SERIES], legend.get_texts() if legend else ()):
        entries.setdefault(_colour(handle), []).append(label.get_text())
    return {colour: text(names[0]) for colour, names in entries.items() if colour is not None and len(names) == 1}
