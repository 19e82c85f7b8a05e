"""vl-convert, which draws Vega, Vega-Lite and SVG."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from kernelexec_kernel.libraries.vl_convert import vector
from kernelexec_kernel.workers.python import charts
from kernelexec_kernel.workers.python.library import Library, Renderer

_CONVERSION = re.compile(r"(vega|vegalite|svg)_to_\w+|javascript_bundle|get_(themes|local_tz)")
_MOST_ROWS = 8


def _convert_in_child(module: Any) -> None:
    """Sends the cells' own calls to vl-convert, such as those of Altair's `save`, to a child process."""
    for name in filter(_CONVERSION.fullmatch, dir(module)):
        setattr(module, name, vector.stand_in(name))
    module.register_font_directory = lambda font_dir: vector.font_folders.append(os.path.abspath(font_dir))


def _vega(spec: dict[str, Any]) -> Iterator[str]:
    yield f"Vega chart {charts.title_of(spec)!r}"
    yield from _views(spec)
    for rows in spec.get("datasets", {}).values():
        yield f"- data, {len(rows)} rows: {rows[:_MOST_ROWS]}"


def _views(view: dict[str, Any]) -> Iterator[str]:
    if mark := view.get("mark"):
        channels = ((name, each) for name, each in view.get("encoding", {}).items() if isinstance(each, dict))
        fields = ", ".join(f"{name}: {each.get('field') or each.get('aggregate')}" for name, each in channels)
        yield f"- {mark['type'] if isinstance(mark, dict) else mark} ({fields})"
    for key in ("layer", "hconcat", "vconcat", "concat"):
        for child in view.get(key, ()):
            yield from _views(child)
    if "spec" in view:
        yield from _views(view["spec"])


def _svg(source: str) -> Iterator[str]:
    words = (found[1].strip() for found in re.finditer(r"<(?:text|tspan|title)\b[^<>]*>([^<]+)", source))
    text = ", ".join(itertools.islice(words, 50))
    yield f"SVG image with the text: {text}" if text else "SVG image"


def _renderer(kind: str, summarise: Callable[[Any], Iterator[str]]) -> Renderer:
    return Renderer(summarise, lambda source: (vector.to_png(kind, source), {}), "vl-convert-python")


LIBRARY = Library(
    patches={"vl_convert": [_convert_in_child]},
    renderers={
        "vega": _renderer("vega", _vega),
        "vegalite": _renderer("vegalite", _vega),
        "svg": _renderer("svg", _svg),
    },
)
