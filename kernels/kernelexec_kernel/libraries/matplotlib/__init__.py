"""Matplotlib."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from kernelexec_kernel.libraries.matplotlib.patches import PATCHES
from kernelexec_kernel.libraries.matplotlib.rendering import render
from kernelexec_kernel.workers.python.library import Calls, Library
from kernelexec_kernel.workers.python.saving import rebuild, registering_calls
from kernelexec_kernel.workers.python.tracing.reach import Reach


def _rehearse(pyplot: Any) -> None:
    if pandas := sys.modules.get("pandas"):  # Most charts come from a frame.
        frame = pandas.DataFrame({"name": ["a", "b"], "value": [1, 2.5]})
        render(frame.plot.bar(x="name", title="Title").figure)
        render(frame.plot().figure)
        pyplot.close("all")


def _settings(matplotlib: Any) -> Calls:
    original = matplotlib.rcParamsOrig
    changed = {key: each for key, each in dict.items(matplotlib.rcParams) if key != "backend" and each != original[key]}
    return [partial(rebuild.call, "matplotlib", "rcParams.update", changed)] if changed else []


def _color_codes(colors: Any) -> Calls:
    """Reads what "b", "r" and the other letters stand for, which seaborn's themes change."""
    named = colors.get_named_colors_mapping()
    changed = {code: named[code] for code, usual in colors.BASE_COLORS.items() if named[code] != usual}
    return [
        partial(rebuild.call, "matplotlib.colors", "colorConverter.colors.__setitem__", *each)
        for each in changed.items()
    ]


def _contents(reach: Reach, artist: Any) -> Iterable[object]:
    """A chart has copies of its data, and all of its parts count as one object."""
    return reach.hidden(getattr(artist, "figure", None) or artist)


def _compare(old: Any, new: Any, where: str) -> Iterator[str]:
    if render(old.figure)[0] != render(new.figure)[0]:
        yield f"The chart in `{where}` looks different in the session than from the script."


LIBRARY = Library(
    contents={"matplotlib.Artist": _contents, "matplotlib.Colormap": Reach.leaf},
    comparers={"matplotlib.Artist": _compare},
    patches=PATCHES,
    rehearsals={"matplotlib.pyplot": _rehearse},
    singletons={"matplotlib": ("rcParams",)},
    settings={
        "<matplotlib fonts>": ("matplotlib.font_manager", registering_calls.made_to),
        "<matplotlib colormaps>": ("matplotlib.cm", registering_calls.made_to),
        "<matplotlib settings>": ("matplotlib", _settings),
        "<matplotlib color codes>": ("matplotlib.colors", _color_codes),
    },
    saved_setters={r"matplotlib\.(?:use|rc\w*|.*style\.use|pyplot\.\w+|.*colormaps\.register|.*\.addfont)"},
    writers={"matplotlib.PdfPages": lambda pages: pages._file},
)
