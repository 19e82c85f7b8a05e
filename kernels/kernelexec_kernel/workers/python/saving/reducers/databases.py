"""SQLite and DuckDB connections. A database in memory is saved whole, and one in a file is opened again."""

from __future__ import annotations

import contextlib
import operator
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from kernelexec_kernel import processes
from kernelexec_kernel.workers.folders import portable
from kernelexec_kernel.workers.python.compat import sqlite_connections
from kernelexec_kernel.workers.python.saving import process, rebuild
from kernelexec_kernel.workers.python.saving.reducers import Saver, Table
from kernelexec_kernel.workers.python.saving.statefile import CHUNK_BYTES, Blob

_PRAGMAS = ("foreign_keys", "recursive_triggers", "query_only")
_SCRATCH = rebuild.DUCKDB_SCRATCH
_SEQUENCES = "duckdb_sequences() WHERE"
_FUNCTIONS = "SELECT DISTINCT function_name FROM duckdb_functions() WHERE internal AND function_type = 'scalar'"
_SETTINGS = "SELECT name, value FROM duckdb_settings()"
# These follow from the machine or from how the database was opened, or a snapshot has changed them.
_OWN_SETTINGS = {"threads", "worker_threads", "async_threads", "access_mode", "temp_directory", "schema", "search_path"}
_OWN_SETTINGS |= {"max_temp_directory_size", "duckdb_api", "allocator_background_threads", "enable_progress_bar"}


def _sqlite_connection(saver: Saver, connection: Any) -> Any:
    """Runs no statement that reads a database's file, which a snapshot has let go of."""
    try:
        cursor = connection.cursor()
    except sys.modules["sqlite3"].ProgrammingError as error:
        if "closed" not in str(error):
            raise
        return rebuild.closed_database, ("sqlite3",)
    cursor.row_factory = None
    # A database that was loaded from an image has a made-up file name, which is relative.
    files = {name: file * os.path.isabs(file) for _, name, file in cursor.execute("PRAGMA database_list")}
    if connection.in_transaction and any(files.values()):
        raise pickle.PicklingError("the connection had uncommitted changes")
    if connection.in_transaction:
        saver.note("has a connection whose open transaction was committed")
    path, has_temporary = files.pop("main"), files.pop("temp", None) is not None
    content: bytes | str = ""
    if not path and cursor.execute("PRAGMA page_count").fetchall()[0][0]:
        content = connection.serialize() if hasattr(connection, "serialize") else "\n".join(connection.iterdump())
    with contextlib.closing(sys.modules["sqlite3"].connect(":memory:")) as fresh:
        if added := sorted(_function_names(cursor) - _function_names(fresh)):
            saver.note(f"has lost the SQL functions {', '.join(added)}")
    pragmas = {name: cursor.execute(f"PRAGMA {name}").fetchall()[0][0] for name in _PRAGMAS}
    arguments = (portable(path), content, pragmas.pop("foreign_keys"), sqlite_connections.options_of(connection))
    attributes = {name: getattr(connection, name) for name in ("row_factory", "text_factory", "isolation_level")}
    attached = [(name, portable(file) or _image(cursor, name)) for name, file in files.items()]
    state = {
        "attached": attached,
        "temporary": list(_temporary_objects(cursor)) if has_temporary else [],
        "pragmas": pragmas,
        "attributes": attributes,
    }
    return rebuild.database, arguments, state, None, None, rebuild.sqlite_setstate


def _function_names(cursor: Any) -> set[str]:
    return {row[0] for row in cursor.execute("PRAGMA function_list")}


def _image(cursor: Any, name: str) -> bytes | None:
    is_empty = not cursor.execute(f"PRAGMA {rebuild.sql_name(name)}.page_count").fetchall()[0][0]
    return None if is_empty else cursor.connection.serialize(name=name)


def _temporary_objects(cursor: Any) -> Iterator[tuple[str, list[Any] | None]]:
    """Yields the statements that make SQLite's temporary objects again, each with the rows that it inserts, if any.

    SQLite cannot load an image as its temporary database. Tables come first, so that filling them fires no trigger.
    """
    listing = "SELECT type, name, sql FROM sqlite_temp_master WHERE sql NOT NULL"
    for kind, name, sql in cursor.execute(f"{listing} ORDER BY type != 'table', name LIKE 'sqlite%', rowid").fetchall():
        table = f"temp.{rebuild.sql_name(name)}"
        if sql.startswith("CREATE VIRTUAL"):
            raise pickle.PicklingError("the connection has a temporary virtual table")
        if name == "sqlite_sequence":
            yield f"DELETE FROM {table}", None
        elif name.startswith("sqlite_"):  # Only the query planner reads these.
            continue
        else:
            yield sql if kind == "index" else sql.replace("CREATE", "CREATE TEMP", 1), None
        if kind == "table":
            columns = [
                rebuild.sql_name(each[1])
                for each in cursor.execute(f"PRAGMA temp.table_info({rebuild.sql_name(name)})")
            ]
            columns += ["_rowid_"] * ("ROWID" not in sql.rpartition(")")[2].upper())
            # The plus hides a column's declared type, so that no converter changes its values.
            rows = cursor.execute(f"SELECT {', '.join(f'+{each}' for each in columns)} FROM {table}").fetchall()
            yield f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})", rows


def _sqlite_cursor(saver: Saver, cursor: Any) -> Any:
    if cursor.description:
        saver.note("is a new cursor, without any rows that had not been fetched")
    attributes = {"row_factory": cursor.row_factory, "arraysize": cursor.arraysize}
    return rebuild.sqlite_cursor, (cursor.connection,), attributes, None, None, rebuild.setstate


def _duckdb_connection(saver: Saver, connection: Any) -> Any:
    duckdb = sys.modules["duckdb"]
    try:
        cursor = connection.cursor()  # It sees what has been committed, and has no transaction open.
    except duckdb.ConnectionException:
        return rebuild.closed_database, ("duckdb",)
    with cursor:
        earlier = saver.seen.setdefault("duckdb", [])
        relative = _sharing_a_database(cursor, earlier)
        earlier.append(connection)
        if relative is not None:
            return operator.methodcaller("cursor"), (relative,), *_duckdb_state(saver, connection, [])
        listing = "SELECT database_name, path, readonly, type FROM duckdb_databases() WHERE NOT internal"
        (main,) = cursor.execute("SELECT current_database()").fetchone()
        databases = [
            (name, portable(os.path.abspath(path)) if path else _copy(saver, cursor, name), read_only, kind)
            for name, path, read_only, kind in cursor.execute(listing).fetchall()
        ]
    _, content, read_only, _ = next(each for each in databases if each[0] == main)
    opening = (content if isinstance(content, str) else ":memory:", read_only, connection is rebuild.duckdb_default())
    return rebuild.duckdb_connection, opening, *_duckdb_state(saver, connection, databases)


def _sharing_a_database(cursor: Any, others: list[Any]) -> Any:
    """Returns a connection among `others` that sees what `cursor` attaches, if there is one."""
    if not others:
        return None
    cursor.execute(f"ATTACH ':memory:' AS {_SCRATCH} (READ_WRITE)")
    try:
        query = f"FROM duckdb_databases() WHERE database_name = '{_SCRATCH}'"
        return next((other for other in others if other.cursor().execute(query).fetchall()), None)
    finally:
        cursor.execute(f"DETACH {_SCRATCH}")


def _duckdb_state(saver: Saver, connection: Any, databases: list[Any]) -> tuple[Any, ...]:
    """Returns the rest of a reduction, with what belongs to this one connection."""

    def rows(query: str) -> list[Any]:
        return list(connection.execute(query).fetchall())

    if not processes.may_fork:  # A query on the live connection would discard the rows that it has yet to hand over.
        saver.note("has a connection without any temporary tables, registered frames or settings that it had")
        return {"databases": databases}, None, None, rebuild.duckdb_setstate
    if rows("SELECT txid_current()") == rows("SELECT txid_current()"):
        saver.note("has a connection whose open transaction was rolled back")
        return {"databases": databases}, None, None, rebuild.duckdb_setstate
    with sys.modules["duckdb"].connect(config={"threads": 1}) as fresh:
        usual = dict(fresh.execute(_SETTINGS).fetchall())
        # To list functions is slow, so it is done only if a cell may have added one.
        may_have_added = any("create_function" in line for lines in process.cell_sources().values() for line in lines)
        if may_have_added and (added := set(rows(_FUNCTIONS)) - set(fresh.execute(_FUNCTIONS).fetchall())):
            saver.note(f"has lost the SQL functions {', '.join(sorted(name for (name,) in added))}")
    views = rows("SELECT view_name, sql FROM duckdb_views() WHERE temporary AND NOT internal ORDER BY view_oid")
    # A frame that was registered under a name is a view with no SQL. It comes back as a table.
    tables = rows("SELECT table_name, sql FROM duckdb_tables() WHERE temporary ORDER BY table_oid")
    tables += [(name, None) for name, sql in views if not sql or "_scan(" in sql]
    state = {
        "databases": databases,
        "settings": [
            each for each in rows(_SETTINGS) if each[0] not in _OWN_SETTINGS and usual.get(each[0], each[1]) != each[1]
        ],
        "variables": [
            (name, *rows(f"SELECT getvariable({rebuild.sql_text(name)})")[0])
            for (name,) in rows("SELECT name FROM duckdb_variables()")
        ],
        "schema": rows("SELECT current_database(), current_schema()")[0],
        "temporary_tables": tables,
        "temporary_views": [sql for name, sql in views if (name, None) not in tables],
    }
    if tables:
        with _scratch_database(saver, connection) as blob:
            for name in (rebuild.sql_name(name) for name, _ in tables):
                connection.execute(f"CREATE TABLE {_SCRATCH}.{name} AS FROM temp.{name}")
        state["temporary_rows"] = blob[0]
    return state, None, None, rebuild.duckdb_setstate


def _copy(saver: Saver, cursor: Any, name: str) -> Blob:
    kinds = [f"duckdb_{kind}() WHERE NOT internal AND" for kind in ("tables", "views", "types", "schemas", "functions")]
    queries = (f"SELECT 1 FROM {kind} database_name = {rebuild.sql_text(name)}" for kind in (*kinds, _SEQUENCES))
    if not any(cursor.execute(query).fetchone() for query in queries):
        return b""
    with _scratch_database(saver, cursor) as blob:
        cursor.execute(f"COPY FROM DATABASE {rebuild.sql_name(name)} TO {_SCRATCH}")
    return blob[0]


@contextlib.contextmanager
def _scratch_database(saver: Saver, connection: Any) -> Iterator[list[Blob]]:
    """Attaches an empty database. After the block, the list that this yields holds its file as a blob."""
    path = f"{saver.file.path}.duckdb"
    blob: list[Blob] = []
    try:
        connection.execute(f"ATTACH {rebuild.sql_text(path)} AS {_SCRATCH} (TYPE duckdb, READ_WRITE)")
        try:
            yield blob
            connection.execute(f"CHECKPOINT {_SCRATCH}")
        finally:
            connection.execute(f"DETACH {_SCRATCH}")
        with open(path, "rb") as file:
            blob.append(saver.file.add_blob(iter(lambda: file.read(CHUNK_BYTES), b""), os.path.getsize(path)))
    except sys.modules["duckdb"].IOException as error:
        saver.file.failure = OSError(str(error))
        raise
    except sys.modules["duckdb"].OutOfMemoryException as error:
        raise MemoryError from error
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _process_connection(saver: Saver, connection: Any) -> Any:
    raise pickle.PicklingError("a connection to another process cannot be saved")


EXACT: Table = {
    "sqlite3.Connection": _sqlite_connection,
    "sqlite3.Cursor": _sqlite_cursor,
    "duckdb.DuckDBPyConnection": _duckdb_connection,
    "_duckdb.DuckDBPyConnection": _duckdb_connection,
    "multiprocessing.Connection": _process_connection,
}
