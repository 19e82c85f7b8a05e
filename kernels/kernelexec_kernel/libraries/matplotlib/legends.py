"""The names of what is drawn: an artist's own label, or else the legend's entry of the same colour."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgba_array
from matplotlib.container import BarContainer
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kernelexec_kernel.libraries.matplotlib.scales import text

_MOST_ENTRIES = 50
_RGB = np.array([65536, 256, 1])


class Legend:
    """seaborn leaves its artists unlabelled, and makes a legend of stand-ins."""

    def __init__(self, axes: Any) -> None:
        legend = axes.get_legend() or next(iter(axes.figure.legends), None)
        entries: dict[Any, list[str]] = {}
        for handle, label in zip(legend.legend_handles[:_MOST_ENTRIES], legend.get_texts()) if legend else ():
            entries.setdefault(_colour(handle), []).append(label.get_text())
        # An entry that is some artist's own says nothing of another with the same colour, such as a trend line.
        taken = {each.get_label() for other in axes.figure.axes for each in _with_data(other)} if entries else ()
        self._names = {
            colour: text(name)
            for colour, (name, *others) in entries.items()
            if colour is not None and not others and name not in taken
        }

    def name(self, *artists: Any, owner: Any = None, label: str | None = None) -> str | None:
        """Returns the name of an artist, or of several that `owner` holds. `label` is its name if it has no other."""
        own = str((artists[0] if owner is None else owner).get_label() or "_")
        if not own.startswith("_"):
            return text(own)
        if label not in (None, "None"):
            return text(label)
        colours = set(map(_colour, artists)) if self._names else ()
        return self._names.get(next(iter(colours))) if len(colours) == 1 else None

    def groups(self, dots: Any) -> list[tuple[str | None, Any]]:
        """Returns the names in a scatter, each with the index of its points."""
        colours, count = _colours(dots), len(dots.get_offsets())
        groups = (
            [(name, colours == colour) for colour, name in self._names.items()] if len(colours) == count > 1 else []
        )
        if sum(np.count_nonzero(own) for _, own in groups) == count:
            return [(name, own) for name, own in groups if own.any()]
        return [(self.name(dots), slice(None))]


def _with_data(axes: Any) -> list[Any]:
    lines = [each for each in axes.lines if np.size(each.get_xdata())]
    dots = [each for each in axes.collections if np.size(each.get_offsets())]
    containers = [
        each for each in axes.containers if not isinstance(each, BarContainer) or any(bar.get_width() for bar in each)
    ]
    return [*lines, *dots, *containers]


def _colours(artist: Any) -> Any:
    if isinstance(artist, Line2D):
        colours: Any = artist.get_color() if artist.get_linestyle() != "None" else artist.get_markerfacecolor()
    else:
        colours = artist.get_facecolor() if isinstance(artist, (Patch, PathCollection)) else []
    return (to_rgba_array(colours)[:, :3] * 255).round() @ _RGB


def _colour(artist: Any) -> float | None:
    colours = np.unique(_colours(artist))
    return float(colours[0]) if len(colours) == 1 else None
