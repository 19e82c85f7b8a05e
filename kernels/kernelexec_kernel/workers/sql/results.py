"""The first rows of a result, as a text table and as data."""

from __future__ import annotations

import json
import math
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from kernelexec_kernel.wire import MAX_TABLE_VALUES, TABLE, Message
from kernelexec_kernel.workers.python import short_forms, summaries
from kernelexec_kernel.workers.python.frames import distinct
from kernelexec_kernel.workers.requests import fit_display

MAX_ROWS = 100
MAX_VALUES = 10_000
MAX_VALUE_CHARACTERS = 2000
# As with pandas, the model reads a short table whole, and of a longer one enough to see what it is like.
_MOST_READ_WHOLE, _ROWS_READ, _CHARACTERS_READ = 60, 10, 12_000
_MAX_COLUMN_WIDTH = 120
_FOOTER_CHARACTERS = 100
_INTEGERS = [sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint", "hugeint")]
_FIELD_TYPES = {
    **dict.fromkeys(_INTEGERS, "integer"),
    **dict.fromkeys(("float", "double", "decimal"), "number"),
    **dict.fromkeys(("list", "array"), "array"),
    **dict.fromkeys(("struct", "map"), "object"),
    **{name: name for name in ("boolean", "date", "time")},
}
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), 127)}


def describe(
    relation: Any, max_output: int, table_rows: int, fetch: Callable[[str, int], list[Any]], *, is_limited: bool
) -> Message:
    """Returns a display. `fetch` gives some expressions over the relation's first rows.

    DuckDB turns each value into text, since Python's types cannot hold all of its own. With `is_limited`, the query
    has said how many rows it wants.
    """
    names = distinct(relation.columns)
    kinds = [_field_type(each.id) for each in relation.types]
    most = max(1, min(MAX_ROWS, MAX_VALUES // len(names)))
    nested = [position for position, kind in enumerate(kinds) if kind in ("array", "object")]
    sources = [f"#{n + 1}" for n in range(len(names))] + [f"to_json(#{n + 1})" for n in nested]
    texts = ", ".join(f"left({each}::VARCHAR, {MAX_VALUE_CHARACTERS + 1})" for each in sources)
    wanted = min(table_rows, MAX_TABLE_VALUES // len(names))
    fetched = fetch(texts, max(most, wanted) + 1)
    has_more, rows = len(fetched) > most, fetched[: max(most, wanted)]
    as_json = {position: len(names) + n for n, position in enumerate(nested)}
    values = [[_value(row[as_json.get(n, n)], kind) for n, kind in enumerate(kinds)] for row in rows]
    data: Message = {
        "text/plain": _table(names, kinds, rows[:most], has_more, max_output, is_limited),
        "application/vnd.dataresource+json": {
            "schema": {"fields": [{"name": name, "type": kind} for name, kind in zip(names, kinds)]},
            "data": [dict(zip(names, row)) for row in values[:most]],
        },
    }
    if table_rows:
        total = len(rows) if len(rows) == len(fetched) else None
        decimals = [each.id == "decimal" for each in relation.types]  # A page has those as text.
        page = [[it[n] if decimals[n] else row[n] for n in range(len(names))] for it, row in zip(rows[:wanted], values)]
        data[TABLE] = {"columns": names, "rows": page, "offset": 0, "total_rows": total}
    shown = fit_display(data, {"has_more_rows": has_more})
    is_cut = any(len(text or "") > MAX_VALUE_CHARACTERS for row in rows for text in row)
    return {"type": "display", **shown, "truncated": shown["truncated"] or is_cut}


def count_rows(count: int) -> str:
    return summaries.count(count, "row")


def _field_type(sql_type: str) -> str:
    return "datetime" if sql_type.startswith("timestamp") else _FIELD_TYPES.get(sql_type, "string")


def _value(text: str | None, kind: str) -> object:
    if text is None or len(text) > MAX_VALUE_CHARACTERS:
        return text and _cut(text, MAX_VALUE_CHARACTERS)
    if kind == "integer":
        return int(text)
    if kind == "number":
        return _number(text)
    if kind == "boolean":
        return text == "true"
    if kind in ("array", "object"):
        return json.loads(text, parse_float=_number, parse_constant=str)
    return text.replace(" ", "T", 1) if kind == "datetime" and "BC" not in text else text


def _number(text: str) -> float | str:
    """Returns a number as a float, or as text where a float would lose digits or is not JSON."""
    number = float(text)
    return number if math.isfinite(number) and Decimal(repr(number)) == Decimal(text) else text


def _table(
    names: list[str], kinds: list[str], rows: list[Any], has_more: bool, max_output: int, is_limited: bool
) -> str:
    widest = MAX_VALUE_CHARACTERS if len(rows) == 1 else _MAX_COLUMN_WIDTH
    cells = [[_cut(_cell(text), widest) for text in row[: len(names)]] for row in (names, *rows)]
    widths = [min(_MAX_COLUMN_WIDTH, max(map(_width, column))) for column in zip(*cells)]
    lines = [" | ".join(map(_pad, row, widths, kinds)).rstrip() for row in cells]
    lines.insert(1, "-+-".join("-" * width for width in widths))
    size = sum(map(len, lines)) + len(lines)
    while size > max_output - _FOOTER_CHARACTERS and len(lines) > 3:
        size -= len(lines.pop()) + 1
    shown = len(lines) - 2
    text = "\n".join([*lines, _footer(shown, len(rows), has_more)])
    read = shown if is_limited or (len(rows) <= _MOST_READ_WHOLE and not has_more) else min(shown, _ROWS_READ)
    while read > 1 and sum(len(cell) + 1 for row in cells[: read + 1] for cell in row) > _CHARACTERS_READ:
        read //= 2
    short_forms.record(text, f"{short_forms.join(cells[: read + 1])}\n{_footer(read, len(rows), has_more)}")
    return text


def _footer(shown: int, fetched: int, has_more: bool) -> str:
    if has_more:
        return (
            f"(first {count_rows(shown)}; there are more)"
            if shown == fetched
            else f"(first {shown} of over {fetched} rows)"
        )
    return f"({count_rows(shown)})" if shown == fetched else f"(first {shown} of {count_rows(fetched)})"


def _cell(text: str | None) -> str:
    if text is None:
        return "NULL"
    return "'NULL'" if text == "NULL" else text.translate(_ESCAPES)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def _pad(text: str, width: int, kind: str) -> str:
    padding = " " * (width - _width(text))
    return padding + text if kind in ("integer", "number") else text + padding
