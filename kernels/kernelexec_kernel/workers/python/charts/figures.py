"""One image for each Matplotlib chart, whether it is shown, returned, saved or just left open."""

from __future__ import annotations

import base64
import contextlib
import contextvars
import functools
import io
import os
import re
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelexec_kernel import processes
from kernelexec_kernel.workers.python import attribution, displays, imports
from kernelexec_kernel.workers.python.charts import fonts
from kernelexec_kernel.workers.python.charts.pictures import Picture, PillowFiles, file_path
from kernelexec_kernel.workers.python.link import link

_IMAGE_TYPES = {"png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg"}
_BARE_PIXELS = ("raw", "rgba")
_LARGEST_SAVED_IMAGE = 4 * 2**20
_LONGEST_EDGE = 4000
_REMEMBERED_SAVES = 50
# Matplotlib dates an SVG to the microsecond, which identifies it even after IPython has rewritten it.
_SVG_DATE = re.compile(r"<dc:date>([^<]+)")

Display = tuple[dict[str, Any], dict[str, Any]]
"""Data and metadata."""

# The ways to save a figure call one another, and only the outermost counts.
_saving = contextvars.ContextVar("saving", default=False)


@dataclass
class _Saved:
    """A picture of a figure as it was saved, held back in case the same chart is shown after all."""

    display: Display
    artists: list[Any]
    path: str | None

    def is_draft_of(self, figure: Any) -> bool:
        """Whether the figure is still this chart, with finishing touches at most."""
        return set(self.artists) <= set(_artists(figure))


class Figures:
    """Matplotlib marks a figure stale at every change, so one that is not stale has been captured as it is."""

    def __init__(self) -> None:
        self._saved: dict[Any, _Saved] = {}
        self._captured: weakref.WeakSet[Any] = weakref.WeakSet()
        self._files: list[str] = []
        self._copies: deque[tuple[Any, Picture]] = deque(maxlen=_REMEMBERED_SAVES)
        self._svg_dates: dict[str, Any] = {}
        self._pillow = PillowFiles()

    def install(self, shell: Any) -> None:
        imports.after_import("matplotlib.figure", functools.partial(self._adapt_figure, shell))
        imports.after_import("matplotlib.pyplot", self._adapt_pyplot)
        imports.after_import("matplotlib.backends.backend_agg", self._adapt_canvas)
        imports.after_import("matplotlib.animation", self._adapt_animation)
        imports.after_import("PIL.Image", self._pillow.adapt)
        displays.hooks.is_repeat = self._is_repeat
        displays.hooks.on_clear = self._forget_published

    def finish_cell(self) -> list[str]:
        """Shows what is left, and returns the files in which this cell's charts were saved."""
        try:
            self.show_open()
        finally:
            self._publish_saved()
            if self._captured:
                processes.return_free_memory()
            self._captured.clear()
            self._copies.clear()
            self._svg_dates.clear()
            files, self._files = self._files + self._pillow.take(), []
        return files

    def show_open(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        managers = pyplot._pylab_helpers.Gcf.get_all_fig_managers() if pyplot else []
        if not (pyplot and managers and link.connected):
            return
        # A figure that cannot be drawn must cost neither the other figures nor later cells.
        with contextlib.ExitStack() as steps:
            steps.callback(pyplot.close, "all")
            for manager in sorted(managers, key=lambda each: each.num, reverse=True):
                steps.callback(self.show, manager.canvas.figure)

    def show(self, figure: Any) -> None:
        changed = self._has_changed(figure)
        saved = self._saved.get(figure)
        if saved and changed and saved.is_draft_of(figure):
            del self._saved[figure]
        self._publish_saved(open_too=figure)
        if changed and _artists(figure):
            displays.publish(*render(figure))
            self._mark_captured(figure)

    def _publish_saved(self, open_too: Any = None) -> None:
        """Publishes the held pictures of `open_too` and of figures that are no longer open, oldest first."""
        for figure in list(self._saved):
            if open_too is None or figure is open_too or not _is_open(figure):
                displays.publish(*self._saved.pop(figure).display)

    def _has_changed(self, figure: Any) -> bool:
        return bool(figure.stale) or figure not in self._captured

    def _mark_captured(self, figure: Any) -> None:
        figure.stale = False
        self._captured.add(figure)

    def _is_repeat(self, data: dict[str, Any]) -> bool:
        """Whether a display shows a chart that this cell saved. If so, the chart takes its place."""
        date = _SVG_DATE.search(str(data.get("image/svg+xml", ""))) if self._svg_dates else None
        if date and date[1] in self._svg_dates:
            self._publish_saved(open_too=self._svg_dates.pop(date[1]))
            return True
        content = data.get("image/png") or data.get("image/jpeg")
        if not (self._copies and isinstance(content, (str, bytes))):
            return False
        try:
            shown = Picture(base64.b64decode(content) if isinstance(content, str) else content)
        except ValueError:
            return False
        for figure, copy in reversed(self._copies):
            if shown.looks_like(copy):
                self._publish_saved(open_too=figure)
                return True
        return False

    def _forget_published(self) -> None:
        """After `clear_output`, showing a chart again repeats nothing."""
        latest = {figure: copy for figure, copy in self._copies if figure in self._saved}
        self._copies = deque(latest.items(), _REMEMBERED_SAVES)

    def _after_save(self, figure: Any, target: Any, kind: str, changed: bool) -> None:
        path = _saved_path(target, kind)
        content = _read_saved(target, path) if kind in _IMAGE_TYPES else None
        artists = _artists(figure)
        if path:
            self._files.append(path)
        if path and kind == "svg" and artists:
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                self._svg_dates.update(dict.fromkeys(_SVG_DATE.findall(file.read(2000)), figure))
        if content and artists:
            self._copies.append((figure, Picture(content)))
        if changed and artists:
            earlier = self._saved.get(figure)
            if earlier and path and earlier.path == path and earlier.is_draft_of(figure):
                del self._saved[figure]
            self._publish_saved(open_too=figure)
            # The saved file itself where it will do, which spares a second drawing.
            display = _display(figure, _IMAGE_TYPES[kind], content) if content else render(figure)
            self._saved[figure] = _Saved(display, artists, path)
        self._mark_captured(figure)

    def _watch_saves(self, owner: type, method: str, parameter: str, only_kind: str | None = None) -> None:
        """`owner` is a figure or a canvas, and `parameter` is what its `method` calls the destination."""
        original = getattr(owner, method)

        @functools.wraps(original)
        def save(instance: Any, *args: Any, **options: Any) -> Any:
            if _saving.get() or not (link.connected and attribution.in_running_cell()):
                return original(instance, *args, **options)
            figure, target = instance.figure, args[0] if args else options.get(parameter)
            changed, kind = self._has_changed(figure), only_kind or _format(target, options)
            with unwatched():
                outcome = original(instance, *args, **options)
            if kind not in _BARE_PIXELS:
                self._after_save(figure, target, kind, changed)
            return outcome

        setattr(owner, method, save)

    def _adapt_canvas(self, module: Any) -> None:
        self._watch_saves(module.FigureCanvasBase, "print_figure", "filename")
        for kind in _IMAGE_TYPES:
            self._watch_saves(module.FigureCanvasAgg, f"print_{kind}", "filename_or_obj", kind)

    def _adapt_animation(self, module: Any) -> None:
        original_save = module.Animation.save

        @functools.wraps(original_save)
        def save(animation: Any, filename: Any, *args: Any, **options: Any) -> None:
            # An animation is one chart, not one a frame.
            with unwatched():
                original_save(animation, filename, *args, **options)
            if _is_open(animation._fig) and (path := file_path(filename)):
                self._files.append(path)

        module.Animation.save = save

    def _adapt_figure(self, shell: Any, module: Any) -> None:
        original_draw = module.Figure.draw

        @functools.wraps(original_draw)
        def draw(figure: Any, *args: Any, **options: Any) -> Any:
            # Drawing clears the stale mark, which would hide a change made since the capture.
            if figure.stale:
                self._captured.discard(figure)
            return original_draw(figure, *args, **options)

        self._watch_saves(module.Figure, "savefig", "fname")
        module.Figure.draw = draw
        module.Figure.show = lambda figure, warn=True: self.show(figure)
        shell.display_formatter.ipython_display_formatter.for_type(module.Figure, self.show)

    def _adapt_pyplot(self, pyplot: Any) -> None:
        @functools.wraps(pyplot.show)
        def show(*_: Any, **__: Any) -> None:
            self.show_open()

        original_switch = pyplot.switch_backend

        @functools.wraps(original_switch)
        def switch_backend(newbackend: Any) -> None:
            try:
                original_switch(newbackend)
            except ImportError:  # Code written for a desktop asks for a window, and wants only to see its chart.
                original_switch("agg")

        pyplot.show, pyplot.switch_backend = show, switch_backend


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    token = _saving.set(True)
    try:
        yield
    finally:
        _saving.reset(token)


def _is_open(figure: Any) -> bool:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return bool(pyplot and figure.canvas.manager in pyplot._pylab_helpers.Gcf.get_all_fig_managers())


def _artists(figure: Any) -> list[Any]:
    """What has been drawn on `figure`; nothing for a blank one."""
    drawn = [child for child in figure.get_children() if child is not figure.patch]
    for axes in figure.axes:
        drawn += [*axes.lines, *axes.patches, *axes.collections, *axes.images, *axes.texts]
    return drawn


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


def render(figure: Any) -> Display:
    image = io.BytesIO()
    dpi = min(figure.dpi, _LONGEST_EDGE / max(figure.get_size_inches()))
    with unwatched():
        figure.canvas.print_figure(image, format="png", dpi=dpi, bbox_inches="tight")
    return _display(figure, "image/png", image.getvalue())


def _display(figure: Any, mime_type: str, content: bytes) -> Display:
    # In the metadata, which is all that a stock kernel's display has room for.
    extras: dict[str, Any] = {"notices": fonts.take_notices()}
    with contextlib.suppress(Exception), warnings.catch_warnings():  # The picture matters more than its data.
        warnings.simplefilter("ignore")
        from kernelexec_kernel.workers.python.charts.reading import read_figure

        extras["chart"] = read_figure(figure)
    return {mime_type: content, "text/plain": repr(figure)}, {"kernelexec": extras}


figures = Figures()
