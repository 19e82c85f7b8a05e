"""Chooses what the model is told of the variables that a cell changed. The result's `variables` has all of them."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import summaries, writes

_MOST_NOTES = 20
_MOST_COLUMNS = 100
_MOST_REMEMBERED = 10_000

_told_columns: set[tuple[str, str]] = set()
"""The label and type of each column that the model has been told of."""


def describe(changed: Iterable[tuple[str, Any, summaries.Extent | None]], code: str) -> list[Message]:
    """Takes each variable's name, value and earlier extent. The host leaves out what the cell's output shows."""
    notes: list[Message] = []
    in_loops = _loop_variables(code)
    for name, value, before in changed:
        with contextlib.suppress(Exception):  # A half-built object, or a library whose insides have moved.
            note = None if name in in_loops else _note(value, before)
            if note and not _is_typed_in(name, value, note, code):
                notes.append({"name": name[:200], **note})
                _told_columns.update(note.get("columns", ()))
        if len(notes) == _MOST_NOTES:
            break
    if len(_told_columns) > _MOST_REMEMBERED:
        _told_columns.clear()
    return notes


def _note(value: Any, before: summaries.Extent | None) -> Message | None:
    if (text := summaries.scalar(value, 60)) is not None:
        return None if value is None else {"text": summaries.cut(text, 200)}
    table = summaries.table(value, _MOST_COLUMNS)
    if table is None:
        return _size(value, before)
    rows, width, labels, dtypes = table
    columns = [(summaries.cut(label, 60), summaries.cut(dtype, 60)) for label, dtype in zip(labels, dtypes)]
    new = [column for column in columns if column not in _told_columns]
    if not new and before and (before.length, len(before.columns or ())) == (rows, width):
        return None
    return {"shape": [rows, width], "columns": new, "unlisted": (width - len(columns)) * bool(new)}


def _size(value: Any, before: summaries.Extent | None) -> Message | None:
    if base := summaries.library_class(value, "numpy", "ndarray"):
        return None if base.dtype.__get__(value).hasobject else {"text": f"shape {base.shape.__get__(value)}"}
    if extent := summaries.extent(value):
        is_series = summaries.pandas_manager(value) is not None
        return None if extent == before else {"text": summaries.count(extent.length, "row" if is_series else "item")}
    return None


def _is_typed_in(name: str, value: Any, note: Message, code: str) -> bool:
    """Tells whether the model can read the value in its own code."""
    starts = ("[", "{", "(") if summaries.base_among(value, summaries.CONTAINERS) else (note.get("text", "\0"), '"')
    assignments = [f"{name}{equals}{start}" for equals in (" = ", "=") for start in starts]
    return any(each in code for each in assignments) and " for " not in code


def _loop_variables(code: str) -> set[str]:
    """Returns the names that a loop assigns. Most cells have no loop, and are spared the parsing."""
    statements = writes.parse(code) if "for " in code or "while " in code else []
    loops = (node for each in statements for node in ast.walk(each) if isinstance(node, (ast.For, ast.While)))
    nodes = (node for loop in loops for node in ast.walk(loop))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
