"""Patches Matplotlib, above all so that `Figures` hears whenever a chart is opened, shown or saved."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import sys
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from kernelexec_kernel.libraries.matplotlib import fonts, marks
from kernelexec_kernel.libraries.matplotlib.figures import IMAGE_TYPES, Figures
from kernelexec_kernel.libraries.matplotlib.rendering import is_watched, unwatched
from kernelexec_kernel.workers.python import attribution, charts, displays
from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.link import link
from kernelexec_kernel.workers.python.saving import registering_calls

_BARE_PIXELS = ("raw", "rgba")
_LARGEST_SAVED_IMAGE = 4 * 2**20

_figures = functools.cache(Figures)


def _adapt_registry(module: Any) -> None:
    original = module.Gcf.set_active

    def set_active(*args: Any, **options: Any) -> Any:
        _figures().expect_work()
        return original(*args, **options)

    module.Gcf.set_active = staticmethod(set_active)


def _adapt_figure(module: Any) -> None:
    original_draw = module.Figure.draw

    @functools.wraps(original_draw)
    def draw(figure: Any, *args: Any, **options: Any) -> Any:
        _figures().before_draw(figure)
        return original_draw(figure, *args, **options)

    _watch_saves(module.Figure, "savefig", "fname")
    module.Figure.draw = draw
    module.Figure.show = lambda figure, warn=True: _figures().show(figure)
    displays.hooks.is_repeat, displays.hooks.on_clear = _figures().is_repeat, _figures().forget_published
    shell: Any = get_ipython()
    shell.events.register("post_execute", _figures().finish_captured)
    shell.display_formatter.ipython_display_formatter.for_type(module.Figure, _figures().show)


def _adapt_pyplot(pyplot: Any) -> None:
    @functools.wraps(pyplot.show)
    def show(*_: Any, **__: Any) -> None:
        _figures().show_open()

    original_switch = pyplot.switch_backend

    @functools.wraps(original_switch)
    def switch_backend(newbackend: Any) -> None:
        try:
            original_switch(newbackend)
        except ImportError:  # Code written for a desktop asks for a window, and wants only to see its chart.
            original_switch("agg")

    pyplot.show, pyplot.switch_backend = show, switch_backend


def _adapt_canvas(module: Any) -> None:
    _watch_saves(module.FigureCanvasBase, "print_figure", "filename")
    for kind in IMAGE_TYPES:
        _watch_saves(module.FigureCanvasAgg, f"print_{kind}", "filename_or_obj", kind)


def _adapt_animation(module: Any) -> None:
    original_save = module.Animation.save

    @functools.wraps(original_save)
    def save(animation: Any, filename: Any, *args: Any, **options: Any) -> None:
        # An animation is one chart, not one a frame.
        with unwatched():
            original_save(animation, filename, *args, **options)
        _figures().after_animation(animation._fig, charts.file_path(filename))

    module.Animation.save = save


def _watch_saves(owner: type, method: str, parameter: str, only_kind: str | None = None) -> None:
    """Reports a method's saves to `Figures`.

    `owner` is a figure or a canvas, and `parameter` is what its `method` calls the destination.
    """
    original = getattr(owner, method)

    @functools.wraps(original)
    def save(instance: Any, *args: Any, **options: Any) -> Any:
        if not (is_watched.get() and link.connected and attribution.in_running_cell()):
            return original(instance, *args, **options)
        figure, target = instance.figure, args[0] if args else options.get(parameter)
        changed, kind = _figures().has_changed(figure), only_kind or _format(target, options)
        with unwatched():
            outcome = original(instance, *args, **options)
        if kind not in _BARE_PIXELS:
            path = _saved_path(target, kind)
            content = _read_saved(target, path) if kind in IMAGE_TYPES else None
            _figures().after_save(figure, kind, path, content, changed=changed)
        return outcome

    setattr(owner, method, save)


def _format(target: Any, options: dict[str, Any]) -> str:
    suffix = os.path.splitext(os.fsdecode(target))[1][1:] if isinstance(target, (str, os.PathLike)) else ""
    return str(options.get("format") or suffix or sys.modules["matplotlib"].rcParams["savefig.format"]).lower()


def _saved_path(target: Any, kind: str) -> str | None:
    path = charts.file_path(target)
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


def _mark_artists(module: Any) -> None:
    patching.observe(module.Axes, "scatter", marks.note_scatter)
    patching.observe(module.Axes, "bar", marks.note_bars)
    patching.observe(module.Axes, "pie", marks.note_pie)
    patching.observe(module.Axes, "bxp", marks.note_boxes)
    patching.observe(module.Axes, "hist", marks.note_histogram)


def _add_fallback_fonts(module: Any) -> None:
    original = module.FontManager._find_fonts_by_props

    @functools.wraps(original)
    def find_fonts(*args: Any, **options: Any) -> list[str]:
        return fonts.with_fallbacks(original(*args, **options))

    module.FontManager._find_fonts_by_props = find_fonts


def _provide_fonts(module: Any) -> None:
    patching.observe(module.Text, "_preprocess_math", fonts.provide_for_line)


def _note_missing_glyphs(module: Any) -> None:
    module.warn_on_missing_glyph = lambda codepoint, *_: fonts.note_missing(codepoint)


def _quieten_fonts(module: Any) -> None:
    logging.getLogger("matplotlib.font_manager").addFilter(lambda record: not str(record.msg).startswith("findfont"))
    logging.getLogger("matplotlib.mathtext").addFilter(_note_missing_symbol)


def _note_missing_symbol(record: logging.LogRecord) -> bool:
    is_about_glyph = "does not have a glyph" in str(record.msg)
    if is_about_glyph:
        fonts.note_missing(record.msg)
    return not is_about_glyph


def _record_fonts(module: Any) -> None:
    def note(result: object, manager: Any, path: Any) -> None:
        file = Path(os.fsdecode(path)).absolute()
        registering_calls.record(module.__name__, file, "fontManager.addfont", file)

    patching.observe(module.FontManager, "addfont", note)


def _record_colormaps(module: Any) -> None:
    def note(result: object, registry: Any, cmap: Any, *, name: str | None = None, force: bool = False) -> None:
        name = name or cmap.name
        registering_calls.record(module.__name__, name, "_colormaps.register", registry[name], name=name, force=True)

    patching.observe(module.ColormapRegistry, "register", note)


PATCHES: dict[str, list[patching.Patch]] = {
    "matplotlib": [_quieten_fonts],
    "matplotlib._pylab_helpers": [_adapt_registry],
    "matplotlib.figure": [_adapt_figure],
    "matplotlib.pyplot": [_adapt_pyplot],
    "matplotlib.backends.backend_agg": [_adapt_canvas],
    "matplotlib.animation": [_adapt_animation],
    "matplotlib.axes._axes": [_mark_artists],
    "matplotlib.font_manager": [_add_fallback_fonts, _record_fonts],
    "matplotlib.text": [_provide_fonts],
    "matplotlib._text_helpers": [_note_missing_glyphs],
    "matplotlib.cm": [_record_colormaps],
}
