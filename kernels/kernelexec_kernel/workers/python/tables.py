"""A table's rows as JSON: a page of a variable, or the start of each table that a cell displays."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from IPython.core.formatters import BaseFormatter

from kernelexec_kernel.values.plain import to_cells
from kernelexec_kernel.wire import MAX_TABLE_VALUES, TABLE, Message, weight
from kernelexec_kernel.workers.python import library, notices
from kernelexec_kernel.workers.python.introspection import for_type
from kernelexec_kernel.workers.python.summaries import type_name
from kernelexec_kernel.workers.requests import MAX_DISPLAY_BYTES

_COLUMNS_LISTED = 30


def get_table(shell: Any, request: Message) -> Message:
    if request["name"] not in shell.user_ns:
        return {"missing": True}
    table, sort, offset = shell.user_ns[request["name"]], request["sort"], request["offset"]
    if not (read := for_type(library.known.pages, type(table))):
        return {"refusal": f"it is a {type_name(table)}, not a DataFrame or a Series"}
    names = _column_names(read, table)
    if sort is not None and sort not in names:
        listed = ", ".join(f"{name!r:.100}" for name in names[:_COLUMNS_LISTED])
        more = ", ..." if len(names) > _COLUMNS_LISTED else ""
        return {"refusal": f"it has no column {sort!r:.100} to sort by. Its columns are {listed}{more}"}
    rows = range(len(table))[offset : offset + request["limit"]]
    if len(rows) * len(names) > MAX_TABLE_VALUES:
        return {"too_large": f"{MAX_TABLE_VALUES:,} values"}
    page = _page(table, read(table, rows, sort, request["descending"]), offset)
    return {"page": page} if weight(page) <= MAX_DISPLAY_BYTES else {"too_large": f"{MAX_DISPLAY_BYTES >> 20} MB"}


def _column_names(read: library.ReadPage, table: Any) -> list[str]:
    return list(read(table, range(0), None, False))


def _page(table: Any, columns: dict[str, list[Any]], offset: int) -> Message:
    rows = [to_cells(row) for row in zip(*columns.values())]
    return {"columns": list(columns), "rows": rows, "offset": offset, "total_rows": len(table)}


class _Formatter(BaseFormatter):
    most_rows = 0

    def __call__(self, obj: Any) -> Message | None:
        if not (read := for_type(library.known.pages, type(obj))):
            return None
        try:
            fitting = MAX_TABLE_VALUES // max(1, len(_column_names(read, obj)))
            return _page(obj, read(obj, range(min(len(obj), self.most_rows, fitting)), None, False), 0)
        except Exception as error:  # The cell itself has done nothing wrong.
            notices.add(f"A table is shown without its data: {type(error).__name__}: {error!s:.200}")
            return None


@contextlib.contextmanager
def displayed_with_rows(shell: Any, most: int) -> Iterator[None]:
    """Adds up to `most` rows to each table's display."""
    if most:
        formatter = shell.display_formatter.formatters[TABLE] = _Formatter()
        formatter.most_rows = most
    try:
        yield
    finally:
        shell.display_formatter.formatters.pop(TABLE, None)


HANDLERS = {"get_table": get_table}
