"""Finds the cells in the text of a pandas table. Each function returns its short form, or None if it is unsure."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from kernelexec_kernel.workers.python.short_forms import escaped, join

_DOTS = "..."
_MARKDOWN_RULE = re.compile(r"\|(?:[-:]+\|)+")


def of_frame(formatter: Any, columns: list[list[str]]) -> str | None:
    """Takes a `DataFrameFormatter`, and the padded columns that it made."""
    frame = formatter.tr_frame
    depth = len(columns[-1]) - len(frame)
    if any(len(column) != depth + len(frame) for column in columns):
        return None
    labels, heads = [], []
    if formatter.index:
        corner, *columns = columns
        labels = _levels(frame.index, corner[depth:], formatter._get_formatter("__index__"))
        heads = [[cell.strip()] + [""] * (len(labels) - 1) for cell in corner[:depth]]
    headings = [[cell.strip() for cell in column[:depth]] for column in columns]
    if depth and formatter.header is True:
        levels = _levels(frame.columns, [heading[0] for heading in headings])
        headings = [list(heading) for heading in zip(*levels)]
    top = [[*(heads[n] if heads else ()), *row] for n, row in enumerate(zip(*headings))]
    if depth and formatter.index and formatter.show_row_idx_names:
        top[depth - 1 :] = [_names(frame.index)]
    # A Series for each column would take longer than all the rest.
    cells = [_unpadded(column[depth:], frame._get_column_array(n)) for n, column in enumerate(columns)]
    body = [list(row) for row in zip(*labels, *cells)]
    if formatter.is_truncated_horizontally:
        place, width = len(labels) + formatter.tr_col_num, len(body[0])
        for row in (*top, *body):
            if len(row) == width:
                row.insert(place, _DOTS)
    if formatter.is_truncated_vertically:
        body.insert(formatter.tr_row_num, [_DOTS] * len(body[0]))
    return join([*top, *body]) + (formatter.dimensions_info if formatter.should_show_dimensions else "")


def of_series(formatter: Any, cells: list[str]) -> str:
    """Takes a `SeriesFormatter`, and the padded values that it made."""
    series = formatter.tr_series
    index = series.index
    labels = _levels(index, None) if formatter.index else []
    rows = [list(row) for row in zip(*labels, _unpadded(cells, series.array))]
    if formatter.is_truncated_vertically:
        rows.insert(formatter.tr_row_num, [_DOTS] * len(rows[0]))
    if labels and formatter.header and any(name is not None for name in index.names):
        rows.insert(0, _names(index))
    footer = formatter._get_footer()
    return f"{join(rows)}\n{footer}" if footer else join(rows)


def _levels(index: Any, padded: Sequence[str] | None, formatter: Any = None) -> list[list[str]]:
    """Returns the labels of each level. A repeated one is written again, since a blank could be an empty label."""
    if hasattr(index, "levels"):
        levels = index._format_multi(include_names=False, sparsify=False, formatter=formatter)
    else:
        levels = [padded or index._format_flat(include_name=False)]
    return [_unpadded(level, index.get_level_values(n).array) for n, level in enumerate(levels)]


def _names(index: Any) -> list[str]:
    return ["" if name is None else str(name) for name in index.names]


def _unpadded(cells: Sequence[str], values: Any) -> list[str]:
    """Strips the padding, but not the spaces that a text has itself."""
    stripped = [str(cell).strip() for cell in cells]
    if values.dtype.kind not in "OU":
        return stripped
    return [
        value if type(value) is str and value != cell and escaped(value).strip() == cell else cell
        for cell, value in zip(stripped, values.astype(object))
    ]


def of_markdown(text: str, row_count: int) -> str | None:
    heading, rule, *body = text.split("\n")
    rows = [line.split("|")[1:-1] for line in (heading, *body)]
    # A bar or a line break inside a value would pass for the end of its cell.
    is_regular = len(body) == row_count and all(len(row) == rule.count("|") - 1 for row in rows)
    return join(map(str.strip, row) for row in rows) if is_regular and _MARKDOWN_RULE.fullmatch(rule) else None
