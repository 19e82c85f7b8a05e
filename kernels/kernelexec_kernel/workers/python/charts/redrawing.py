"""Draws a Plotly figure's common traces with Matplotlib, since Plotly's own renderer needs a browser."""

from __future__ import annotations

import base64
import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.colors import LinearSegmentedColormap, is_color_like
from matplotlib.figure import Figure

from kernelexec_kernel.workers.python.charts.summaries import plain, title_of

_SUPPORTED = ("scatter", "scattergl", "bar", "histogram", "pie", "box", "heatmap")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")
_DASHES = {"dash": "--", "longdash": "--", "dot": ":", "dashdot": "-."}
_AGGREGATES: dict[str, Any] = {"count": len, "sum": np.nansum, "avg": np.nanmean, "min": np.nanmin, "max": np.nanmax}
_MOST_TICKS = 40
_LONGEST_EDGE = 4000

Spec = dict[str, Any]


def unsupported(spec: Spec) -> list[str]:
    return sorted({_type(trace) for trace in spec["data"]} - set(_SUPPORTED))


@contextlib.contextmanager
def redrawn(spec: Spec, advice: str) -> Iterator[Any]:
    """The figure, in a style that the session's Matplotlib settings do not affect."""
    traces = [each for each in spec["data"] if _type(each) in _SUPPORTED and each.get("visible", True) is True]
    if not traces and (kinds := unsupported(spec)):
        raise ValueError(f"Plotly traces of type {', '.join(kinds)} cannot be redrawn. {advice}")
    style: Any = ["default", {"text.parse_math": False, "axes.axisbelow": True, "date.converter": "auto"}]
    with matplotlib.style.context(style), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield _Drawing(spec.get("layout", {}), traces).finish()


def export(spec: Spec, kind: str, width: int | None, height: int | None, scale: float, advice: str) -> bytes:
    size = {name: value for name, value in (("width", width), ("height", height)) if value}
    content = io.BytesIO()
    with redrawn({**spec, "layout": {**spec.get("layout", {}), **size}}, advice) as figure:
        figure.savefig(content, format=kind.lower(), dpi=100 * scale, bbox_inches="tight")
    return content.getvalue()


def _type(trace: Spec) -> str:
    return str(trace.get("type", "scatter"))


def _array(values: Any) -> Any:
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


def _colour(value: Any) -> Any:
    if not isinstance(value, str):
        return None
    if value.startswith("rgb"):
        red, green, blue, *alpha = map(float, re.findall(r"[\d.]+", value))
        return (red / 255, green / 255, blue / 255, *alpha)
    return value if is_color_like(value) else None


def _coordinates(trace: Spec) -> tuple[Any, Any]:
    count = np.arange(len(_array(trace.get("y", trace.get("x", [])))), dtype=float)
    x, y = (_array(trace[name]) if name in trace else count for name in "xy")
    return x[: len(y)], y[: len(x)]


class _Drawing:
    def __init__(self, layout: Spec, traces: list[Spec]) -> None:
        self._layout = layout
        self._defaults = layout.get("template", {}).get("layout", {})
        self._palette = layout.get("colorway") or self._defaults.get("colorway") or [f"C{n}" for n in range(10)]
        size = (
            min(layout.get(side) or usual, _LONGEST_EDGE) / 100 for side, usual in (("width", 800), ("height", 500))
        )
        self._figure: Any = Figure(figsize=(next(size), next(size)))
        self._axes: dict[tuple[str, str], Any] = {}
        self._categories: dict[str, dict[str, int]] = {}
        self._stacks: dict[Any, float] = {}
        self._legend: dict[str, Any] = {}
        self._colour_bars: dict[Any, tuple[Any, str]] = {}
        self._traces = traces
        for index, trace in enumerate(traces):
            own = (_colour(trace.get(part, {}).get("color")) for part in ("line", "marker"))
            colour = next(filter(None, own), _colour(self._palette[index % len(self._palette)]))
            artist = getattr(self, "_" + _type(trace).removesuffix("gl"))(trace, colour)
            if artist is not None and (name := plain(trace.get("name", ""))):
                artist.set_label(name)
                if trace.get("showlegend", len(traces) > 1):
                    self._legend.setdefault(name, artist)

    def finish(self) -> Any:
        for names, axes in self._axes.items():
            for name, axis in zip(names, (axes.xaxis, axes.yaxis)):
                self._finish_axis(name, axes, axis)
        for note in self._layout.get("annotations", ()):
            if note.get("xref") == note.get("yref") == "paper":  # The titles of subplots and facets.
                left, bottom, *_ = self._place([note.get("x", 0.5)] * 2, [note.get("y", 0.5)] * 2)
                turn = -float(note.get("textangle", 0))
                anchor = {"ha": "left", "va": "center"} if turn else {"ha": "center", "va": "bottom"}
                self._figure.text(left, bottom + 0.005, plain(note.get("text", "")), rotation=turn, **anchor)
        edge = 0.92 + 0.07 * any("overlaying" in self._settings(y) for _, y in self._axes)
        for mapped, title in self._colour_bars.values():
            self._figure.colorbar(mapped, cax=self._figure.add_axes((edge, 0.1, 0.025, 0.78)), label=title)
            edge += 0.12
        if self._legend and self._layout.get("showlegend", True):
            title = title_of(self._layout.get("legend", {}))
            entries = list(self._legend.values())[:30], list(self._legend)[:30]
            self._figure.legend(*entries, title=title, loc="upper left", bbox_to_anchor=(edge, 0.89), frameon=False)
        self._figure.suptitle(title_of(self._layout), y=0.93, va="bottom")
        return self._figure

    def _finish_axis(self, name: str, axes: Any, axis: Any) -> None:
        settings, letter = self._settings(name), name[0]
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

    def _settings(self, name: str) -> Spec:
        return dict(self._layout.get(f"{name[0]}axis{name[1:]}", {}))

    def _place(self, across: Any, up: Any) -> tuple[float, ...]:
        (left, right), (bottom, top) = across or (0, 1), up or (0, 1)
        return 0.1 + 0.8 * left, 0.1 + 0.78 * bottom, 0.8 * (right - left), 0.78 * (top - bottom)

    def _names(self, trace: Spec) -> tuple[str, str]:
        return trace.get("xaxis", "x"), trace.get("yaxis", "y")

    def _plot(self, x: str, y: str) -> Any:
        if (x, y) not in self._axes:
            if (under := self._settings(y).get("overlaying", y)) not in (y, "free"):
                self._axes[x, y] = self._plot(x, under).twinx()
            else:
                shared = {
                    f"share{name[0]}": axes
                    for names, axes in self._axes.items()
                    for name, other in zip((x, y), names)
                    if self._settings(name).get("matches", name) == self._settings(other).get("matches", other)
                }
                place = self._place(self._settings(x).get("domain"), self._settings(y).get("domain"))
                self._axes[x, y] = self._figure.add_axes(place, **shared)
                self._axes[x, y].grid(color="0.92")
        return self._axes[x, y]

    def _positions(self, trace: Spec, side: int, values: Any) -> Any:
        """Where `values` lie along the trace's x (0) or y (1) axis."""
        name = self._names(trace)[side]
        settings, axes = self._settings(name), self._plot(*self._names(trace))
        if values.dtype.kind == "M":
            axis = (axes.xaxis, axes.yaxis)[side]
            axis.update_units(values)
            return np.asarray(axis.convert_units(values))
        if values.dtype.kind != "U" and settings.get("type") != "category":
            return values
        known = self._categories.setdefault(settings.get("matches", name), {})
        labels = [f"{each:.10g}" if isinstance(each, float) else each for each in values.tolist()]
        for label in settings.get("categoryarray", ()):
            known.setdefault(str(label), len(known))
        return np.array([known.setdefault(label, len(known)) for label in labels], float)

    def _peers(self, trace: Spec) -> list[Spec]:
        return [each for each in self._traces if (_type(each), self._names(each)) == (_type(trace), self._names(trace))]

    def _side_by_side(self, trace: Spec, mode: str, width: float) -> tuple[float, float]:
        """The trace's offset and width within a slot that it may share."""
        peers = [id(each) for each in self._peers(trace)] if mode == "group" else [id(trace)]
        return width * ((peers.index(id(trace)) + 0.5) / len(peers) - 0.5), width / len(peers)

    def _stack(self, key: Any, places: Any, values: Any) -> Any:
        bases = []
        for place, value in zip(places.tolist(), np.nan_to_num(values).tolist()):
            bases.append(self._stacks.get((key, place, value < 0), 0.0))
            self._stacks[key, place, value < 0] = bases[-1] + value
        return np.array(bases)

    def _colour_scale(self, owner: Spec) -> tuple[Any, str]:
        settings = self._layout.get(owner.get("coloraxis", ""), owner)
        stops = settings.get("colorscale") or self._defaults.get("colorscale", {}).get("sequential")
        title = title_of(settings.get("colorbar", {}))
        if not isinstance(stops, list):
            return "viridis", title
        return LinearSegmentedColormap.from_list("", [(at, _colour(each)) for at, each in stops]), title

    def _scatter(self, trace: Spec, colour: Any) -> Any:
        axes, marker = self._plot(*self._names(trace)), trace.get("marker", {})
        x, y = (self._positions(trace, side, values) for side, values in enumerate(_coordinates(trace)))
        mode = trace.get("mode", "lines+markers" if len(x) < 20 else "lines")
        if "lines" in mode:
            base = self._stack((axes, trace["stackgroup"]), x, y) if trace.get("stackgroup") else 0
            if trace.get("stackgroup") or trace.get("fill") == "tozeroy":
                axes.fill_between(x, base, base + y, color=colour, alpha=0.4)
            dash = _DASHES.get(trace.get("line", {}).get("dash"), "-")
            return axes.plot(x, base + y, color=colour, linestyle=dash, marker="o" if "markers" in mode else "")[0]
        size = marker.get("size", 6)
        if isinstance(size, (list, dict)):
            size = _array(size) / marker.get("sizeref", 1)
            size = np.sqrt(size) if marker.get("sizemode") == "area" else size
        shades = _array(marker["color"]) if isinstance(marker.get("color"), (list, dict)) else None
        if shades is None or shades.dtype.kind != "f":
            return axes.scatter(x, y, size**2, color=colour, alpha=marker.get("opacity"), linewidths=0)
        colours, title = self._colour_scale(marker)
        dots = axes.scatter(x, y, size**2, shades, cmap=colours, linewidths=0)
        return self._with_colour_bar(marker, dots, title)

    def _with_colour_bar(self, owner: Spec, mapped: Any, title: str) -> Any:
        first, _ = self._colour_bars.setdefault(owner.get("coloraxis", id(owner)), (mapped, title))
        limits = (*first.get_clim(), *mapped.get_clim())
        mapped.set_norm(first.norm)
        mapped.set_clim(min(limits), max(limits))
        return mapped

    def _bar(self, trace: Spec, colour: Any) -> Any:
        side = int(trace.get("orientation") == "h")
        coordinates = _coordinates(trace)
        places = self._positions(trace, side, coordinates[side])
        every = [self._positions(each, side, _coordinates(each)[side]) for each in self._peers(trace)]
        gaps = np.diff(np.unique(np.concatenate(every)))
        own = trace.get("marker", {}).get("color")
        if isinstance(own, list) and all(map(_colour, own)):
            colour = [_colour(each) for each in own]
        slot = 0.8 * (np.nanmin(gaps) if len(gaps) else 1)
        return self._bars(trace, side, places, coordinates[1 - side].astype(float), slot, colour)

    def _bars(self, trace: Spec, side: int, places: Any, values: Any, slot: float, colour: Any) -> Any:
        axes, mode = self._plot(*self._names(trace)), self._layout.get("barmode", "group")
        offset, width = self._side_by_side(trace, mode, slot)
        bases = self._stack(axes if mode in ("stack", "relative") else id(trace), places, values)
        opacity = trace.get("opacity", trace.get("marker", {}).get("opacity"))
        return (axes.barh if side else axes.bar)(places + offset, values, width, bases, color=colour, alpha=opacity)

    def _histogram(self, trace: Spec, colour: Any) -> Any:
        side = int(trace.get("orientation", "v" if "x" in trace else "h") == "h")
        along, other = "xy"[side], "yx"[side]
        samples = _array(trace[along])
        places = self._positions(trace, side, samples)
        every = np.concatenate([self._positions(each, side, _array(each[along])) for each in self._peers(trace)])
        every = every[np.isfinite(every)]
        if samples.dtype.kind == "U":
            edges, fill = np.arange(every.max() + 2) - 0.5, 0.8
        else:
            bins = trace.get(f"nbins{along}") or int(np.clip(np.sqrt(len(every)), 5, 50))
            edges, fill = np.histogram_bin_edges(every, bins), 1
        slots = np.where(np.isfinite(places), np.searchsorted(edges[1:-1], places, "right"), -1)
        function = trace.get("histfunc", "count") if other in trace else "count"
        weights = places if function == "count" else _array(trace[other])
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
        values = _array(trace["yx"[side]])
        name = trace.get("xy"[side] + "0", trace.get("name", " "))
        places = self._positions(trace, side, _array(trace.get("xy"[side], [name] * len(values))))
        offset, width = self._side_by_side(trace, self._layout.get("boxmode", "overlay"), 0.7)
        slots = np.unique(places)
        turned = {"orientation": "horizontal"} if matplotlib.__version_info__ >= (3, 10) else {"vert": False}
        drawn = self._plot(*self._names(trace)).boxplot(
            [values[(places == slot) & np.isfinite(values)] for slot in slots],
            positions=slots + offset,
            widths=width * 0.85,
            manage_ticks=False,
            patch_artist=True,
            boxprops={"facecolor": colour},
            medianprops={"color": "black"},
            **(turned if side else {}),
        )
        return drawn["boxes"][0]

    def _pie(self, trace: Spec, colour: Any) -> None:
        values = _array(trace["values"]) if "values" in trace else np.ones(len(trace["labels"]))
        labels = trace.get("labels", range(len(values)))
        totals: dict[str, float] = {}
        for label, value in zip(_array(labels) if isinstance(labels, dict) else labels, np.nan_to_num(values)):
            name = f"{label:.10g}" if isinstance(label, float) else str(label)
            totals[name] = totals.get(name, 0) + max(value, 0)
        domain = trace.get("domain", {})
        self._figure.add_axes(self._place(domain.get("x"), domain.get("y"))).pie(
            list(totals.values()),
            labels=list(totals),
            colors=[_colour(each) or "grey" for each in self._layout.get("piecolorway", self._palette)],
            autopct="%.1f%%",
            startangle=90,
            counterclock=False,
            wedgeprops={"width": 1 - trace.get("hole", 0)},
        )

    def _heatmap(self, trace: Spec, colour: Any) -> None:
        axes, cells = self._plot(*self._names(trace)), trace["z"]
        z = _array(cells) if isinstance(cells, dict) else np.array([_array(row) for row in cells])
        x, y = (
            self._positions(trace, side, _array(trace[name])) if name in trace else np.arange(z.shape[-1 - side])
            for side, name in enumerate("xy")
        )
        if z.ndim == 1:  # One cell for each x and y.
            (x, columns), (y, rows) = (np.unique(each, return_inverse=True) for each in (x, y))
            z, flat = np.full((len(y), len(x)), np.nan), z
            z[rows, columns] = flat
        colours, title = self._colour_scale(trace)
        self._with_colour_bar(trace, axes.pcolormesh(x, y, z, cmap=colours, shading="auto"), title)
        if trace.get("texttemplate") and z.shape == (len(y), len(x)) and z.size <= 400:
            for (row, column), value in np.ndenumerate(z):
                backing = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
                axes.text(x[column], y[row], f"{value:.3g}", ha="center", va="center", bbox=backing)
