"""The connection with its limits, interrupts and extensions, and its saved form: a file that later DuckDBs can open."""

from __future__ import annotations

import json
import os
import re
import signal
import tempfile
import threading
from typing import Any

import duckdb

from kernelexec_kernel.libraries.duckdb import limits, mend
from kernelexec_kernel.libraries.duckdb.script import literal
from kernelexec_kernel.libraries.duckdb.state import ROWS, SCRATCH, ConnectionState, attached
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.sql.catalog import Catalog

NO_DOWNLOADS = "DuckDB cannot download extensions or read URLs, because the network is off in this session."
_DOWNLOAD = re.compile(r"""(?:(?:force\s+)?install\b|update\s+extensions\b(?!\s+set\b))\s*["']?(\w*)""", re.IGNORECASE)
_NOTES = "kernelexec_notes"


def connect(settings: Message) -> Any:
    tempfile.tempdir = None  # The template's is not this kernel's.
    connection = duckdb.connect(config={**limits.config(), "autoinstall_known_extensions": has_network(settings)})
    mend(duckdb, connection)
    _interrupt_on_signals(connection)
    return connection


def has_network(settings: Message) -> bool:
    sandbox = settings.get("sandbox", {})
    return bool(sandbox.get("network", True) or sandbox.get("gateway"))


def extension_to_download(statement: str) -> str | None:
    found = _DOWNLOAD.match(statement)
    return found[1].lower() if found else None


def is_installed(connection: Any, extension: str) -> bool:
    query = "SELECT extension_name FROM duckdb_extensions() WHERE installed OR loaded"
    return (extension,) in connection.execute(query).fetchall()


def end_aborted_transaction(connection: Any) -> bool:
    """Rolls back an aborted transaction, which would refuse every later statement. Returns whether there was one."""
    try:
        connection.execute("SELECT 1").fetchall()
    except duckdb.Error:
        connection.execute("ROLLBACK")
        return True
    return False


def _interrupt_on_signals(connection: Any) -> None:
    """Interrupts queries on a signal.

    Python's handlers wait for the main thread, which DuckDB may keep for a whole query.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def watch() -> None:
        while os.read(reader, 64):
            connection.interrupt()

    threading.Thread(target=watch, daemon=True).start()


def save(connection: Any, catalog: Catalog, state: ConnectionState, request: Message) -> Message:
    # Before the file is attached: an open transaction that had seen it would refuse the next save.
    notes = {"definitions": catalog.definitions, "received": catalog.received, **state.describe(["memory"], "memory")}
    notes.update(older_frames=catalog.precedence.older_frames, undated=sorted(catalog.precedence.undated))
    with attached(connection, request["path"], "READ_WRITE") as cursor:
        cursor.execute(f"COPY FROM DATABASE memory TO {SCRATCH}")
        state.copy_rows(notes)
        cursor.execute(f"CREATE TABLE {SCRATCH}.main.{_NOTES} AS SELECT {literal(json.dumps(notes))} AS notes")
        cursor.execute(f"CHECKPOINT {SCRATCH}")
    return {}


def load(connection: Any, catalog: Catalog, state: ConnectionState, request: Message) -> Message:
    with attached(connection, request["path"], "READ_ONLY") as cursor:
        cursor.execute(f"COPY FROM DATABASE {SCRATCH} TO memory")
        notes = json.loads(cursor.execute(f"FROM memory.main.{_NOTES}").fetchone()[0])
        cursor.execute(f"DROP TABLE memory.main.{_NOTES}")
    catalog.definitions, catalog.received = notes["definitions"], notes["received"]
    unsaved = state.load(notes)
    for number in range(len(notes.get("temporary_tables", []))):
        connection.execute(f"DROP TABLE memory.main.{ROWS}{number}")
    catalog.precedence.older_frames = notes.get("older_frames", {})
    catalog.precedence.undated = set(notes["undated"] if "undated" in notes else catalog.relations())
    return {"unsaved": unsaved}
