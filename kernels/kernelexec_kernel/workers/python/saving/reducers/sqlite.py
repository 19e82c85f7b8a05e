"""SQLite connections. A database in memory is saved whole, and one in a file is opened again."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from kernelexec_kernel.workers.folders import located, portable
from kernelexec_kernel.workers.python.compat import sqlite_connections
from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Reducers, Saver

_PRAGMAS = ("foreign_keys", "recursive_triggers", "query_only")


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
    files = {name: file if os.path.isabs(file) else "" for _, name, file in cursor.execute("PRAGMA database_list")}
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
    return database, arguments, state, None, None, sqlite_setstate


def _function_names(cursor: Any) -> set[str]:
    return {row[0] for row in cursor.execute("PRAGMA function_list")}


def _image(cursor: Any, name: str) -> bytes | None:
    is_empty = not cursor.execute(f"PRAGMA {_quoted(name)}.page_count").fetchall()[0][0]
    return None if is_empty else cursor.connection.serialize(name=name)


def _temporary_objects(cursor: Any) -> Iterator[tuple[str, list[Any] | None]]:
    """Yields the statements that make SQLite's temporary objects again, each with the rows that it inserts, if any.

    SQLite cannot load an image as its temporary database. Tables come first, so that filling them fires no trigger.
    """
    listing = "SELECT type, name, sql FROM sqlite_temp_master WHERE sql NOT NULL"
    for kind, name, sql in cursor.execute(f"{listing} ORDER BY type != 'table', name LIKE 'sqlite%', rowid").fetchall():
        table = f"temp.{_quoted(name)}"
        if sql.startswith("CREATE VIRTUAL"):
            raise pickle.PicklingError("the connection has a temporary virtual table")
        if name == "sqlite_sequence":
            yield f"DELETE FROM {table}", None
        elif name.startswith("sqlite_"):  # Only the query planner reads these.
            continue
        else:
            yield sql if kind == "index" else sql.replace("CREATE", "CREATE TEMP", 1), None
        if kind == "table":
            columns = [_quoted(each[1]) for each in cursor.execute(f"PRAGMA temp.table_info({_quoted(name)})")]
            if "ROWID" not in sql.rpartition(")")[2].upper():
                columns.append("_rowid_")
            # The plus hides a column's declared type, so that no converter changes its values.
            rows = cursor.execute(f"SELECT {', '.join(f'+{each}' for each in columns)} FROM {table}").fetchall()
            yield f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})", rows


def _sqlite_cursor(saver: Saver, cursor: Any) -> Any:
    if cursor.description:
        saver.note("is a new cursor, without any rows that had not been fetched")
    attributes = {"row_factory": cursor.row_factory, "arraysize": cursor.arraysize}
    return sqlite_cursor, (cursor.connection,), attributes, None, None, rebuild.setstate


def database(path: str, content: bytes | str, foreign_keys: int, options: dict[str, Any] | None = None) -> Any:
    """Rebuilds a SQLite connection. Without a path it is in memory, and `content` is its image or an SQL script."""
    sqlite3 = importlib.import_module("sqlite3")
    options = dict(options or {})
    mode = "ro" if options.pop("read_only", False) else "rw"
    connection = sqlite3.connect(_sqlite_uri(path, mode), uri=True, **options)
    if isinstance(content, str):
        connection.executescript(content)
    else:
        image = sqlite3.connect(":memory:")  # A deserialised database cannot grow past 1 GiB, but its copy can.
        image.deserialize(content)
        image.backup(connection)
        image.close()
    connection.execute(f"PRAGMA foreign_keys = {foreign_keys:d}")
    return connection


def sqlite_setstate(connection: Any, state: dict[str, Any]) -> None:
    """Gives a SQLite connection its other databases, each a path or an image, then its temporary objects."""
    for name, source in state["attached"]:
        connection.execute(f"ATTACH ? AS {_quoted(name)}", [_sqlite_uri(source if isinstance(source, str) else "")])
        if isinstance(source, bytes):
            connection.deserialize(source, name=name)
    with connection:
        connection.execute("BEGIN")
        connection.execute("PRAGMA defer_foreign_keys = ON")
        for statement, rows in state["temporary"]:
            if rows is None:
                connection.execute(statement)
            else:
                connection.executemany(statement, rows)
    for name, value in state["pragmas"].items():
        connection.execute(f"PRAGMA {name} = {value:d}")
    rebuild.setstate(connection, state["attributes"])


def _sqlite_uri(path: str, mode: str = "rw") -> str:
    return f"file:{quote(located(path))}?mode={mode}" if path else ":memory:"


def sqlite_cursor(connection: Any) -> Any:
    with contextlib.suppress(sys.modules["sqlite3"].ProgrammingError):
        return connection.cursor()
    with contextlib.closing(type(connection)(":memory:")) as stand_in:  # The connection has been closed.
        return stand_in.cursor()


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


EXACT: Reducers = {"sqlite3.Connection": _sqlite_connection, "sqlite3.Cursor": _sqlite_cursor}
