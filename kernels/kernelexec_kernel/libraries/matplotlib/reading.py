"""Reads a drawn Matplotlib figure as data, in the shape of the host's `Chart`."""

from __future__ import annotations

import contextlib
import datetime
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer, ErrorbarContainer, StemContainer
from matplotlib.patches import Wedge

from kernelexec_kernel.libraries.matplotlib import bars, marks
from kernelexec_kernel.libraries.matplotlib.legends import Legend
from kernelexec_kernel.libraries.matplotlib.scales import Scale, UnsureError, is_time, number, numbers, text, to_label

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
        self._legend = Legend(axes)
        self._horizontal = False
        self._truncated = False

    def read(self) -> Data:
        slices, boxes, columns = self._slices(), self._boxes(), self._bars()
        series = self._series(beside_bars=bool(columns))
        kinds = {"pie": slices, "box": boxes, "histogram": columns and "start" in columns[0], "bar": columns}
        kind = next((kind for kind, found in kinds.items() if found), series[0]["type"] if series else "unknown")
        chart = {"type": kind, "series": series, "bars": columns, "slices": slices, "boxes": boxes}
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

    @contextlib.contextmanager
    def _unless_unsure(self) -> Iterator[None]:
        try:
            yield
        except UnsureError:
            self._truncated = True

    def _along(self, horizontal: bool) -> Scale:
        self._horizontal = horizontal
        return self._y if horizontal else self._x

    def _slices(self) -> list[Data]:
        wedges = [patch for patch in self._axes.patches if isinstance(patch, Wedge) and patch.get_visible()]
        wedges = self._first(wedges, min(MAX_POINTS, self._room))
        self._room -= len(wedges)
        return [
            {
                "label": self._legend.name(wedge),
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
            place = median.get_xydata()[:, int(mark["horizontal"])].mean(keepdims=True)
            scale = self._along(mark["horizontal"])
            if (self._x if mark["horizontal"] else self._y).is_time:
                self._truncated = True
                continue
            boxes.append(
                {
                    "label": scale.names(place)[0] or to_label(scale.values(place)[0]),
                    "group": self._legend.name(mark["body"]),
                    "outliers": [each for each in numbers(outliers[thin(outliers, MAX_OUTLIERS)]) if each is not None],
                    **{name: number(value) for name, value in mark["box"].items()},
                }
            )
        self._room -= len(boxes) * MAX_OUTLIERS
        return boxes

    def _bars(self) -> list[Data]:
        found: list[Data] = []
        for (name, scale, patches, starts, ends, values), kept in self._thinned([*self._bins(), *self._bar_groups()]):
            with self._unless_unsure():
                if patches:
                    places = bars.bar_places(scale, [patches[index] for index in kept], starts[kept], ends[kept])
                else:
                    places = bars.bin_places(scale, starts[kept], ends[kept])
                found += [{**place, "group": name, "value": each} for place, each in zip(places, numbers(values[kept]))]
        return found

    def _bins(self) -> Iterator[tuple[Any, ...]]:
        for patch in self._axes.patches:
            if "edges" in (mark := marks.read(patch)) and self._is_data(patch, patch.get_data_transform()):
                scale, edges = self._along(mark["horizontal"]), mark["edges"]
                yield self._legend.name(patch), scale, None, edges[:-1], edges[1:], mark["counts"]

    def _bar_groups(self) -> Iterator[tuple[Any, ...]]:
        for container in self._axes.containers:
            if not (isinstance(container, BarContainer) and container.patches) or "edges" in marks.read(container[0]):
                continue
            with self._unless_unsure():
                patches = [bar for bar in container if bar.axes and self._is_data(bar, bar.get_data_transform())]
                horizontal = container.orientation == "horizontal"
                if any(is_time(marks.read(bar).get("value")) for bar in patches):
                    raise UnsureError
                shapes = [(bar.get_x(), bar.get_y(), bar.get_width(), bar.get_height()) for bar in patches]
                starts, widths, lengths = (
                    np.array(shapes, float).reshape(-1, 4).T[[1, 3, 2] if horizontal else [0, 2, 3]]
                )
                if not widths.any():  # seaborn's stand-ins for the legend.
                    continue
                across = self._x if horizontal else self._y
                if across.is_time or across.has_categories:  # A length along such an axis is no value.
                    raise UnsureError
                scale, ends = self._along(horizontal), starts + widths
                values = np.array([bars.value_of(bar, length) for bar, length in zip(patches, lengths)])
                name = self._legend.name(*patches, owner=container)
                yield (
                    name,
                    scale,
                    None if bars.are_bins(scale, patches, starts, ends) else patches,
                    starts,
                    ends,
                    values,
                )

    def _is_data(self, artist: Any, transform: Any) -> bool:
        return bool(artist.get_visible() and transform == self._axes.transData)

    def _series(self, beside_bars: bool) -> list[Data]:
        series = []
        for (kind, name, has_dots, given, x, y), kept in self._thinned([*self._lines(beside_bars), *self._scatters()]):
            with self._unless_unsure():
                if any(len(each) != len(x) for each in given.values()):  # pandas has resampled it.
                    raise UnsureError
                own = {key: each[kept] for key, each in given.items()}
                points = {
                    key: scale.values(each[kept], own.get(key, ()), is_scattered=has_dots)
                    for key, scale, each in (("x", self._x, x), ("y", self._y, y))
                }
                if "keys" in own:
                    points["x"] = [to_label(each) for each in own["keys"]]
                series.append({"type": kind, "label": name, "length": len(x), **points})
        return series

    def _lines(self, beside_bars: bool) -> Iterator[tuple[Any, ...]]:
        with_errors = [each for each in self._axes.containers if isinstance(each, ErrorbarContainer)]
        stems = [each for each in self._axes.containers if isinstance(each, StemContainer)]
        owners = {container[0]: container for container in (*with_errors, *stems)}
        trimmings = {cap for each in with_errors for cap in each.lines[1]} | {each.baseline for each in stems}
        for line in self._axes.lines:
            if line in trimmings or "part_of_box" in marks.read(line) or not self._is_data(line, line.get_transform()):
                continue
            x, y = line.get_xydata().T
            if not len(x) or self._is_error_bar(line, beside_bars):
                continue
            with self._unless_unsure():
                given = self._given(line)
                label = given.pop("label", None)
                if "y" in marks.read_points(line) and not any(map(is_time, given["y"][:1])):
                    y = np.asarray(given["y"], float)  # Its own values, if it is stacked.
                kind = "scatter" if line.get_linestyle() == "None" else "line"
                yield kind, self._legend.name(line, owner=owners.get(line), label=label), _has_dots(line), given, x, y

    def _given(self, line: Any) -> dict[str, Any]:
        """Returns the values from which a line was made."""
        given = {key: np.ravel(each) for key, each in zip("xy", line.get_data())}
        noted = marks.read_points(line)
        # To mix two frequencies pandas draws its earlier lines again, on other days.
        is_moved = self._x.is_periodic and not noted and not isinstance(given["x"][0], (datetime.date, np.datetime64))
        if is_moved or "is_unsure" in marks.read(line):
            raise UnsureError
        if not noted:  # A single value stands for all.
            given = {key: np.broadcast_to(each, len(line.get_xydata())) for key, each in given.items()}
        return {**given, **noted}

    def _is_error_bar(self, line: Any, beside_bars: bool) -> bool:
        """seaborn draws error bars and a violin's whiskers as plain lines."""
        if not (1 < len(line.get_xydata()) < 10 and str(line.get_label()).startswith("_")) or marks.read_points(line):
            return False
        is_upright = not (self._horizontal or (self._y.has_categories and not self._x.has_categories))
        along, scale = line.get_xydata()[:, int(not is_upright)], self._x if is_upright else self._y
        is_stroke = np.isnan(along).any() or len(set(along)) == 1
        return bool(is_stroke and (beside_bars or scale.has_categories) and not _has_dots(line))

    def _scatters(self) -> Iterator[tuple[Any, ...]]:
        for dots in self._axes.collections:
            if not (isinstance(dots, PathCollection) and self._is_data(dots, dots.get_offset_transform())):
                continue
            if np.size(dots.get_offsets()):
                x, y = np.ma.filled(np.ma.asarray(dots.get_offsets(), float), np.nan).T
                for name, own in self._legend.groups(dots):
                    given = {key: each[own] for key, each in marks.read_points(dots).items()}
                    yield "scatter", name, True, given, x[own], y[own]


def _has_dots(line: Any) -> bool:
    return str(line.get_marker()) not in ("None", "none", "")
