"""A Plotly layout as a Matplotlib figure: its axes, their categories, the legend and the colour bars."""

from __future__ import annotations

import base64
import math
import re
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PathCollection
from matplotlib.colors import TABLEAU_COLORS, LinearSegmentedColormap, Normalize, is_color_like, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from kernelexec_kernel.libraries.matplotlib.rendering import LONGEST_EDGE
from kernelexec_kernel.libraries.plotly.rules import DASHES, require
from kernelexec_kernel.workers.python.charts import plain, title_of

_DATE = re.compile(r"(\d{4}-(?:0[1-9]|1[0-2])(?:-\d\d(?:[T ][\d:.]+)?)?)(?:Z|[+-]\d\d:?\d\d)?")
_MOST_TICKS = 60
POINTS = 0.72
"""Matplotlib measures in points, and this many make one of Plotly's pixels."""

Spec = dict[str, Any]


def style_of(layout: Spec) -> Any:
    """The colours behind the data are kept, since the data's own were chosen to show against them."""
    theme = layout.get("template", {}).get("layout", {})
    ink = to_colour(layout.get("font", {}).get("color") or theme.get("font", {}).get("color") or "#444")
    return {
        "figure.facecolor": to_colour(layout.get("paper_bgcolor") or theme.get("paper_bgcolor") or "white"),
        "axes.facecolor": to_colour(layout.get("plot_bgcolor") or theme.get("plot_bgcolor") or "white"),
        **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), ink),
        "text.parse_math": False,
        "axes.axisbelow": True,
        "axes.formatter.useoffset": False,
        "axes.formatter.limits": (-6, 12),
        "date.converter": "concise",
        "timezone": "UTC",
    }


def to_dash(line: Spec) -> Any:
    return DASHES[line.get("dash", "solid")]


def is_array(value: Any) -> bool:
    return isinstance(value, (list, dict))


def to_label(value: Any) -> str:
    return f"{value:.15g}" if isinstance(value, float) else plain(value)


def to_list(values: Any) -> list[Any]:
    if isinstance(values, dict):
        require("shape" not in values, "it has nested data")
        return list(np.frombuffer(base64.b64decode(values["bdata"]), values["dtype"]).astype(float).tolist())
    return list(values)


def to_numbers(values: Any) -> Any:
    values = to_list(values)
    require(not any(isinstance(each, (str, bool)) for each in values), "it has text where numbers belong")
    return np.array(values, float)


def to_colour(value: Any) -> Any:
    if value is None:
        return None
    if found := re.fullmatch(r"rgba?\(([\d.,\s]+)\)", str(value)):
        red, green, blue, *alpha = map(float, found[1].split(","))
        return (red / 255, green / 255, blue / 255, *alpha)
    require(
        re.fullmatch(r"#\w+|[A-Za-z]{3,}", str(value)) and is_color_like(value.lower()),
        f"it has the colour {value!r:.40}",
    )
    return value.lower()


def faded(colours: Any, *owners: Spec) -> Any:
    """Returns colours with the opacity of what they belong to."""
    return to_rgba_array(colours).squeeze() * [1, 1, 1, math.prod(each.get("opacity", 1) for each in owners)]


def coordinates_of(trace: Spec) -> tuple[list[Any], list[Any]]:
    given = {name: to_list(trace[name]) for name in "xy" if name in trace}
    count = min(map(len, given.values()), default=0)
    x, y = (given[name][:count] if name in given else list(range(count)) for name in "xy")
    return x, y


def axis_names(trace: Spec) -> tuple[str, str]:
    return trace.get("xaxis", "x"), trace.get("yaxis", "y")


class Page:
    def __init__(self, layout: Spec) -> None:
        self.layout = layout
        self.theme = layout.get("template", {}).get("layout", {})
        self.palette = list(
            map(to_colour, layout.get("colorway") or self.theme.get("colorway") or TABLEAU_COLORS.values())
        )
        size = (min(layout.get(side) or usual, LONGEST_EDGE) / 100 for side, usual in (("width", 800), ("height", 500)))
        self.figure: Any = Figure(figsize=(next(size), next(size)))
        self._axes: dict[tuple[str, str], Any] = {}
        self._kinds: dict[str, str] = {}
        self._categories: dict[str, dict[str, int]] = {}
        self.legend: list[Any] = []
        self._colour_bars: dict[Any, tuple[Any, Spec]] = {}

    def finish(self) -> Any:
        for names, axes in self._axes.items():
            for side, axis in enumerate((axes.xaxis, axes.yaxis)):
                self._finish_axis(names, side, axes, axis)
        edge = 0.99 if any("overlaying" in self.settings(y) for _, y in self._axes) else 0.92
        for scale, settings in self._colour_bars.values():
            if settings.get("showscale", True):
                place = self.figure.add_axes((edge, 0.1, 0.025, 0.78))
                self.figure.colorbar(scale, cax=place, label=title_of(settings.get("colorbar", {})))
                edge += 0.14
        if self.legend and self.layout.get("showlegend", True):
            title, columns = title_of(self.layout.get("legend", {})), 1 + len(self.legend) // 25
            place = {"loc": "upper left", "bbox_to_anchor": (edge, 0.89)}
            legend = self.figure.legend(*zip(*self.legend), title=title, ncols=columns, frameon=False, **place)
            for dots in legend.findobj(PathCollection):
                dots.set_sizes([30])
        self.figure.suptitle(title_of(self.layout), y=0.93, va="bottom")
        return self.figure

    def _finish_axis(self, names: tuple[str, str], side: int, axes: Any, axis: Any) -> None:
        settings, letter = self.settings(names[side]), "xy"[side]
        axis.set_label_text(title_of(settings))
        if categories := list(self._categories.get(self.leader(names[side]), ())):
            step = -(-len(categories) // (_MOST_TICKS // (1 + side)))
            axis.set_ticks(range(0, len(categories), step), categories[::step])
        elif settings.get("type") == "log":
            axes.set(**{f"{letter}scale": "log"})
            axis.set_major_formatter("{x:.12g}")
            axis.set_minor_formatter(_LogDigits())
        is_crowded = max(map(len, categories), default=0) * len(categories) > 80 * axes.get_position().width
        if letter == "x" and is_crowded:
            for label in axis.get_ticklabels():
                label.set(rotation=35, ha="right", rotation_mode="anchor")
        if limits := settings.get("range"):
            require("autorange" not in settings, "an axis has both a range and autorange")
            limits = self.places(names, side, limits)
            axes.set(**{f"{letter}lim": 10**limits if settings.get("type") == "log" else limits})
        if settings.get("autorange") == "reversed":
            axis.set_inverted(True)
        if settings.get("showticklabels") is False:
            axis.set_tick_params(which="both", label1On=False)

    def leader(self, name: str) -> str:
        """Returns the axis whose scale this one shares."""
        leader = str(self.settings(name).get("matches", name))
        is_alike = self.settings(leader).get("type") == self.settings(name).get("type")
        is_last = self.settings(leader).get("matches", leader) == leader
        require(leader[0] == name[0] and is_alike and is_last, "its axes match in an unusual way")
        return leader

    def settings(self, name: str) -> Spec:
        return dict(self.layout.get(f"{name[0]}axis{name[1:]}", {}))

    def place(self, across: Any, up: Any) -> tuple[float, ...]:
        (left, right), (bottom, top) = across or (0, 1), up or (0, 1)
        return 0.1 + 0.8 * left, 0.1 + 0.78 * bottom, 0.8 * (right - left), 0.78 * (top - bottom)

    def plot(self, x: str, y: str) -> Any:
        if (x, y) not in self._axes:
            require("overlaying" not in self.settings(x), "it has overlaid x axes")
            if under := self.settings(y).get("overlaying"):
                others = [self.settings(other).get("overlaying") for _, other in self._axes]
                require(under not in others and "matches" not in self.settings(y), "it has three y axes")
                self._axes[x, y] = self.plot(x, under).twinx()
            else:
                shared = {
                    f"share{name[0]}": axes
                    for names, axes in self._axes.items()
                    for name, other in zip((x, y), names)
                    if self.leader(name) == self.leader(other)
                }
                place = self.place(self.settings(x).get("domain"), self.settings(y).get("domain"))
                is_taken = any(np.allclose(each.get_position().bounds, place) for each in self._axes.values())
                require(not is_taken, "one subplot covers another")
                self._axes[x, y] = self.figure.add_axes(place, **shared)
                self._axes[x, y].grid(color="grey", alpha=0.2)
        return self._axes[x, y]

    def kind(self, name: str) -> str:
        """Returns `number`, `date` or `category`, or nothing for an axis with no data."""
        return self._kinds.get(self.leader(name), "")

    def positions(self, names: tuple[str, str], side: int, values: list[Any]) -> Any:
        """Returns where a trace's `values` lie along its x (0) or y (1) axis."""
        axes, name = self.plot(*names), names[side]
        kind = self.kind_of(name, values)
        if kind is None:
            return np.full(len(values), np.nan)
        require(self._kinds.setdefault(self.leader(name), kind) == kind, "an axis mixes numbers, dates or text")
        if kind == "number":
            return np.array(values, float)
        if kind == "date":
            moments = np.array([each and _DATE.sub(r"\1", each) for each in values], "datetime64[us]")
            axis = (axes.xaxis, axes.yaxis)[side]
            axis.update_units(moments)
            return np.asarray(axis.convert_units(moments))
        known, settings = self._categories.setdefault(self.leader(name), {}), self.settings(self.leader(name))
        for label in to_list(settings.get("categoryarray", ())):
            if settings.get("categoryorder", "array") == "array":
                known.setdefault(to_label(label), len(known))
        labels = (to_label(each) if each is not None and each == each else None for each in values)
        return np.array([None if each is None else known.setdefault(each, len(known)) for each in labels], float)

    def kind_of(self, name: str, values: list[Any]) -> str | None:
        types, wanted = set(map(type, values)) - {type(None)}, self.settings(name).get("type", "-")
        require(types <= {int, float} or types in ({str}, {bool}), "it has nested or mixed data")
        if not types or wanted == "category":
            return "category" if types else None
        texts = {each for each in values if each is not None} if types == {str} else set()
        kind = (
            "number" if types <= {int, float} else "date" if texts and all(map(_DATE.fullmatch, texts)) else "category"
        )
        require(wanted == "-" or kind == ("date" if wanted == "date" else "number"), "an axis's type converts its data")
        if kind == "category":
            # Plotly goes by the majority, and drops the other values.
            require(not any(map(_DATE.fullmatch, texts)), "an axis mixes dates and text")
            is_strict = self.theme.get("autotypenumbers") == "strict"
            require(
                is_strict or not any(re.fullmatch(r"[-+$%\d.,e\s]+", each) for each in texts), "its numbers are text"
            )
        return kind

    def places(self, names: tuple[str, str], side: int, values: list[Any]) -> Any:
        """Returns where the coordinates of a range, a shape or an annotation lie. They add no category."""
        if self.kind(names[side]) != "category":
            require(None not in values, "it has a partial range")
            return self.positions(names, side, values)
        known = self._categories[self.leader(names[side])]
        require(
            all(isinstance(each, str) == (to_label(each) in known) for each in values), "it names no known category"
        )
        return np.array([known.get(to_label(each), each) for each in values], float)

    def order_categories(self, name: str, labels: list[str]) -> None:
        """It has to come before anything is placed."""
        self._categories[name] = {label: index for index, label in enumerate(labels)}

    def colour_scale(self, owner: Spec, values: Any) -> Any:
        """Returns the scale for `values`. Traces with one `coloraxis` share it, so it may yet grow."""
        settings = self.layout.get(owner["coloraxis"], {}) if "coloraxis" in owner else owner
        key = owner.get("coloraxis", id(owner))
        if key not in self._colour_bars:
            stops = settings.get("colorscale") or self.theme.get("colorscale", {}).get("sequential")
            colours: Any = "viridis"
            if stops:
                colours = LinearSegmentedColormap.from_list("", [(at, to_colour(each)) for at, each in stops])
            self._colour_bars[key] = ScalarMappable(Normalize(np.inf, -np.inf), colours), settings
        scale, _ = self._colour_bars[key]
        low, high = settings.get("cmin"), settings.get("cmax")
        require((low is None) == (high is None), "it has a partial colour range")
        if low is None:
            low, high = min(np.nanmin(values), scale.norm.vmin), max(np.nanmax(values), scale.norm.vmax)
        scale.set_clim(low, high)
        return scale


class _LogDigits(LogFormatter):
    """Labels the minor ticks that Matplotlib would, in plain digits."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.12g}" if super().__call__(x, pos) else ""
