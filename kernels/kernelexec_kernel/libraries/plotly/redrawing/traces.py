"""Draws each kind of Plotly trace on a page."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

import numpy as np

from kernelexec_kernel.libraries.matplotlib import marks
from kernelexec_kernel.libraries.plotly.redrawing import overlays
from kernelexec_kernel.libraries.plotly.redrawing.page import (
    POINTS,
    Page,
    Spec,
    axis_names,
    coordinates_of,
    faded,
    is_array,
    to_colour,
    to_dash,
    to_label,
    to_list,
    to_numbers,
)
from kernelexec_kernel.libraries.plotly.rules import STEPS, SYMBOLS, require, type_of
from kernelexec_kernel.workers.python.charts import plain

_BACKED = {"size": "small", "color": "black", "bbox": {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}}


class Traces:
    def __init__(self, page: Page, traces: list[Spec]) -> None:
        self._page = page
        self._numbered = [(index, each) for index, each in enumerate(traces) if each.get("visible", True) is True]
        self._traces = [each for _, each in self._numbered]
        self._stacks: dict[Any, Any] = {}
        self._slice_colours: dict[str, Any] = {}

    def draw(self) -> None:
        self._order_categories()
        for trace in self._traces:  # Facets share a colour scale, which has to span them all before any is drawn.
            self._colours(trace, "black")
        for index, trace in self._numbered:
            colour = self._page.palette[index % len(self._page.palette)]
            artist = getattr(self, "_" + type_of(trace).removesuffix("gl"))(trace, colour)
            if artist is not None and (name := plain(trace.get("name", f"trace {index}"))):
                artist.set_label(name)
                if trace.get("showlegend", len(self._traces) > 1):
                    self._page.legend.append((artist, name))

    def _order_categories(self) -> None:
        totals: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        for trace in self._traces:
            for side, name in enumerate(map(self._page.leader, axis_names(trace))):
                order = self._page.settings(name).get("categoryorder", "")
                if " " not in order or self._page.kind_of(name, to_list(trace.get("xy"[side], ()))) != "category":
                    continue
                labels, values = coordinates_of(trace)[:: -1 if side else 1]
                require(all(isinstance(each, str) for each in labels), "it sorts categories that are not text")
                weights = np.nan_to_num(to_numbers(values)) if order.startswith("total") else np.zeros(len(labels))
                for label, weight in zip(labels, weights):
                    totals[name][to_label(label)] += weight
        for name, each in totals.items():
            by, way = self._page.settings(name)["categoryorder"].split()
            key = each.__getitem__ if by == "total" else None
            self._page.order_categories(name, sorted(each, key=key, reverse=way == "descending"))

    def _colours(self, trace: Spec, usual: Any) -> Any:
        """Returns one colour for the trace, or one for each of its points."""
        marker = trace.get("marker", {})
        if not is_array(own := marker.get("color")):
            return faded(to_colour(own) or usual, marker, trace)
        if any(isinstance(each, str) for each in to_list(own)):
            return faded([to_colour(each) or usual for each in own], marker, trace)
        shades = to_numbers(own)
        colours = self._page.colour_scale(marker, shades).to_rgba(shades)
        colours[np.isnan(shades)] = 0.27, 0.27, 0.27, 1
        return faded(colours, marker, trace)

    def _scatter(self, trace: Spec, colour: Any) -> Any:
        names, given, marker = axis_names(trace), coordinates_of(trace), trace.get("marker", {})
        axes, line = self._page.plot(*names), trace.get("line", {})
        x, y = (self._page.positions(names, side, values) for side, values in enumerate(given))
        colour = to_colour(line.get("color")) or colour
        symbol, size = SYMBOLS[marker.get("symbol", "circle")], marker.get("size", 6)
        dots = self._colours(trace, colour)
        if "color" not in line and isinstance(marker.get("color"), str):
            colour = to_colour(marker["color"])
        mode = trace.get("mode", "lines+markers" if len(x) < 20 else "lines")
        labels = overlays.labels(trace, *given) if "text" in mode else []
        for label, *point in zip(labels, x, y):
            axes.annotate(label, point, (0, 5), textcoords="offset points", ha="center", fontsize="small")
        if "lines" in mode:
            require("markers" not in mode or not (is_array(size) or dots.ndim > 1), "a line's markers vary")
            style = {"linestyle": to_dash(line), "drawstyle": STEPS[line.get("shape", "linear")]}
            if "markers" in mode:
                style.update(marker=symbol, markersize=size * POINTS, markerfacecolor=dots, markeredgewidth=0)
            return axes.plot(x, y, color=faded(colour, trace), linewidth=line.get("width", 2) * POINTS, **style)[0]
        if is_array(size):
            size, dots = to_numbers(size) / marker.get("sizeref", 1), faded(dots, {"opacity": 0.7})
            size = np.sqrt(2 * size) if marker.get("sizemode") == "area" else size
        area = (size * POINTS) ** 2 if "markers" in mode else 0
        return axes.scatter(x, y, area, marker=symbol, color=dots, linewidths=0, zorder=2)

    def _bar(self, trace: Spec, colour: Any) -> Any:
        names, given, side = axis_names(trace), coordinates_of(trace), _side(trace)
        axes, mode = self._page.plot(*names), self._page.layout.get("barmode", "group")
        places, values = (self._page.positions(names, each, given[each]) for each in (side, 1 - side))
        offset, width = self._slot(trace, mode)
        require(self._page.kind(names[1 - side]) in ("number", ""), "its bars' lengths are not numbers")
        # Bars of one trace in one place are stacked even when they are grouped.
        pile = axes if mode in ("stack", "relative") else id(trace)
        bases = np.zeros(len(places)) if mode == "overlay" else self._stack(pile, places, values, mode != "stack")
        colours = self._colours(trace, colour)
        bars = (axes.barh if side else axes.bar)(places + offset, values, width, bases, color=colours)
        for bar, place in zip(bars, places):
            marks.mark(bar, place=place)
        if self._page.kind(names[side]) == "number" and (places % 1 == 0).all():  # Such as years.
            axes.locator_params("xy"[side], integer=True)
        if trace.get("textposition") != "none" and (labels := overlays.labels(trace, *given)):
            is_outside = trace.get("textposition") == "outside" and not bases.any()
            axes.bar_label(bars, labels, label_type="edge" if is_outside else "center", **_BACKED)
        return bars

    def _slot(self, trace: Spec, mode: str) -> tuple[float, float]:
        """Returns a bar's offset and width within the place that it may share."""
        names, side = axis_names(trace), _side(trace)
        peers = [each for each in self._traces if type_of(each) == "bar" and axis_names(each) == names]
        require({side} == set(map(_side, peers)), "its bars run both ways")
        require(self._page.settings(names[side]).get("type") != "log", "its bars stand on a log axis")
        groups = [each["offsetgroup"] for each in peers if each.get("offsetgroup")]
        if mode == "group":
            require(len(set(groups)) == len(groups), "it sets bar.offsetgroup")
        else:  # Plotly Express 5 always sets it, and only later versions heed it in these modes.
            is_old = getattr(sys.modules.get("plotly"), "__version__", "").startswith("5.")
            require(is_old or len({each.get("offsetgroup") for each in peers}) == 1, "it sets bar.offsetgroup")
        every = np.concatenate([self._page.positions(names, side, coordinates_of(each)[side]) for each in peers])
        gaps = np.diff(np.unique(every[np.isfinite(every)]))
        width = 0.8 * (gaps.min() if len(gaps) and self._page.kind(names[side]) != "category" else 1)
        sharers = list(map(id, peers)) if mode == "group" else [id(trace)]
        return width * ((sharers.index(id(trace)) + 0.5) / len(sharers) - 0.5), width / len(sharers)

    def _stack(self, pile: Any, places: Any, values: Any, by_sign: bool) -> Any:
        bases = []
        for place, value in zip(places.tolist(), np.nan_to_num(values).tolist()):
            key = pile, place, by_sign and value < 0
            bases.append(self._stacks.get(key, 0.0))
            self._stacks[key] = bases[-1] + value
        return np.array(bases)

    def _pie(self, trace: Spec, colour: Any) -> None:
        values = to_numbers(trace["values"]) if "values" in trace else np.ones(len(to_list(trace["labels"])))
        labels = to_list(trace.get("labels", range(len(values))))
        require((values >= 0).all() and None not in labels, "its pie has negative or missing values")
        totals: defaultdict[str, float] = defaultdict(float)
        for label, value in zip(map(to_label, labels), values):
            totals[label] += value
        own = dict(
            zip(map(to_label, labels[::-1]), to_list(trace.get("marker", {}).get("colors", ()))[: len(labels)][::-1])
        )
        require(len(own) in (0, len(totals)), "it colours only some slices")
        palette = list(map(to_colour, self._page.layout.get("piecolorway", ()))) or self._page.palette
        ranked = sorted(totals, key=totals.__getitem__, reverse=True) if trace.get("sort", True) else list(totals)
        shared = self._slice_colours
        for label in ranked:
            shared.setdefault(label, to_colour(own.get(label)) or palette[len(shared) % len(palette)])
        domain = trace.get("domain", {})
        self._page.figure.add_axes(self._page.place(domain.get("x"), domain.get("y"))).pie(
            [totals[each] for each in ranked],
            labels=ranked,
            colors=[to_colour(own.get(each)) or shared[each] for each in ranked],
            autopct="%.3g%%",
            startangle=90,
            counterclock=False,
            wedgeprops={"width": 1 - trace.get("hole", 0)},
            textprops=_BACKED,
        )


def _side(bar: Spec) -> int:
    """Returns the axis along which the bars stand: 0 for x, 1 for y."""
    return int(bar.get("orientation", "h" if "y" not in bar else "v") == "h")
