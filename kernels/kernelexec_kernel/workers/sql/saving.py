"""The database as a DuckDB file, which later versions of DuckDB can open."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.sql.catalog import Catalog
from kernelexec_kernel.workers.sql.script import literal

_FILE = "kernelexec_saved"
_NOTES = "kernelexec_notes"
_NOT_SAVED = """
    SELECT table_name, 'a temporary table' FROM duckdb_tables() WHERE temporary
    UNION ALL SELECT view_name, 'a temporary view' FROM duckdb_views() WHERE temporary AND NOT internal
    UNION ALL SELECT database_name, 'an attached database' FROM duckdb_databases()
        WHERE NOT internal AND database_name != 'memory'
"""


def save(connection: Any, catalog: Catalog, request: Message) -> Message:
    unsaved = [{"name": name, "reason": reason} for name, reason in connection.execute(_NOT_SAVED).fetchall()]
    notes = json.dumps({"definitions": catalog.definitions, "received": catalog.received, "unsaved": unsaved})
    with _attached(connection, request["path"], "READ_WRITE") as cursor:
        cursor.execute(f"COPY FROM DATABASE memory TO {_FILE}")
        cursor.execute(f"CREATE TABLE {_FILE}.main.{_NOTES} AS SELECT {literal(notes)} AS notes")
        cursor.execute(f"CHECKPOINT {_FILE}")
    return {}


def load(connection: Any, catalog: Catalog, request: Message) -> Message:
    with _attached(connection, request["path"], "READ_ONLY") as cursor:
        cursor.execute(f"COPY FROM DATABASE {_FILE} TO memory")
        notes = json.loads(cursor.execute(f"FROM memory.main.{_NOTES}").fetchone()[0])
        cursor.execute(f"DROP TABLE memory.main.{_NOTES}")
    catalog.definitions, catalog.received = notes["definitions"], notes["received"]
    return {"unsaved": notes["unsaved"]}


@contextlib.contextmanager
def _attached(connection: Any, path: str, mode: str) -> Iterator[Any]:
    """On a cursor of its own, which sees what has been committed and leaves an open transaction alone."""
    with connection.cursor() as cursor:
        cursor.execute(f"ATTACH {literal(path)} AS {_FILE} (TYPE duckdb, {mode})")
        try:
            yield cursor
        finally:
            cursor.execute(f"DETACH {_FILE}")
