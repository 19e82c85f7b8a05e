"""Draws each kind of Plotly trace on a page."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable

from kernelexec_kernel.workers.python.charts.redrawing import overlays
from kernelexec_kernel.workers.python.charts.redrawing.page import (
    Page,
    Spec,
    axis_names,
    coordinates_of,
    is_array,
    to_array,
    to_colour,
    to_dash,
    to_label,
    type_of,
)
from kernelexec_kernel.workers.python.charts.summaries import plain

SUPPORTED = ("scatter", "scattergl", "bar", "histogram", "pie", "box", "violin", "heatmap")
_STEPS = {"hv": "steps-post", "vh": "steps-pre", "hvh": "steps-mid"}
_MILLISECONDS_A_DAY = 86_400_000
_AGGREGATES: dict[str, Any] = {"count": len, "sum": np.nansum, "avg": np.nanmean, "min": np.nanmin, "max": np.nanmax}


class Traces:
    def __init__(self, page: Page, traces: list[Spec]) -> None:
        self._page = page
        self._traces = traces
        self._stacks: dict[Any, float] = {}
        self._last_lines: dict[Any, tuple[Any, Any]] = {}

    def draw(self) -> None:
        self._order_categories()
        for index, trace in enumerate(self._traces):
            own = (to_colour(trace.get(part, {}).get("color")) for part in ("line", "marker"))
            colour = next(filter(None, own), to_colour(self._page.palette[index % len(self._page.palette)]))
            artist = getattr(self, "_" + type_of(trace).removesuffix("gl"))(trace, colour)
            if artist is not None and (name := plain(trace.get("name", ""))):
                artist.set_label(name)
                if trace.get("showlegend", len(self._traces) > 1):
                    self._page.legend.setdefault(name, artist)

    def _order_categories(self) -> None:
        totals: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        for trace in self._traces:
            for name, other in zip(axis_names(trace), "yx"):
                if name[0] not in trace or "categoryorder" not in self._page.settings(name):
                    continue
                labels, weights = to_array(trace[name[0]]), to_array(trace.get(other, []))
                if weights.dtype.kind != "f" or not len(weights):
                    weights = np.ones(len(labels))
                for label, weight in zip(labels.tolist() if labels.dtype.kind == "U" else (), np.nan_to_num(weights)):
                    totals[name][label] += weight
        for name, each in totals.items():
            self._page.order_categories(name, each)

    def _peers(self, trace: Spec) -> list[Spec]:
        return [
            each for each in self._traces if (type_of(each), axis_names(each)) == (type_of(trace), axis_names(trace))
        ]

    def _side_by_side(self, trace: Spec, mode: str, width: float) -> tuple[float, float]:
        """Returns the trace's offset and width within a slot that it may share."""
        peers = [id(each) for each in self._peers(trace)] if mode == "group" else [id(trace)]
        return width * ((peers.index(id(trace)) + 0.5) / len(peers) - 0.5), width / len(peers)

    def _stack(self, key: Any, places: Any, values: Any) -> Any:
        bases = []
        for place, value in zip(places.tolist(), np.nan_to_num(values).tolist()):
            bases.append(self._stacks.get((key, place, value < 0), 0.0))
            self._stacks[key, place, value < 0] = bases[-1] + value
        return np.array(bases)

    def _scatter(self, trace: Spec, colour: Any) -> Any:
        axes, marker = self._page.plot(*axis_names(trace)), trace.get("marker", {})
        x, y = (self._page.positions(trace, side, values) for side, values in enumerate(coordinates_of(trace)))
        mode = trace.get("mode", "lines+markers" if len(x) < 20 else "lines")
        overlays.draw_error_bars(axes, trace, x, y, colour)
        if "text" in mode:
            overlays.draw_labels(axes, trace, x, y)
        if "lines" in mode or trace.get("fill", "none") != "none":
            return self._line(axes, trace, x, y, colour, "o" if "markers" in mode else "")
        size = marker.get("size", 6) if "markers" in mode else 0
        if is_array(size):
            size = to_array(size) / marker.get("sizeref", 1)
            size = np.sqrt(size) if marker.get("sizemode") == "area" else size
        colours = self._colours(marker, colour)
        return axes.scatter(x, y, size**2, color=colours, alpha=marker.get("opacity"), linewidths=0)

    def _line(self, axes: Any, trace: Spec, x: Any, y: Any, colour: Any, marker: str) -> Any:
        line, fill = trace.get("line", {}), trace.get("fill")
        base = self._stack((axes, trace["stackgroup"]), x, y) if trace.get("stackgroup") else 0
        own = to_colour(trace.get("fillcolor"))
        paint = {"color": own or colour, "alpha": None if own else 0.4, "linewidth": 0}
        last = self._last_lines.get(axes)
        if trace.get("stackgroup") or fill == "tozeroy" or (fill == "tonexty" and not last):
            axes.fill_between(x, base, base + y, **paint)
        elif fill == "tonexty" and last:
            axes.fill(np.append(x, last[0][::-1]), np.append(y, last[1][::-1]), **paint)
        elif fill == "toself":
            axes.fill(x, y, **paint)
        self._last_lines[axes] = x, base + y
        style = {"linestyle": to_dash(line), "drawstyle": _STEPS.get(line.get("shape"), "default"), "marker": marker}
        return axes.plot(x, base + y, color=colour, **style)[0]

    def _colours(self, marker: Spec, usual: Any) -> Any:
        """Returns one colour for the trace, or one for each of its points."""
        own: Any = marker.get("color")
        if not is_array(own):
            return usual
        if (shades := to_array(own)).dtype.kind != "f":
            return [to_colour(each) or usual for each in own]
        colours, title = self._page.colour_scale(marker)
        scale: Any = ScalarMappable(cmap=colours)
        for trace in self._traces:  # Facets share a scale.
            other = trace.get("marker", {})
            if other is marker or (
                other.get("coloraxis", 0) == marker.get("coloraxis") and is_array(other.get("color"))
            ):
                limits = [*to_array(other["color"]), *(each for each in scale.get_clim() if each is not None)]
                scale.set_clim(np.nanmin(limits), np.nanmax(limits))
        return self._page.with_colour_bar(marker, scale, title).to_rgba(shades)

    def _bar(self, trace: Spec, colour: Any) -> Any:
        side = int(trace.get("orientation") == "h")
        coordinates = coordinates_of(trace)
        places = self._page.positions(trace, side, coordinates[side])
        every = [self._page.positions(each, side, coordinates_of(each)[side]) for each in self._peers(trace)]
        gaps = np.diff(np.unique(np.concatenate(every)))
        slot = 0.8 * (np.nanmin(gaps) if len(gaps) else 1)
        colours = self._colours(trace.get("marker", {}), colour)
        return self._bars(trace, side, places, coordinates[1 - side].astype(float), slot, colours)

    def _bars(self, trace: Spec, side: int, places: Any, values: Any, slot: float, colour: Any) -> Any:
        axes, mode = self._page.plot(*axis_names(trace)), self._page.layout.get("barmode", "group")
        offset, width = self._side_by_side(trace, mode, slot)
        if "base" in trace:
            starts = to_array(trace["base"] if is_array(trace["base"]) else [trace["base"]])
            bases = self._page.positions(trace, 1 - side, starts)
            values = values / _MILLISECONDS_A_DAY if starts.dtype.kind == "M" else values  # A timeline.
        else:
            bases = self._stack(axes if mode in ("stack", "relative") else id(trace), places, values)
        opacity = trace.get("opacity", trace.get("marker", {}).get("opacity"))
        bars = (axes.barh if side else axes.bar)(places + offset, values, width, bases, color=colour, alpha=opacity)
        ends = (places + offset, bases + values)[:: -1 if side else 1]
        overlays.draw_error_bars(axes, trace, ends[0], ends[1], "black")
        overlays.draw_bar_labels(axes, trace, bars)
        return bars

    def _histogram(self, trace: Spec, colour: Any) -> Any:
        side = int(trace.get("orientation", "v" if "x" in trace else "h") == "h")
        along, other = "xy"[side], "yx"[side]
        samples = to_array(trace[along])
        places = self._page.positions(trace, side, samples)
        every = np.concatenate([self._page.positions(each, side, to_array(each[along])) for each in self._peers(trace)])
        every = every[np.isfinite(every)]
        if samples.dtype.kind == "U":
            edges, fill = np.arange(every.max() + 2) - 0.5, 0.8
        else:
            bins = trace.get(f"nbins{along}") or int(np.clip(np.sqrt(len(every)), 5, 50))
            edges, fill = np.histogram_bin_edges(every, bins), 1
        slots = np.where(np.isfinite(places), np.searchsorted(edges[1:-1], places, "right"), -1)
        function = trace.get("histfunc", "count") if other in trace else "count"
        weights = places if function == "count" else to_array(trace[other])
        groups = (weights[slots == slot] for slot in range(len(edges) - 1))
        values = np.array([_AGGREGATES[function](group) if len(group) else 0 for group in groups], float)
        norm, width = trace.get("histnorm", ""), edges[1] - edges[0]
        if "percent" in norm or "probability" in norm:
            values *= (100 if norm == "percent" else 1) / values.sum()
        if "density" in norm:
            values /= width
        if trace.get("cumulative", {}).get("enabled"):
            values = values.cumsum()
        return self._bars(trace, side, edges[:-1] + width / 2, values, width * fill, colour)

    def _box(self, trace: Spec, colour: Any) -> Any:
        side = int(trace.get("orientation", "v" if "y" in trace else "h") == "h")
        values = to_array(trace["yx"[side]])
        name = trace.get("xy"[side] + "0", trace.get("name", " "))
        places = self._page.positions(trace, side, to_array(trace.get("xy"[side], [name] * len(values))))
        offset, width = self._side_by_side(trace, self._page.layout.get("boxmode", "overlay"), 0.7)
        slots = np.unique(places)
        turned = {"orientation": "horizontal"} if matplotlib.__version_info__ >= (3, 10) else {"vert": False}
        axes, groups = (
            self._page.plot(*axis_names(trace)),
            [values[(places == slot) & np.isfinite(values)] for slot in slots],
        )
        if type_of(trace) == "violin":
            drawn = axes.violinplot(groups, slots + offset, widths=width, showextrema=False, **(turned if side else {}))
            for body in drawn["bodies"]:
                body.set_color(colour)
            width /= 8
        drawn = axes.boxplot(
            groups,
            positions=slots + offset,
            widths=width * 0.85,
            manage_ticks=False,
            patch_artist=True,
            boxprops={"facecolor": colour},
            medianprops={"color": "black"},
            **(turned if side else {}),
        )
        return drawn["boxes"][0]

    _violin = _box

    def _pie(self, trace: Spec, colour: Any) -> None:
        values = to_array(trace["values"]) if "values" in trace else np.ones(len(trace["labels"]))
        labels = trace.get("labels", range(len(values)))
        totals: dict[str, float] = {}
        for label, value in zip(to_array(labels) if isinstance(labels, dict) else labels, np.nan_to_num(values)):
            name = to_label(label)
            totals[name] = totals.get(name, 0) + max(value, 0)
        domain = trace.get("domain", {})
        self._page.figure.add_axes(self._page.place(domain.get("x"), domain.get("y"))).pie(
            list(totals.values()),
            labels=list(totals),
            colors=[to_colour(each) or "grey" for each in self._page.layout.get("piecolorway", self._page.palette)],
            autopct="%.1f%%",
            startangle=90,
            counterclock=False,
            wedgeprops={"width": 1 - trace.get("hole", 0)},
        )

    def _heatmap(self, trace: Spec, colour: Any) -> None:
        axes, cells = self._page.plot(*axis_names(trace)), trace["z"]
        z = to_array(cells) if isinstance(cells, dict) else np.array([to_array(row) for row in cells])
        x, y = (
            self._page.positions(trace, side, to_array(trace[name])) if name in trace else np.arange(z.shape[-1 - side])
            for side, name in enumerate("xy")
        )
        if z.ndim == 1:  # One cell for each x and y.
            (x, columns), (y, rows) = (np.unique(each, return_inverse=True) for each in (x, y))
            z, flat = np.full((len(y), len(x)), np.nan), z
            z[rows, columns] = flat
        colours, title = self._page.colour_scale(trace)
        self._page.with_colour_bar(trace, axes.pcolormesh(x, y, z, cmap=colours, shading="auto"), title)
        if trace.get("texttemplate") and z.shape == (len(y), len(x)) and z.size <= 400:
            for (row, column), value in np.ndenumerate(z):
                backing = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
                axes.text(x[column], y[row], f"{value:.3g}", ha="center", va="center", bbox=backing)
