"""Adds a raster image to displays that are made for a browser: Altair, Vega, Plotly and SVG."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from kernelexec_kernel import own_json
from kernelexec_kernel.workers.python.charts import cell_end, fonts, summaries, vector
from kernelexec_kernel.workers.python.charts.pictures import file_path
from kernelexec_kernel.workers.python.charts.plotly_rules import UnfaithfulError
from kernelexec_kernel.workers.python.charts.rendering import render, unwatched

_PLOTLY = "application/vnd.plotly.v1+json"
_KINDS = re.compile(r"application/vnd\.(plotly|vegalite|vega)\.v\d+[+.]json|image/(svg)\+xml")
_REDRAWN = "A Plotly figure was redrawn with Matplotlib, so its styling differs."
_NO_BROWSER = "Plotly has no browser here to draw this figure ({}): draw it with Matplotlib or seaborn instead."

Bundle = dict[str, Any]


class WebCharts:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._files: list[str] = []
        self._shown: set[bytes] = set()
        self._shown_by_saving: set[bytes] = set()
        self.kaleido: Callable[..., bytes] | None = None
        self._exported: dict[bytes, bytes] = {}
        """These are the PNGs that Kaleido has made in this cell. Each takes it seconds, so none is made twice."""

    def _finish_cell(self) -> list[str]:
        files, self._files = self._files, []
        self._shown.clear()
        self._exported.clear()
        self._shown_by_saving.clear()
        return files

    def with_images(self, publish: Callable[..., None]) -> Callable[..., None]:
        def publish_with_image(data: Bundle, metadata: Bundle | None = None, *args: Any, **options: Any) -> None:
            found = next(filter(None, (_KINDS.fullmatch(str(mime_type)) for mime_type in data)), None)
            if found and not (data.get("image/png") or data.get("image/jpeg")):
                source = data[found[0]]
                if (key := _digest(source)) in self._shown_by_saving:
                    self._shown_by_saving.remove(key)
                    return
                self._shown.add(key)
                cell_end.schedule(self._finish_cell)
                forms, extras = self._draw(found[1] or found[2], source)
                data, metadata = {**data, **forms}, {**(metadata or {}), "kernelexec": extras}
            publish(data, metadata, *args, **options)

        return publish_with_image

    def _draw(self, kind: str, source: Any) -> tuple[Bundle, Bundle]:
        """Returns more forms for the display, and what the host should know about them."""
        summary = {"text/plain": summaries.summarise(kind, source)}
        try:
            image, extras = self._draw_plotly(source) if kind == "plotly" else (vector.to_png(kind, source), {})
        except ImportError:
            package = "matplotlib" if kind == "plotly" else "vl-convert-python"
            return summary, {"notices": [f"A chart was returned as text. For an image, `pip install {package}`."]}
        except UnfaithfulError as error:
            return summary, {"notices": [_NO_BROWSER.format(error)]}
        except Exception as error:
            reason = " ".join(str(error).split("\n    at ")[0].split())[:300]
            return summary, {"notices": [f"A chart could not be drawn, and was returned as text: {reason}"]}
        return {**summary, "image/png": base64.b64encode(image).decode()}, extras

    def _draw_plotly(self, spec: Bundle) -> tuple[bytes, Bundle]:
        from kernelexec_kernel.workers.python.charts import redrawing

        if image := self._exported.get(_digest(spec)):
            return image, {}
        try:
            with redrawing.redrawn(spec) as figure:
                data, metadata = render(figure)
        except UnfaithfulError:
            if image := self._try_kaleido(spec, format="png"):
                return image, {}
            raise
        extras = metadata["kernelexec"]
        return data["image/png"], {**extras, "notices": [_REDRAWN, *extras["notices"]]}

    def _try_kaleido(self, spec: Bundle, **options: Any) -> bytes | None:
        if importlib.util.find_spec("kaleido"):
            with contextlib.suppress(Exception):  # It has no browser, as a rule.
                importlib.import_module("plotly.io._kaleido")
                return self.kaleido(spec, **options) if self.kaleido else None
        return None

    def show_saved(self, data: Bundle, target: Any) -> None:
        """Shows a chart that was saved as a picture, unless it has been displayed already."""
        (source,) = data.values()
        cell_end.schedule(self._finish_cell)
        if (key := _digest(source)) not in self._shown:
            self._shell.display_pub.publish(data)
            self._shown_by_saving.add(key)
        if path := file_path(target):
            self._files.append(path)

    def show_plotly(self, fig: Any, *_: Any, **__: Any) -> None:
        """Takes the place of Plotly's `show`."""
        self._shell.display_pub.publish({_PLOTLY: _plotly_spec(fig)})

    def plotly_to_image(
        self, fig: Any, format: Any = None, width: Any = None, height: Any = None, scale: Any = None,
        *_: Any, **__: Any,
    ) -> bytes:  # fmt: skip
        """Takes the place of Plotly's `to_image`, and uses Matplotlib where Kaleido does not work."""
        from kernelexec_kernel.workers.python.charts import redrawing

        spec = _plotly_spec(fig)
        if image := self._try_kaleido(spec, format=format, width=width, height=height, scale=scale):
            if image.startswith(b"\x89PNG"):
                self._exported[_digest(spec)] = image
                cell_end.schedule(self._finish_cell)
            return image
        try:
            with unwatched():
                image = redrawing.export(spec, format or "png", width, height, scale or 1)
        except UnfaithfulError as error:
            raise ValueError(f"{_NO_BROWSER.format(error)} (Changed in kernelexec: see CHANGELOG.md.)") from None
        fonts.take_notices()
        return image

    def plotly_write_image(
        self, fig: Any, file: Any, format: Any = None, scale: Any = None, width: Any = None, height: Any = None,
        *_: Any, **__: Any,
    ) -> None:  # fmt: skip
        """Takes the place of Plotly's `write_image`."""
        format = format or os.path.splitext(file_path(file) or "")[1][1:]
        image = self.plotly_to_image(fig, format, width, height, scale)
        with contextlib.nullcontext(file) if hasattr(file, "write") else open(file, "wb") as opened:
            opened.write(image)
        self.show_saved({_PLOTLY: _plotly_spec(fig)}, file)


def _plotly_spec(figure: Any) -> Bundle:
    return dict(own_json.loads(sys.modules["plotly"].io.to_json(figure)))


def _digest(source: Any) -> bytes:
    return hashlib.sha256(ascii(source).encode()).digest()
