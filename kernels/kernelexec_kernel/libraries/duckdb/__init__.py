"""DuckDB, as Python's cells use it. The SQL worker shares `limits`, `script` and `state`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import weakref
from functools import partial
from typing import Any

from kernelexec_kernel.libraries.duckdb import limits, script
from kernelexec_kernel.workers.python import forking
from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.library import Calls, Forks, Library, Pause
from kernelexec_kernel.workers.python.saving import process, rebuild
from kernelexec_kernel.workers.python.saving.reducers import Saver

# For each of DuckDB's pools, the setting that leaves it no thread. Older versions have only the first.
_AT_REST = {"threads": 1, "async_threads": 0}
_MAKE_TABLES = ("create", "create_view", "create_function", "insert_into", "to_table", "to_view")
_CHANGES = re.compile(
    r"\b(?:create|insert|update|delete|merge|alter|drop|truncate|copy|import|attach|use|set"
    r"|reset|pragma|load|setseed|nextval)\b",
    re.IGNORECASE,
)

_opened: weakref.WeakSet[Any] = weakref.WeakSet()


def _is_duckdb(module: Any) -> bool:
    """Tells the library from a user's own module of that name."""
    return hasattr(module, "DuckDBPyConnection")


def _track_connections(duckdb: Any) -> None:
    """Lists the connections, whose threads a snapshot has to pause. A search of all objects would be slow."""
    if not _is_duckdb(duckdb):
        return
    original = duckdb.connect

    @functools.wraps(original, assigned=("__doc__",), updated=())
    def connect(*args: Any, **kwargs: Any) -> Any:
        connection = original(*args, **kwargs)
        _opened.add(connection)
        return connection

    connect.__module__, connect.__qualname__ = "duckdb", "connect"
    duckdb.connect = connect


def mend(duckdb: Any, connection: Any) -> None:
    """Turns off what would cost a model its attention, or a turn."""
    # Nobody sees the bar move, and it leaves a widget's text. Without ipywidgets it is off, and cannot be set.
    with contextlib.suppress(duckdb.Error):
        connection.execute("SET enable_progress_bar = false")
    # This optimizer, which DuckDB 1 lacks, makes TRY_CAST raise for a CSV file's column.
    with contextlib.suppress(duckdb.Error):
        if connection.execute("SELECT current_setting('disabled_optimizers')").fetchall() == [("",)]:
            connection.execute("SET disabled_optimizers = 'type_pushdown'")


def _set_up_connections(duckdb: Any) -> None:
    def set_up(connection: Any, *_: Any, **__: Any) -> None:
        mend(duckdb, connection)
        limits.apply(duckdb, connection)

    if _is_duckdb(duckdb):
        set_up(duckdb)
        patching.observe_function(duckdb, "connect", set_up)


def _pause(duckdb: Any, pause: Pause) -> None:
    """Stops DuckDB's threads. Closing a database that has lost them would crash."""
    if not _is_duckdb(duckdb):
        return
    if forking.threads_are_at_work():  # One may be in a query, and a pause would wait for its end.
        pause.is_complete = False
        return
    for connection in [*_opened, duckdb]:
        with contextlib.suppress(Exception):  # It is closed.
            _pause_database(connection.cursor(), pause)  # A cursor of our own leaves the user's pending rows alone.


def _pause_database(cursor: Any, pause: Pause) -> None:
    paths = [os.path.realpath(path) for _, _, path in cursor.execute("PRAGMA database_list").fetchall() if path]
    pause.files.update(path + suffix for path in paths for suffix in ("", ".wal"))
    for setting, at_rest in _AT_REST.items():
        (threads,) = cursor.execute(f"SELECT current_setting('{setting}')").fetchone()
        if int(threads) > at_rest:
            try:
                _set_threads(cursor, setting, at_rest)
                pause.undoing.append(partial(_set_threads, cursor, setting, int(threads)))
            except Exception:  # Its configuration is locked.
                pause.is_complete = False


def _set_threads(cursor: Any, setting: str, count: int) -> None:
    cursor.execute(f"SET {setting} = {count}")
    cursor.execute("SELECT 1").fetchall()  # The setting takes effect with the next query.


def _reduce_connection(saver: Saver, connection: Any) -> Any:
    from kernelexec_kernel.libraries.duckdb import saving

    return saving.reduce_connection(saver, connection)


def _default_connection(duckdb: Any) -> Calls:
    """Saves the default connection, for which it is enough to pickle it."""
    if not _is_duckdb(duckdb):
        return []
    from kernelexec_kernel.libraries.duckdb import saving

    return [partial(rebuild.same, saving.default_connection())]


def _seed(duckdb: Any) -> Calls:
    """Names a seed as lost. DuckDB cannot read a generator's state, or tell which connection was seeded."""
    if script.sets_seed(process.code_run_here()):
        raise ValueError(script.NO_LONGER_SEEDED)
    return []


def _may_write_by_default(attributes: set[str], texts: list[str]) -> bool:
    """Tells whether a cell may change the default connection's tables or settings."""
    return not attributes.isdisjoint(_MAKE_TABLES) or any(map(_CHANGES.search, texts))


LIBRARY = Library(
    own_data={"duckdb": _may_write_by_default},
    patches={"duckdb": [_track_connections]},
    limits={"duckdb": _set_up_connections},
    reducers={"duckdb.DuckDBPyConnection": _reduce_connection, "_duckdb.DuckDBPyConnection": _reduce_connection},
    settings={"<DuckDB's default connection>": ("duckdb", _default_connection), "<setseed>": ("duckdb", _seed)},
    saved_setters={r"duckdb\.(?:un)?register"},
    # Reading its catalog would discard the rows that a connection has yet to hand over.
    forks={"duckdb": Forks(pause=_pause, is_saved_in="a child")},
)
