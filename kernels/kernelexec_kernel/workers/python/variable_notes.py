"""Chooses what the model is told of the variables that a cell changed. The result's `variables` has all of them."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Iterator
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
    evident: set[str] | None = None
    for name, value, before in changed:
        with contextlib.suppress(Exception):  # A half-built object, or a library whose insides have moved.
            if note := _table(value, before) or _size_or_value(value, before):
                evident = set(_evident_names(code)) if evident is None else evident
                if name not in evident:
                    notes.append({"name": name[:200], **note})
                    _told_columns.update(note.get("columns", ()))
        if len(notes) == _MOST_NOTES:
            break
    if len(_told_columns) > _MOST_REMEMBERED:
        _told_columns.clear()
    return notes


def _table(value: Any, before: summaries.Extent | None) -> Message | None:
    table = summaries.table(value, _MOST_COLUMNS)
    if table is None:
        return None
    rows, width, labels, dtypes = table
    columns = [(summaries.cut(label, 60), summaries.cut(dtype, 60)) for label, dtype in zip(labels, dtypes)]
    new = [column for column in columns if column not in _told_columns]
    if not new and before and (before.length, len(before.columns or ())) == (rows, width):
        return None
    return {"shape": [rows, width], "columns": new, "unlisted": (width - len(columns)) * bool(new)}


def _size_or_value(value: Any, before: summaries.Extent | None) -> Message | None:
    if base := summaries.library_class(value, "numpy", "ndarray"):
        return None if base.dtype.__get__(value).hasobject else {"text": f"shape {base.shape.__get__(value)}"}
    if extent := summaries.extent(value):
        is_series = summaries.pandas_manager(value) is not None
        return None if extent == before else {"text": summaries.count(extent.length, "row" if is_series else "item")}
    text = summaries.scalar(value, 60)
    return {"text": summaries.cut(text, 200)} if text and value is not None else None


def _evident_names(code: str) -> Iterator[str]:
    """Yields the names whose values the model can read in its own code, and those that only served a loop."""
    for statement in writes.parse(code):
        if isinstance(statement, ast.Assign):
            if not any(isinstance(node, (ast.Name, ast.Call)) for node in ast.walk(statement.value)):
                yield from _bound_in(*statement.targets)
        elif isinstance(statement, (ast.For, ast.AsyncFor, ast.While, ast.With, ast.If, ast.Try)):
            for loop in ast.walk(statement):
                if isinstance(loop, (ast.For, ast.AsyncFor, ast.While)):
                    yield from _bound_in(loop)


def _bound_in(*trees: ast.AST) -> Iterator[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return (node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
