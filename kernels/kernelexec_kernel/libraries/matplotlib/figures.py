"""One image for each Matplotlib chart, whether it is shown, returned, saved or just left open."""

from __future__ import annotations

import base64
import contextlib
import gc
import os
import re
import sys
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from IPython.core.getipython import get_ipython

from kernelexec_kernel.libraries.matplotlib.rendering import Display, describe, render
from kernelexec_kernel.libraries.pillow import Picture
from kernelexec_kernel.platforms import system
from kernelexec_kernel.workers.python import charts, displays, findings
from kernelexec_kernel.workers.python.link import link

IMAGE_TYPES = {"png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg"}
_REMEMBERED_SAVES = 50
# Matplotlib dates an SVG to the microsecond, which identifies it even after IPython has rewritten it.
_SVG_DATE = re.compile(r"<dc:date>([^<]+)")


@dataclass
class _Saved:
    """A picture of a figure as it was saved, held back in case the same chart is shown after all."""

    display: Display
    artists: list[Any]
    path: str | None

    def is_draft_of(self, figure: Any) -> bool:
        """Tells whether the figure is still this chart, with finishing touches at most."""
        return set(self.artists) <= set(_artists(figure))


class Figures:
    """Captures figures.

    Matplotlib marks one stale at every change, so one that is not stale has been captured as it is.
    """

    def __init__(self) -> None:
        self._shell: Any = get_ipython()
        self._saved: dict[Any, _Saved] = {}
        self._captured: weakref.WeakSet[Any] = weakref.WeakSet()
        self._copies: deque[tuple[Any, Picture]] = deque(maxlen=_REMEMBERED_SAVES)
        self._svg_dates: dict[str, Any] = {}
        self._is_blank: dict[str, bool] = {}

    def expect_work(self) -> None:
        if link.connected:  # Or the template's rehearsal would leave work for every session's first cell.
            charts.schedule(self._finish_cell)

    def _finish_cell(self) -> None:
        for path in filter(self._is_blank.pop, list(self._is_blank)):
            name = findings.example(os.path.basename(path))
            advice = "Save the figure that was drawn on, before plt.show(), plt.close() or the cell's end."
            findings.add("blank_picture", f"{name} was saved with nothing drawn in it. {advice}", 1)
        try:
            self.show_open()
        finally:
            self._publish_saved()
            self._captured.clear()
            self._copies.clear()
            self._svg_dates.clear()
            gc.collect(1)  # A closed figure is full of cycles. Older generations may hold any amount of data.
            system.return_free_memory()

    def finish_captured(self) -> None:
        """Gives `%%capture` the charts of its body, which is run as a cell within the cell."""
        if self._is_output_captured():
            self.show_open()
            self._publish_saved()

    def _is_output_captured(self) -> bool:
        return not isinstance(self._shell.display_pub, displays.Publisher)

    def _publish(self, display: Display) -> None:
        (self._shell.display_pub.publish if self._is_output_captured() else displays.publish)(*display)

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
        changed = self.has_changed(figure)
        saved = self._saved.get(figure)
        if saved and changed and saved.is_draft_of(figure):
            del self._saved[figure]
        self._publish_saved(open_too=figure)
        if changed and _artists(figure):
            self._publish(render(figure))
            self._mark_captured(figure)

    def _publish_saved(self, open_too: Any = None) -> None:
        """Publishes the held pictures of `open_too` and of figures that are no longer open, oldest first."""
        for figure in list(self._saved):
            if open_too is None or figure is open_too or not _is_open(figure):
                self._publish(self._saved.pop(figure).display)

    def has_changed(self, figure: Any) -> bool:
        return bool(figure.stale) or figure not in self._captured

    def before_draw(self, figure: Any) -> None:
        """Notes a change before drawing clears the stale mark, which would hide it."""
        if figure.stale:
            self._captured.discard(figure)

    def _mark_captured(self, figure: Any) -> None:
        self.expect_work()
        figure.stale = False
        self._captured.add(figure)

    def is_repeat(self, data: dict[str, Any]) -> bool:
        """Tells whether a display shows a chart that this cell saved. If so, the chart takes its place."""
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

    def forget_published(self) -> None:
        """Forgets what was shown, since after `clear_output` showing a chart again repeats nothing."""
        latest = {figure: copy for figure, copy in self._copies if figure in self._saved}
        self._copies = deque(latest.items(), _REMEMBERED_SAVES)

    def after_animation(self, figure: Any, path: str | None) -> None:
        if _is_open(figure):
            charts.note_file(path)

    def after_save(self, figure: Any, kind: str, path: str | None, content: bytes | None, *, changed: bool) -> None:
        """Records that a figure has been saved. `content` is what was saved, if it can serve as the chart's picture."""
        self.expect_work()
        artists = _artists(figure)
        charts.note_file(path)
        if path:
            self._is_blank[path] = not _shows_anything(figure)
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
            display = describe(figure, IMAGE_TYPES[kind], content) if content else render(figure)
            self._saved[figure] = _Saved(display, artists, path)
        self._mark_captured(figure)


def _is_open(figure: Any) -> bool:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return bool(pyplot and figure.canvas.manager in pyplot._pylab_helpers.Gcf.get_all_fig_managers())


def _shows_anything(figure: Any) -> bool:
    """Tells whether a figure has more than empty axes."""
    return any(child is not figure.patch and child not in figure.axes for child in figure.get_children()) or any(
        axes.has_data() or axes.texts or axes.tables or axes.artists or axes.child_axes or axes.get_legend()
        for axes in figure.axes
    )


def _artists(figure: Any) -> list[Any]:
    """Returns what has been drawn on `figure`; nothing for a blank one."""
    drawn = [child for child in figure.get_children() if child is not figure.patch]
    for axes in figure.axes:
        drawn += [*axes.lines, *axes.patches, *axes.collections, *axes.images, *axes.texts]
    return drawn
