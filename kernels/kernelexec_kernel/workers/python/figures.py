"""One image for each Matplotlib chart, whether it is shown, returned, saved or just left open."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from kernelexec_kernel.workers.python import attribution, displays, imports
from kernelexec_kernel.workers.python.link import link

_IMAGE_TYPES = {"png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg"}
_ANIMATION_FRAMES = ("raw", "rgba")
_LARGEST_SAVED_IMAGE = 4 * 2**20
_LONGEST_EDGE = 4000


@dataclass
class _Saved:
    """A picture of a figure as it was saved, held back in case the same chart is shown after all."""

    bundle: dict[str, Any]
    artists: list[Any]


class Figures:
    """Matplotlib marks a figure stale at every change, so one that is not stale has been captured as it is."""

    def __init__(self) -> None:
        self._saved: dict[Any, _Saved] = {}
        self._captured: weakref.WeakSet[Any] = weakref.WeakSet()
        self._files: list[str] = []

    def install(self, shell: Any) -> None:
        imports.after_import("matplotlib.figure", functools.partial(self._adapt_figure, shell))
        imports.after_import("matplotlib.pyplot", self._adapt_pyplot)

    def finish_cell(self) -> list[str]:
        """Shows what is left, and returns the files in which this cell's charts were saved."""
        try:
            self.show_open()
        finally:
            self._publish_saved()
            self._captured.clear()
            files, self._files = self._files, []
        return files

    def show_open(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        managers = pyplot._pylab_helpers.Gcf.get_all_fig_managers() if pyplot else []
        if not (pyplot and managers and link.connected):
            return
        try:
            for manager in sorted(managers, key=lambda each: each.num):
                self.show(manager.canvas.figure)
        finally:
            # Also after a failure, or a figure that cannot be drawn would fail every later cell.
            pyplot.close("all")

    def show(self, figure: Any) -> None:
        changed = self._has_changed(figure)
        saved = self._saved.get(figure)
        if saved and changed and set(saved.artists) <= set(_artists(figure)):
            del self._saved[figure]  # The same chart with finishing touches.
        self._publish_saved(open_too=figure)
        if changed and _artists(figure):
            displays.publish(_render(figure))
            self._mark_captured(figure)

    def _publish_saved(self, open_too: Any = None) -> None:
        """Publishes the held pictures of `open_too` and of figures that are no longer open, oldest first."""
        for figure in list(self._saved):
            if open_too is None or figure is open_too or not _is_open(figure):
                displays.publish(self._saved.pop(figure).bundle)

    def _has_changed(self, figure: Any) -> bool:
        return bool(figure.stale) or figure not in self._captured

    def _mark_captured(self, figure: Any) -> None:
        figure.stale = False
        self._captured.add(figure)

    def _after_save(self, figure: Any, target: Any, kind: str, changed: bool) -> None:
        path = _saved_path(target, kind)
        if path:
            self._files.append(path)
        if changed and _artists(figure):
            self._publish_saved(open_too=figure)
            bundle = _read_saved(figure, path, kind) or _render(figure)
            self._saved[figure] = _Saved(bundle, _artists(figure))
        self._mark_captured(figure)

    def _adapt_figure(self, shell: Any, module: Any) -> None:
        original_save, original_draw = module.Figure.savefig, module.Figure.draw

        @functools.wraps(original_save)
        def savefig(figure: Any, fname: Any, *args: Any, **options: Any) -> Any:
            changed, kind = self._has_changed(figure), _format(fname, options)
            outcome = original_save(figure, fname, *args, **options)
            if kind not in _ANIMATION_FRAMES and link.connected and attribution.in_running_cell():
                self._after_save(figure, fname, kind, changed)
            return outcome

        @functools.wraps(original_draw)
        def draw(figure: Any, *args: Any, **options: Any) -> Any:
            # Drawing clears the stale mark, which would hide a change made since the capture.
            if figure.stale:
                self._captured.discard(figure)
            return original_draw(figure, *args, **options)

        module.Figure.savefig, module.Figure.draw = savefig, draw
        module.Figure.show = lambda figure, warn=True: self.show(figure)
        shell.display_formatter.ipython_display_formatter.for_type(module.Figure, self.show)

    def _adapt_pyplot(self, pyplot: Any) -> None:
        @functools.wraps(pyplot.show)
        def show(*_: Any, **__: Any) -> None:
            self.show_open()

        pyplot.show = show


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
    name = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
    if not isinstance(name, (str, os.PathLike)):
        return None
    if name is not target:
        target.flush()
    path = os.path.realpath(os.fsdecode(name))
    # Matplotlib adds the suffix to a name that has none.
    return next((each for each in (path, f"{path}.{kind}") if os.path.isfile(each)), None)


def _read_saved(figure: Any, path: str | None, kind: str) -> dict[str, Any] | None:
    """The saved file itself where it will do, which spares a second drawing."""
    if path and kind in _IMAGE_TYPES and os.path.getsize(path) <= _LARGEST_SAVED_IMAGE:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return {_IMAGE_TYPES[kind]: file.read(), "text/plain": repr(figure)}
    return None


def _render(figure: Any) -> dict[str, Any]:
    image = io.BytesIO()
    dpi = min(figure.dpi, _LONGEST_EDGE / max(figure.get_size_inches()))
    figure.canvas.print_figure(image, format="png", dpi=dpi, bbox_inches="tight")
    return {"image/png": image.getvalue(), "text/plain": repr(figure)}


figures = Figures()
