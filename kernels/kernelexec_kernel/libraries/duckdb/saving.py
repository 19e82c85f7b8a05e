"""Saves the connections of Python's cells. A database in memory is saved whole, and one in a file is opened again."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import duckdb

from kernelexec_kernel import processes
from kernelexec_kernel.libraries.duckdb import state
from kernelexec_kernel.libraries.duckdb.script import literal, quote
from kernelexec_kernel.libraries.duckdb.state import SCRATCH
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.folders import located, portable
from kernelexec_kernel.workers.python.saving import process, rebuild, statefile
from kernelexec_kernel.workers.python.saving.reducers import Saver
from kernelexec_kernel.workers.python.saving.statefile import CHUNK_BYTES, Blob

_FUNCTIONS = "SELECT DISTINCT function_name FROM duckdb_functions() WHERE internal AND function_type = 'scalar'"
_CATALOGS = [
    *(f"duckdb_{kind}() WHERE NOT internal AND" for kind in ("tables", "views", "types", "schemas", "functions")),
    "duckdb_sequences() WHERE",
]
# These follow from the machine or from how the database was opened, or a snapshot has changed them.
_OWN_SETTINGS = {"threads", "worker_threads", "async_threads", "access_mode", "temp_directory", "duckdb_api"}
_OWN_SETTINGS |= {"allocator_background_threads", "enable_progress_bar"}


def reduce_connection(saver: Saver, connection: Any) -> Any:
    try:
        cursor = connection.cursor()  # It sees what has been committed, and has no transaction open.
    except duckdb.ConnectionException:
        return rebuild.closed_database, ("duckdb",)
    with cursor:
        earlier = saver.seen.setdefault("duckdb", [])
        relative = _sharing_a_database(cursor, earlier)
        earlier.append(connection)
        databases = {name: (path, read_only) for name, path, read_only, _ in cursor.execute(state.DATABASES).fetchall()}
        in_memory = [name for name, (path, _) in databases.items() if not path]
        copies = {name: _copy(saver, cursor, name) for name in in_memory if relative is None}
        path, read_only = databases[cursor.execute("SELECT current_database()").fetchone()[0]]
        # A query on the live connection would discard the rows that it has yet to hand over.
        if not processes.may_fork:
            saver.note("has a connection without any temporary tables, registered frames or settings that it had")
        own = _own_state(saver, connection if processes.may_fork else cursor, in_memory)
    opening = (portable(os.path.abspath(path)) if path else ":memory:", read_only, connection is default_connection())
    making = (open_connection, opening) if relative is None else (operator.methodcaller("cursor"), (relative,))
    return *making, (copies, *own), None, None, connection_setstate


def _sharing_a_database(cursor: Any, others: list[Any]) -> Any:
    """Returns a connection among `others` that sees what `cursor` attaches, if there is one."""
    if not others:
        return None
    cursor.execute(f"ATTACH ':memory:' AS {SCRATCH} (READ_WRITE)")
    try:
        query = f"FROM duckdb_databases() WHERE database_name = '{SCRATCH}'"
        return next((other for other in others if other.cursor().execute(query).fetchall()), None)
    finally:
        cursor.execute(f"DETACH {SCRATCH}")


def _own_state(saver: Saver, connection: Any, copied: list[str]) -> tuple[Blob, Message]:
    """Returns the rows of a connection's temporary tables, and the notes on the rest."""
    code = process.code_run_here()
    with duckdb.connect(config={"threads": 1}) as fresh:
        usual = {name: value for name, value in state.settings_of(fresh).items() if name not in _OWN_SETTINGS}
        if "create_function" in code:  # To list functions is slow.
            added = set(connection.execute(_FUNCTIONS).fetchall()) - set(fresh.execute(_FUNCTIONS).fetchall())
            if added:
                saver.note(f"has lost the SQL functions {', '.join(sorted(name for (name,) in added))}")
    own = state.ConnectionState(connection, usual)
    own.may_have_secrets = "secret" in code.lower()
    notes = own.describe(copied, SCRATCH)
    for each in notes["unsaved"]:
        saver.note(_describe_loss(each))
    rows = _database_file(saver, connection, lambda _: own.copy_rows(notes)) if notes["temporary_tables"] else b""
    return rows, {**notes, "unsaved": []}


def _describe_loss(unsaved: Message) -> str:
    return f"has a connection that has lost `{unsaved['name']}` ({unsaved['reason']})"


def _copy(saver: Saver, cursor: Any, name: str) -> Blob:
    if not any(cursor.execute(f"FROM {each} database_name = {literal(name)}").fetchone() for each in _CATALOGS):
        return b""
    return _database_file(saver, cursor, lambda it: it.execute(f"COPY FROM DATABASE {quote(name)} TO {SCRATCH}"))


def _database_file(saver: Saver, connection: Any, fill: Callable[[Any], object]) -> Blob:
    """Attaches an empty database, calls `fill` with a cursor, and returns the database's file."""
    path = f"{saver.file.path}.duckdb"
    try:
        with state.attached(connection, path, "READ_WRITE") as cursor:
            fill(cursor)
            cursor.execute(f"CHECKPOINT {SCRATCH}")
        with open(path, "rb") as file:
            return saver.file.add_blob(iter(lambda: file.read(CHUNK_BYTES), b""), os.path.getsize(path))
    except duckdb.IOException as error:
        saver.file.failure = OSError(str(error))
        raise
    except duckdb.OutOfMemoryException as error:
        raise MemoryError from error
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def default_connection() -> Any:
    default: Any = duckdb.default_connection
    return default() if callable(default) else default  # It became a function in DuckDB 1.2.


def open_connection(path: str, read_only: bool, is_default: bool) -> Any:
    connection = duckdb.connect(located(path), read_only)
    if is_default:
        duckdb.set_default_connection(connection)
    return connection


def connection_setstate(connection: Any, saved: tuple[dict[str, Blob], Blob, Message]) -> None:
    copies, rows, notes = saved
    for name, content in copies.items():
        connection.execute(f"ATTACH IF NOT EXISTS ':memory:' AS {quote(name)} (READ_WRITE)")
        if content:
            with _attached(connection, content) as cursor:
                cursor.execute(f"COPY FROM DATABASE {SCRATCH} TO {quote(name)}")
    with _attached(connection, rows) if rows else contextlib.nullcontext():
        failed = state.ConnectionState(connection, {}).load(notes)
    statefile.current().differences.extend(map(_describe_loss, failed))


def old_setstate(connection: Any, saved: dict[str, Any]) -> None:
    """Reads the form that connections had before they were saved with notes."""
    for name, value in saved.get("variables", ()):
        connection.execute(f"SET VARIABLE {quote(name)} = ?", [value])
    settings = dict(saved.get("settings", ()))
    if "schema" in saved:
        settings["search_path"] = ".".join(map(quote, saved["schema"]))
    steps = [state.table_step(name, sql, f"{SCRATCH}.{quote(name)}") for name, sql in saved.get("temporary_tables", ())]
    steps += [(sql, [sql]) for sql in saved.get("temporary_views", ())]
    files = [each for each in saved["databases"] if isinstance(each[1], str)]
    copies = {name: content for name, content, *_ in saved["databases"] if not isinstance(content, str)}
    notes = {"files": files, "steps": steps, "settings": settings, "unsaved": []}
    connection_setstate(connection, (copies, saved.get("temporary_rows", b""), notes))


@contextlib.contextmanager
def _attached(connection: Any, content: Blob) -> Iterator[Any]:
    path = f"{statefile.current().scratch}.duckdb"
    with open(path, "wb") as file:
        statefile.current().copy(content, file)
    try:
        with state.attached(connection, path, "READ_ONLY") as cursor:
            yield cursor
    finally:
        os.unlink(path)
