"""What the model is told of the tables and views that a cell made: the same as of a new DataFrame."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import duckdb

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import summaries
from kernelexec_kernel.workers.sql.precedence import Relation

_MOST_NOTES = 20
_MOST_COLUMNS = 100
_COLUMNS = "SELECT column_name, data_type FROM duckdb_columns() WHERE table_oid = {} ORDER BY column_index"


class NewTables:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._told_columns: set[tuple[str, str]] = set()

    def notes(self, before: Collection[Relation], now: dict[str, Relation]) -> list[Message]:
        known = {(each.number, each.columns_hash) for each in before}  # One that was only renamed is not new.
        new = [(name, each) for name, each in now.items() if (each.number, each.columns_hash) not in known]
        notes = []
        for name, relation in new[:_MOST_NOTES]:
            with contextlib.suppress(duckdb.Error):
                notes.append({"name": summaries.cut(name, 200), **self._note(relation)})
        return notes

    def _note(self, relation: Relation) -> Message:
        found = self._connection.execute(_COLUMNS.format(relation.number)).fetchall()[:_MOST_COLUMNS]
        columns = [(summaries.cut(label, 60), summaries.cut(kind, 60)) for label, kind in found]
        if relation.kind == "view":  # To count its rows would be to run it.
            listed = ", ".join(f"{label if label.isidentifier() else repr(label)} {kind}" for label, kind in columns)
            return {"text": summaries.cut(f"view of {summaries.count(relation.column_count, 'column')}: {listed}", 400)}
        [(rows,)] = self._connection.execute(f"SELECT count(*) FROM {relation.sql}").fetchall()
        new = [column for column in columns if column not in self._told_columns]
        self._told_columns.update(new)
        unlisted = relation.column_count - len(columns) if new else 0
        return {"shape": [rows, relation.column_count], "columns": new, "unlisted": unlisted}
