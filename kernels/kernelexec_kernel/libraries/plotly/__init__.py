"""Plotly, whose own renderer needs a browser. Matplotlib redraws the plain figures."""

from __future__ import annotations

import base64
import contextlib
import importlib
import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kernelexec_kernel import own_json
from kernelexec_kernel.installed import is_installed
from kernelexec_kernel.libraries.matplotlib import fonts
from kernelexec_kernel.libraries.matplotlib.rendering import render, unwatched
from kernelexec_kernel.libraries.plotly.rules import UnfaithfulError
from kernelexec_kernel.workers.python import charts
from kernelexec_kernel.workers.python.library import Library, Renderer
from kernelexec_kernel.workers.python.saving.reducers import Saver
from kernelexec_kernel.workers.python.tracing.reach import Reach

_MIME_TYPE = "application/vnd.plotly.v1+json"
_REDRAWN = "A Plotly figure was redrawn with Matplotlib, so its styling differs."
_NO_BROWSER = "Plotly has no browser here to draw this figure ({}): draw it with Matplotlib or seaborn instead."
_MOST_VALUES = 8
_FIELDS = ("x", "y", "z", "labels", "values", "locations", "lat", "lon", "r", "theta", "open", "close", "value")
_STRUCT_CODES = {"i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "f4": "f", "f8": "d"}

_kaleido: Callable[..., bytes] | None = None
_exported: dict[bytes, bytes] = {}
"""These are the PNGs that Kaleido has made in this cell. Each takes it seconds, so none is made twice."""


def _replace_export(module: Any) -> None:
    global _kaleido
    _kaleido = module.to_image
    module.to_image, module.write_image = to_image, write_image


def show(fig: Any, *_: Any, **__: Any) -> None:
    charts.publish({_MIME_TYPE: _spec_of(fig)})


def init_notebook_mode(connected: bool = False) -> None:
    """Does nothing. Plotly's own would display megabytes of script."""


def to_image(
    fig: Any, format: Any = None, width: Any = None, height: Any = None, scale: Any = None, *_: Any, **__: Any
) -> bytes:
    """Uses Matplotlib where Kaleido does not work."""
    from kernelexec_kernel.libraries.plotly import redrawing

    spec = _spec_of(fig)
    if image := _try_kaleido(spec, format=format, width=width, height=height, scale=scale):
        if image.startswith(b"\x89PNG"):
            _exported[charts.digest(spec)] = image
            charts.schedule(_exported.clear)
        return image
    try:
        with unwatched():
            image = redrawing.export(spec, format or "png", width, height, scale or 1)
    except UnfaithfulError as error:
        raise ValueError(f"{_NO_BROWSER.format(error)} (Changed in kernelexec: see CHANGELOG.md.)") from None
    fonts.take_notices()
    return image


def write_image(
    fig: Any, file: Any, format: Any = None, scale: Any = None, width: Any = None, height: Any = None,
    *_: Any, **__: Any,
) -> None:  # fmt: skip
    format = format or os.path.splitext(charts.file_path(file) or "")[1][1:]
    image = to_image(fig, format, width, height, scale)
    with contextlib.nullcontext(file) if hasattr(file, "write") else open(file, "wb") as opened:
        opened.write(image)
    charts.show_saved({_MIME_TYPE: _spec_of(fig)}, file)


def _draw(spec: charts.Bundle) -> tuple[bytes, charts.Bundle]:
    from kernelexec_kernel.libraries.plotly import redrawing

    if image := _exported.get(charts.digest(spec)):
        return image, {}
    try:
        with redrawing.redrawn(spec) as figure:
            data, metadata = render(figure)
    except UnfaithfulError as error:
        if image := _try_kaleido(spec, format="png"):
            return image, {}
        raise charts.NoPictureError(_NO_BROWSER.format(error)) from None
    extras = metadata["kernelexec"]
    return data["image/png"], {**extras, "notices": [_REDRAWN, *extras["notices"]]}


def _try_kaleido(spec: charts.Bundle, **options: Any) -> bytes | None:
    if is_installed("kaleido"):
        with contextlib.suppress(Exception):  # It has no browser, as a rule.
            importlib.import_module("plotly.io._kaleido")
            return _kaleido(spec, **options) if _kaleido else None
    return None


def _spec_of(figure: Any) -> charts.Bundle:
    return dict(own_json.loads(sys.modules["plotly"].io.to_json(figure)))


def _summarise(spec: dict[str, Any]) -> Iterator[str]:
    yield f"Plotly figure {charts.title_of(spec.get('layout', {}))!r}, traces: {len(spec['data'])}"
    for trace in spec["data"]:
        fields = "; ".join(f"{field}: {_sample(trace[field])}" for field in _FIELDS if field in trace)
        yield f"- {trace.get('type', 'scatter')} {trace.get('name', '')!r} {fields}"


def _sample(values: Any) -> str:
    if isinstance(values, dict):
        values = memoryview(base64.b64decode(values["bdata"])).cast(_STRUCT_CODES[values["dtype"]])  # type: ignore[call-overload]
    elif not isinstance(values, list):
        return str(values)
    more = f", ... ({len(values)} values)" if len(values) > _MOST_VALUES else ""
    return (
        ", ".join(f"{each:.6g}" if isinstance(each, float) else str(each)[:40] for each in values[:_MOST_VALUES]) + more
    )


def _reduce_part(saver: Saver, part: Any) -> Any:
    """Reduces a trace, or a part of a layout, which Plotly would cut off from its figure."""
    parent = part.parent
    name = "data" if getattr(part, "_trace_ind", None) is not None else part.plotly_name
    held = getattr(parent, name, None)
    if held is part:
        return getattr, (parent, name)
    places = [at for at, each in enumerate(held) if each is part] if isinstance(held, tuple) else []
    return (operator.getitem, (parent, (name, places[0]))) if places else NotImplemented


LIBRARY = Library(
    patches={
        "plotly.basedatatypes": [lambda module: setattr(module.BaseFigure, "_ipython_display_", show)],
        "plotly.io._renderers": [lambda module: setattr(module, "show", show)],
        "plotly.io._kaleido": [_replace_export],
        "plotly.offline": [lambda module: setattr(module, "init_notebook_mode", init_notebook_mode)],
    },
    contents={"plotly": Reach.hidden},
    needs={"plotly": [("express", "pandas"), ("trendline", "statsmodels")]},
    renderers={"plotly": Renderer(_summarise, _draw, "matplotlib")},
    plain_reducers={"plotly.BasePlotlyType": _reduce_part},
)
