"""Lists DuckDB's connections, whose threads a snapshot has to pause. A search of all objects would be slow."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from kernelexec_kernel.workers.python.compat import patching

opened: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    patching.after_import("duckdb", _track_connections)


def _track_connections(duckdb: Any) -> None:
    if not hasattr(duckdb, "DuckDBPyConnection"):  # It is a user's own module of that name.
        return
    original = duckdb.connect

    @functools.wraps(original, assigned=("__doc__",), updated=())
    def connect(*args: Any, **kwargs: Any) -> Any:
        connection = original(*args, **kwargs)
        opened.add(connection)
        return connection

    connect.__module__, connect.__qualname__ = "duckdb", "connect"
    duckdb.connect = connect
