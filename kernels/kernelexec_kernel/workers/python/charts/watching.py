"""Patches Matplotlib, so that `Figures` hears whenever a figure is opened, shown or saved."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
from typing import Any

from kernelexec_kernel.workers.python import attribution, displays, imports
from kernelexec_kernel.workers.python.charts.figures import IMAGE_TYPES, Figures
from kernelexec_kernel.workers.python.charts.pictures import file_path
from kernelexec_kernel.workers.python.charts.rendering import is_watched, unwatched
from kernelexec_kernel.workers.python.link import link

_BARE_PIXELS = ("raw", "rgba")
_LARGEST_SAVED_IMAGE = 4 * 2**20


def install(shell: Any, figures: Figures) -> None:
    imports.after_import("matplotlib._pylab_helpers", functools.partial(_adapt_registry, figures))
    imports.after_import("matplotlib.figure", functools.partial(_adapt_figure, figures, shell))
    imports.after_import("matplotlib.pyplot", functools.partial(_adapt_pyplot, figures))
    imports.after_import("matplotlib.backends.backend_agg", functools.partial(_adapt_canvas, figures))
    imports.after_import("matplotlib.animation", functools.partial(_adapt_animation, figures))
    displays.hooks.is_repeat = figures.is_repeat
    displays.hooks.on_clear = figures.forget_published


def _adapt_registry(figures: Figures, module: Any) -> None:
    original = module.Gcf.set_active

    def set_active(manager: Any) -> None:
        figures.expect_work()
        original(manager)

    module.Gcf.set_active = staticmethod(set_active)


def _adapt_figure(figures: Figures, shell: Any, module: Any) -> None:
    original_draw = module.Figure.draw

    @functools.wraps(original_draw)
    def draw(figure: Any, *args: Any, **options: Any) -> Any:
        figures.before_draw(figure)
        return original_draw(figure, *args, **options)

    _watch_saves(figures, module.Figure, "savefig", "fname")
    module.Figure.draw = draw
    module.Figure.show = lambda figure, warn=True: figures.show(figure)
    shell.display_formatter.ipython_display_formatter.for_type(module.Figure, figures.show)


def _adapt_pyplot(figures: Figures, pyplot: Any) -> None:
    @functools.wraps(pyplot.show)
    def show(*_: Any, **__: Any) -> None:
        figures.show_open()

    original_switch = pyplot.switch_backend

    @functools.wraps(original_switch)
    def switch_backend(newbackend: Any) -> None:
        try:
            original_switch(newbackend)
        except ImportError:  # Code written for a desktop asks for a window, and wants only to see its chart.
            original_switch("agg")

    pyplot.show, pyplot.switch_backend = show, switch_backend


def _adapt_canvas(figures: Figures, module: Any) -> None:
    _watch_saves(figures, module.FigureCanvasBase, "print_figure", "filename")
    for kind in IMAGE_TYPES:
        _watch_saves(figures, module.FigureCanvasAgg, f"print_{kind}", "filename_or_obj", kind)


def _adapt_animation(figures: Figures, module: Any) -> None:
    original_save = module.Animation.save

    @functools.wraps(original_save)
    def save(animation: Any, filename: Any, *args: Any, **options: Any) -> None:
        # An animation is one chart, not one a frame.
        with unwatched():
            original_save(animation, filename, *args, **options)
        figures.after_animation(animation._fig, file_path(filename))

    module.Animation.save = save


def _watch_saves(figures: Figures, owner: type, method: str, parameter: str, only_kind: str | None = None) -> None:
    """`owner` is a figure or a canvas, and `parameter` is what its `method` calls the destination."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def save(instance: Any, *args: Any, **options: Any) -> Any:
        if not (is_watched.get() and link.connected and attribution.in_running_cell()):
            return original(instance, *args, **options)
        figure, target = instance.figure, args[0] if args else options.get(parameter)
        changed, kind = figures.has_changed(figure), only_kind or _format(target, options)
        with unwatched():
            outcome = original(instance, *args, **options)
        if kind not in _BARE_PIXELS:
            path = _saved_path(target, kind)
            content = _read_saved(target, path) if kind in IMAGE_TYPES else None
            figures.after_save(figure, kind, path, content, changed=changed)
        return outcome

    setattr(owner, method, save)


def _format(target: Any, options: dict[str, Any]) -> str:
    suffix = os.path.splitext(os.fsdecode(target))[1][1:] if isinstance(target, (str, os.PathLike)) else ""
    return str(options.get("format") or suffix or sys.modules["matplotlib"].rcParams["savefig.format"]).lower()


def _saved_path(target: Any, kind: str) -> str | None:
    path = file_path(target)
    if not path:
        return None
    if hasattr(target, "flush"):
        target.flush()
    # Matplotlib adds the suffix to a name that has none.
    return next((each for each in (path, f"{path}.{kind}") if os.path.isfile(each)), None)


def _read_saved(target: Any, path: str | None) -> bytes | None:
    if path and os.path.getsize(path) <= _LARGEST_SAVED_IMAGE:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read()
    if isinstance(target, io.BytesIO) and target.tell() <= _LARGEST_SAVED_IMAGE:
        content = target.getvalue()
        # A buffer that was used before holds more than this picture.
        if content.count(b"\x89PNG\r\n") + content.count(b"\xff\xd8\xff") == 1 and target.tell() == len(content):
            return content
    return None
