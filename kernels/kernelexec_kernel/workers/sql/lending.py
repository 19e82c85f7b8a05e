"""Lends tables and views to Python's cells, as DataFrames."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any

import duckdb
import pyarrow as pa

from kernelexec_kernel import values
from kernelexec_kernel.platforms import system
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.sql import exporting
from kernelexec_kernel.workers.sql.catalog import Catalog
from kernelexec_kernel.workers.sql.precedence import Relation, fingerprint

_WORTH_FREEING = 8 * 2**20
_VIEW = "view"
"""This is the stamp of any view, whose rows can change with a file or a frame, and so are always read again."""


class TableLender:
    def __init__(self, connection: Any, catalog: Catalog) -> None:
        self._connection = connection
        self._catalog = catalog
        self._process = secrets.token_hex(4)  # Another process numbers its tables anew.
        self._relations: dict[str, Relation] | None = None
        self._fingerprints: dict[Relation, str] = {}

    def expect_renames(self) -> None:
        """Even a query can move a table out of a newer frame's way."""
        self._relations = None

    def expect_changes(self) -> None:
        self._relations, self._fingerprints = None, {}

    def changed_tables(self, request: Message) -> Message:
        stamps = request["stamps"].items()
        return {"names": [name for name, stamp in stamps if stamp == _VIEW or stamp != self._stamp(name)]}

    def export_tables(self, request: Message) -> Message:
        """Writes each name with its stamp, whether the table is newer than Python's frame, and its rows if needed."""
        tables, problems, room, frame = [], [], request["room"], None
        for name in request["names"]:
            relation, frame = self._find(name), None
            own = self._catalog.frame(name)
            is_newer = bool(relation and own is not None and self._is_newer(name, relation, own))
            if relation and name in request["read"] and (own is None or is_newer):
                call = self._catalog.with_frames(name)
                try:
                    if room is not None:
                        room -= self._measure(relation, call, room)
                    frame = exporting.to_frame(self._connection, relation, call)
                except (duckdb.Error, MemoryError) as error:
                    problems.append(f"Python could not read the SQL {relation.kind} `{name}`: {str(error)[:500]}")
            tables.append((name, self._stamp(name), is_newer, frame))
        with open(request["path"], "wb") as file:
            values.dump(tables, file, allow_pickle=True)
        del tables[:], frame
        if request["room"] is not None and request["room"] - room > _WORTH_FREEING:
            _return_free_memory()
        return {"notices": problems[:20]}

    def _measure(self, relation: Relation, call: Callable[..., Any], room: int) -> int:
        """Returns the bytes that a table needs. To run out of memory here would cost the session all of its tables."""
        rows, size = exporting.measure(self._connection, relation, call)
        if size > room:
            raise MemoryError(
                f"its {rows:,} rows need about {size >> 20:,} MB, and the session's memory limit leaves "
                f"{room >> 20:,} MB. Make a smaller table in SQL, with fewer rows or columns."
            )
        return size

    def _is_newer(self, name: str, relation: Relation, frame: Any) -> bool:
        rows = self._fingerprint(relation) if relation.kind == "table" else None
        return self._catalog.precedence.is_outdated(name.lower(), frame, rows)

    def _find(self, name: str) -> Relation | None:
        if self._relations is None:
            self._relations = self._catalog.relations()
        return self._relations.get(name.lower())

    def _stamp(self, name: str) -> str:
        """Returns what changes when a table is changed or made again."""
        if not (relation := self._find(name)):
            return ""
        if relation.kind == "view":
            return _VIEW
        return values.digest([self._process, relation.number, self._fingerprint(relation)])

    def _fingerprint(self, relation: Relation) -> str:
        if relation not in self._fingerprints:
            self._fingerprints[relation] = fingerprint(self._connection.sql(f"FROM {relation.sql}"))
        return self._fingerprints[relation]


def _return_free_memory() -> None:
    """Each allocator keeps what it has freed, and the session would be charged for that."""
    duckdb.connect(config={"threads": 1}).close()  # DuckDB's lets go when any database is closed.
    pa.default_memory_pool().release_unused()
    system.return_free_memory()
