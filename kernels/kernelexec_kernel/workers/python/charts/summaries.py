"""A few lines about a browser's chart, for when there is no picture of it."""

from __future__ import annotations

import base64
import html
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

_MOST_LINES = 12
_MOST_VALUES = 8
_LONGEST_LINE = 400
_PLOTLY_FIELDS = ("x", "y", "z", "labels", "values", "locations", "lat", "lon", "r", "theta", "open", "close", "value")
_STRUCT_CODES = {"i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "f4": "f", "f8": "d"}


def summarise(kind: str, source: Any) -> str:
    describe: Any = {"plotly": _plotly, "svg": _svg}.get(kind, _vega)
    try:
        return "\n".join(line[:_LONGEST_LINE] for line in islice(describe(source), _MOST_LINES))
    except Exception:  # A cell can display anything under these types.
        return f"A malformed {kind} chart"


def title_of(owner: dict[str, Any]) -> str:
    title = owner.get("title") or ""
    return plain(title.get("text") or "" if isinstance(title, dict) else title)


def plain(markup: object) -> str:
    text = re.sub(r"<br\s*/?>", "\n", str(markup))
    # Within a line these are exponents and indices, and at its start a way to make a subtitle small.
    text = re.sub(r"(?<=[\w)])<su([pb])>", lambda found: "^" if found[1] == "p" else "_", text)
    return html.unescape(re.sub(r"</?(b|i|em|strong|sup|sub|span|a)\b[^>]*>", "", text))


def _plotly(spec: dict[str, Any]) -> Iterator[str]:
    yield f"Plotly figure {title_of(spec.get('layout', {}))!r}, traces: {len(spec['data'])}"
    for trace in spec["data"]:
        fields = "; ".join(f"{field}: {_sample(trace[field])}" for field in _PLOTLY_FIELDS if field in trace)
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


def _vega(spec: dict[str, Any]) -> Iterator[str]:
    yield f"Vega chart {title_of(spec)!r}"
    yield from _views(spec)
    for rows in spec.get("datasets", {}).values():
        yield f"- data, {len(rows)} rows: {rows[:_MOST_VALUES]}"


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
    text = ", ".join(islice(words, 50))
    yield f"SVG image with the text: {text}" if text else "SVG image"
