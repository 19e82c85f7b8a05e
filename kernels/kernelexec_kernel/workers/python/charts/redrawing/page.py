"""A Plotly layout as a Matplotlib figure: its axes, their categories, the legend and the colour bars."""

from __future__ import annotations

import base64
import contextlib
import re
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, is_color_like
from matplotlib.figure import Figure

from kernelexec_kernel.workers.python.charts.rendering import LONGEST_EDGE
from kernelexec_kernel.workers.python.charts.summaries import title_of

_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")
_DASHES = {"dash": "--", "longdash": "--", "dot": ":", "dashdot": "-."}

Spec = dict[str, Any]
_MOST_TICKS = 40


def to_dash(line: Spec) -> str:
    return _DASHES.get(line.get("dash", ""), "-")


def is_array(value: Any) -> bool:
    return isinstance(value, (list, dict))


def to_label(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def type_of(trace: Spec) -> str:
    return str(trace.get("type", "scatter"))


def to_array(values: Any) -> Any:
    """Numbers, dates or text."""
    if isinstance(values, dict):
        flat = np.frombuffer(base64.b64decode(values["bdata"]), values["dtype"]).astype(float)
        return flat.reshape([int(side) for side in str(values.get("shape", -1)).split(",")])
    sample = next((each for each in values if isinstance(each, (str, bool))), None)
    if sample is None:
        return np.array(values, float)
    if _DATE.match(str(sample)):
        with contextlib.suppress(ValueError, TypeError):
            return np.array([each and re.sub(r"Z$|[+-]\d\d:\d\d$", "", each) for each in values], "datetime64[ms]")
    return np.array([str(each) for each in values])


def to_colour(value: Any) -> Any:
    if not isinstance(value, str):
        return None
    if value.startswith("rgb"):
        red, green, blue, *alpha = map(float, re.findall(r"[\d.]+", value))
        return (red / 255, green / 255, blue / 255, *alpha)
    return value if is_color_like(value) else None


def coordinates_of(trace: Spec) -> tuple[Any, Any]:
    count = np.arange(len(to_array(trace.get("y", trace.get("x", [])))), dtype=float)
    x, y = (to_array(trace[name]) if name in trace else count for name in "xy")
    return x[: len(y)], y[: len(x)]


def axis_names(trace: Spec) -> tuple[str, str]:
    return trace.get("xaxis", "x"), trace.get("yaxis", "y")


class Page:
    def __init__(self, layout: Spec) -> None:
        self.layout = layout
        self._defaults = layout.get("template", {}).get("layout", {})
        self.palette = layout.get("colorway") or self._defaults.get("colorway") or [f"C{n}" for n in range(10)]
        size = (min(layout.get(side) or usual, LONGEST_EDGE) / 100 for side, usual in (("width", 800), ("height", 500)))
        self.figure: Any = Figure(figsize=(next(size), next(size)))
        self._axes: dict[tuple[str, str], Any] = {}
        self._categories: dict[str, dict[str, int]] = {}
        self.legend: dict[str, Any] = {}
        self._colour_bars: dict[Any, tuple[Any, str]] = {}

    def finish(self) -> Any:
        for names, axes in self._axes.items():
            for name, axis in zip(names, (axes.xaxis, axes.yaxis)):
                self._finish_axis(name, axes, axis)
        edge = 0.92 + 0.07 * any("overlaying" in self.settings(y) for _, y in self._axes)
        for mapped, title in self._colour_bars.values():
            self.figure.colorbar(mapped, cax=self.figure.add_axes((edge, 0.1, 0.025, 0.78)), label=title)
            edge += 0.12
        if self.legend and self.layout.get("showlegend", True):
            title = title_of(self.layout.get("legend", {}))
            entries = list(self.legend.values())[:30], list(self.legend)[:30]
            self.figure.legend(*entries, title=title, loc="upper left", bbox_to_anchor=(edge, 0.89), frameon=False)
        self.figure.suptitle(title_of(self.layout), y=0.93, va="bottom")
        return self.figure

    def _finish_axis(self, name: str, axes: Any, axis: Any) -> None:
        settings, letter = self.settings(name), name[0]
        axis.set_label_text(title_of(settings))
        if categories := list(self._categories.get(settings.get("matches", name), ())):
            step = -(-len(categories) // _MOST_TICKS)
            axis.set_ticks(range(0, len(categories), step), categories[::step])
        elif settings.get("type") == "log":
            axes.set(**{f"{letter}scale": "log"})
        is_crowded = sum(map(len, categories)) > 70 * axes.get_position().width or axis.have_units()
        if letter == "x" and is_crowded:
            for label in axis.get_ticklabels():
                label.set(rotation=35, ha="right")
        limits = settings.get("range", ())
        if len(limits) == 2 and all(isinstance(each, (int, float)) for each in limits):
            axes.set(**{f"{letter}lim": [10**each if settings.get("type") == "log" else each for each in limits]})
        if settings.get("autorange") == "reversed":
            axis.set_inverted(True)
        if settings.get("showticklabels") is False:
            axis.set_tick_params(label1On=False)

    def settings(self, name: str) -> Spec:
        return dict(self.layout.get(f"{name[0]}axis{name[1:]}", {}))

    def place(self, across: Any, up: Any) -> tuple[float, ...]:
        (left, right), (bottom, top) = across or (0, 1), up or (0, 1)
        return 0.1 + 0.8 * left, 0.1 + 0.78 * bottom, 0.8 * (right - left), 0.78 * (top - bottom)

    def plot(self, x: str, y: str) -> Any:
        if (x, y) not in self._axes:
            if (under := self.settings(y).get("overlaying", y)) not in (y, "free"):
                self._axes[x, y] = self.plot(x, under).twinx()
            else:
                shared = {
                    f"share{name[0]}": axes
                    for names, axes in self._axes.items()
                    for name, other in zip((x, y), names)
                    if self.settings(name).get("matches", name) == self.settings(other).get("matches", other)
                }
                place = self.place(self.settings(x).get("domain"), self.settings(y).get("domain"))
                self._axes[x, y] = self.figure.add_axes(place, **shared)
                self._axes[x, y].grid(color="0.92")
        return self._axes[x, y]

    def positions(self, trace: Spec, side: int, values: Any) -> Any:
        """Returns where `values` lie along the trace's x (0) or y (1) axis."""
        name = axis_names(trace)[side]
        settings, axes = self.settings(name), self.plot(*axis_names(trace))
        if values.dtype.kind == "M":
            axis = (axes.xaxis, axes.yaxis)[side]
            axis.update_units(values)
            return np.asarray(axis.convert_units(values))
        if values.dtype.kind != "U" and settings.get("type") != "category":
            return values
        known = self._categories.setdefault(settings.get("matches", name), {})
        labels = list(map(to_label, values.tolist()))
        for label in settings.get("categoryarray", ()) if settings.get("categoryorder", "array") == "array" else ():
            known.setdefault(str(label), len(known))
        return np.array([known.setdefault(label, len(known)) for label in labels], float)

    def order_categories(self, name: str, totals: dict[str, float]) -> None:
        """Follows the axis's `categoryorder`. It has to come before anything is placed."""
        settings = self.settings(name)
        rule, _, direction = settings.get("categoryorder", "").partition(" ")
        if totals and rule in ("category", "total", "sum"):
            ranked = sorted((0 if rule == "category" else total, label) for label, total in totals.items())
            ranked = ranked[::-1] if direction == "descending" else ranked
            known = self._categories.setdefault(settings.get("matches", name), {})
            for _, label in ranked:
                known.setdefault(label, len(known))

    def colour_scale(self, owner: Spec) -> tuple[Any, str]:
        settings = self.layout.get(owner.get("coloraxis", ""), owner)
        stops = settings.get("colorscale") or self._defaults.get("colorscale", {}).get("sequential")
        title = title_of(settings.get("colorbar", {}))
        if not isinstance(stops, list):
            return "viridis", title
        return LinearSegmentedColormap.from_list("", [(at, to_colour(each)) for at, each in stops]), title

    def with_colour_bar(self, owner: Spec, mapped: Any, title: str) -> Any:
        first, _ = self._colour_bars.setdefault(owner.get("coloraxis", id(owner)), (mapped, title))
        limits = (*first.get_clim(), *mapped.get_clim())
        mapped.set_norm(first.norm)
        mapped.set_clim(min(limits), max(limits))
        return mapped
