"""Matplotlib."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from kernelexec_kernel.libraries.matplotlib.patches import PATCHES
from kernelexec_kernel.libraries.matplotlib.rendering import render
from kernelexec_kernel.workers.python.library import Calls, Library
from kernelexec_kernel.workers.python.saving import rebuild, registering_calls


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


LIBRARY = Library(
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
