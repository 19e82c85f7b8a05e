"""The settings that keep a database within the session's limits. By itself, DuckDB goes by the whole machine."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import tempfile
from typing import Any

from kernelexec_kernel.libraries.duckdb.script import literal
from kernelexec_kernel.workers import limits

# The rest is for Python's variables, and for what DuckDB does not count.
_SHARE_OF_MEMORY = 0.5
_MEGABYTES_PER_THREAD = 125


def config() -> dict[str, str]:
    """Returns the settings for a new database, which spills to a temporary folder of its own."""
    found = {"temp_directory": os.path.join(tempfile.gettempdir(), f"duckdb-{secrets.token_hex(8)}")}
    if limits.max_memory:
        share = int(limits.max_memory * _SHARE_OF_MEMORY)
        found["memory_limit"] = f"{share}MiB"
        found["threads"] = str(max(1, min(limits.cores(), share // _MEGABYTES_PER_THREAD)))
    return found


def apply(duckdb: Any, connection: Any) -> None:
    """Changes those settings of an open database that the code has not chosen.

    They cannot go in with `connect`, which refuses a database that is already open with other ones.
    """
    with contextlib.suppress(duckdb.Error), connection.cursor() as cursor:  # Its configuration may be locked.
        usual = _usual(duckdb)
        for name, value in config().items():
            present = _setting(cursor, name)
            if present == usual[name] or present.endswith(".tmp"):  # For a file, the folder is named after it.
                with contextlib.suppress(duckdb.Error):
                    cursor.execute(f"SET {name} = {literal(value)}")


@functools.cache
def _usual(duckdb: Any) -> dict[str, str]:
    """Returns DuckDB's own choices. The first call comes before its default connection is changed."""
    with duckdb.cursor() as cursor:
        return {name: _setting(cursor, name) for name in config()}


def _setting(cursor: Any, name: str) -> str:
    return str(cursor.execute(f"SELECT current_setting('{name}')").fetchone()[0])
