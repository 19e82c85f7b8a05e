"""What a copy of a connection's databases lacks: attached files, temporary objects, variables and settings.

The SQL worker's connection and those of Python's cells are saved in this one way. Only the file around it differs.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

import duckdb

from kernelexec_kernel.libraries.duckdb.script import NO_LONGER_SEEDED, before_keyword, literal, quote, sets_seed
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.folders import located, portable

SCRATCH = "kernelexec_scratch"
ROWS = "kernelexec_rows_"
"""The rows of each temporary table are kept under this name and its number."""

_CREATES_MACRO_OR_TYPE = re.compile(r"create\s[\w\s]{0,40}?\btemp(?:orary)?\s+(?:macro|function|type)\b", re.IGNORECASE)
_CREATES_SECRET = re.compile(r"create\s[\w\s]{0,40}?\bsecret\b", re.IGNORECASE)
_MACROS_AND_TYPES = """
    SELECT function_oid, function_name FROM duckdb_functions() WHERE database_name = 'temp' AND NOT internal
    UNION SELECT type_oid, type_name FROM duckdb_types() WHERE database_name = 'temp' AND NOT internal ORDER BY 1
"""
_SEQUENCES = "SELECT sequence_name, 'CREATE TEMP' || sql[7:] FROM duckdb_sequences() WHERE temporary"
_TABLES = "SELECT table_name, sql FROM duckdb_tables() WHERE temporary ORDER BY table_oid"
_INDEXES = "SELECT index_name, sql FROM duckdb_indexes() WHERE database_name = 'temp'"
_VIEWS = "SELECT view_name, sql FROM duckdb_views() WHERE temporary AND NOT internal ORDER BY view_oid"
_TRIGGERS = "SELECT trigger_name, 'a temporary trigger' FROM duckdb_triggers() WHERE database_name = 'temp'"
DATABASES = "SELECT database_name, path, readonly, type FROM duckdb_databases() WHERE NOT internal"
# The first follows from `search_path`, and the second changes by itself when DuckDB first spills to the disk.
_SETTINGS = "SELECT name, value FROM duckdb_settings() WHERE name NOT IN ('schema', 'max_temp_directory_size')"
_READS_A_FRAME = re.compile(r"\b(?:pandas|arrow)_scan\w*\(")


def settings_of(connection: Any) -> dict[str, str]:
    return dict(connection.execute(_SETTINGS).fetchall())


def is_in_transaction(connection: Any) -> bool:
    first, second = (connection.execute("SELECT txid_current()").fetchall() for _ in range(2))
    return bool(first == second)


@contextlib.contextmanager
def attached(connection: Any, path: str, mode: str) -> Iterator[Any]:
    """Attaches a file as `SCRATCH`. It yields a cursor that sees what is committed, and leaves a transaction alone."""
    with connection.cursor() as cursor:
        cursor.execute(f"ATTACH {literal(path)} AS {SCRATCH} (TYPE duckdb, {mode})")
        try:
            yield cursor
        finally:
            cursor.execute(f"DETACH {SCRATCH}")


class ConnectionState:
    def __init__(self, connection: Any, usual: dict[str, str]) -> None:
        """`usual` has the settings that need not be saved while they have these values."""
        self._connection = connection
        self._usual = usual
        # The statement that made each temporary macro and type, by its id. DuckDB does not list a macro's defaults.
        self._sources: dict[int, str] = {}
        self.may_have_secrets = False  # To list them would fix the settings for secrets.
        self._is_seeded = False  # DuckDB has no way to read its generator's state.

    @contextlib.contextmanager
    def noting(self, statement: str) -> Iterator[None]:
        """Notes what a save has to know about the statement that the block runs."""
        self.may_have_secrets |= bool(_CREATES_SECRET.match(statement))
        self._is_seeded |= sets_seed(statement)
        if not _CREATES_MACRO_OR_TYPE.match(statement):
            yield
            return
        earlier = dict(self._rows(_MACROS_AND_TYPES))
        yield
        self._sources.update({key: statement for key, _ in self._rows(_MACROS_AND_TYPES) if key not in earlier})

    def describe(self, copied: Collection[str], rows_in: str) -> Message:
        """Returns notes for `copy_rows` and `load`.

        The caller saves the databases that are in `copied`, and on loading has what `copy_rows` wrote in `rows_in`.
        """
        unsaved, files = self._rows(_TRIGGERS), []
        for name, path, *how in self._rows(DATABASES):
            if path and os.path.isfile(path):
                files.append((name, portable(os.path.abspath(path)), *how))
            elif name not in copied:
                unsaved.append((name, "an attached database"))
        if self.may_have_secrets:
            with contextlib.suppress(duckdb.Error):
                unsaved += self._rows("SELECT name, 'a secret' FROM duckdb_secrets() WHERE NOT persistent")
        if self._is_seeded:
            unsaved.append(("<setseed>", NO_LONGER_SEEDED))
        # Each step is a name and the statements that bring it back.
        steps = [(name, [f"SET VARIABLE {quote(name)} = {value}"]) for name, value in self._variables()]
        steps += [(name, [sql]) for name, sql in self._rows(_SEQUENCES)]
        for key, name in self._rows(_MACROS_AND_TYPES):
            if key in self._sources:
                steps.append((name, [self._sources[key]]))
            else:
                unsaved.append((name, "a temporary macro or type"))
        # A frame that was registered under a name is a view with no SQL of its own. It comes back as a table.
        views = [(name, None if not sql or _READS_A_FRAME.search(sql) else sql) for name, sql in self._rows(_VIEWS)]
        tables = self._rows(_TABLES) + [(name, None) for name, sql in views if not sql]
        if is_in_transaction(self._connection):
            # A copy would become a part of the cell's transaction.
            unsaved += [(name, "a temporary table, while a transaction was open") for name, _ in tables]
            unsaved.append(("<open transaction>", "it was rolled back"))
            tables = []
        steps += [table_step(name, sql, f"{rows_in}.main.{ROWS}{at}") for at, (name, sql) in enumerate(tables)]
        steps += [(name, [sql]) for name, sql in self._rows(_INDEXES) + views if sql]
        prepared = self._rows("SELECT name, statement FROM duckdb_prepared_statements()")
        steps += [(name, [f"PREPARE {quote(name)} AS {sql}"]) for name, sql in prepared]
        settings = {name: value for name, value in self._rows(_SETTINGS) if self._usual.get(name, value) != value}
        return {
            "files": files,
            "steps": steps,
            "settings": settings,
            "temporary_tables": [name for name, _ in tables],
            "unsaved": [{"name": name, "reason": reason} for name, reason in unsaved],
        }

    def copy_rows(self, notes: Message) -> None:
        """Copies the rows of the temporary tables, which no other cursor can see, to `SCRATCH`."""
        for number, name in enumerate(notes["temporary_tables"]):
            self._connection.execute(f"CREATE TABLE {SCRATCH}.main.{ROWS}{number} AS FROM temp.main.{quote(name)}")

    def load(self, notes: Message) -> list[Message]:
        """Follows the notes, once the database is back. Returns what could not be restored."""
        present = {name for name, *_ in self._rows(DATABASES)}
        attaching = [
            (name, [_attachment(name, *rest)]) for name, *rest in notes.get("files", []) if name not in present
        ]
        # A view may have been made before a `USE` or after it, so it is tried on both sides of the settings.
        waiting = self._take_steps(attaching + notes.get("steps", []))
        settings = dict(notes.get("settings", {}).items() - settings_of(self._connection).items())
        failed = []
        for name in sorted(settings, key=lambda each: (each == "lock_configuration", each == "enable_external_access")):
            value = "NULL" if settings[name] is None else literal(settings[name])
            if reason := self._attempt([f"SET {quote(name)} = {value}"]):
                failed.append({"name": name, "reason": reason})
        waiting = self._take_steps([(name, statements) for name, statements, _ in waiting])
        waiting = self._take_steps([(name, list(map(_unbound, statements))) for name, statements, _ in waiting])
        return [*notes["unsaved"], *failed, *({"name": name, "reason": reason} for name, _, reason in waiting)]

    def _take_steps(self, steps: list[tuple[str, list[str]]]) -> list[tuple[str, list[str], str]]:
        """Returns those that fail, with the reason. One may need a later one, so they are tried while any succeeds."""
        while True:
            failed = [(name, statements, why) for name, statements in steps if (why := self._attempt(statements))]
            if len(failed) == len(steps):
                return failed
            steps = [(name, statements) for name, statements, _ in failed]

    def _attempt(self, statements: list[str]) -> str | None:
        """Runs all of the statements or none. Returns the error, if there is one."""
        self._connection.execute("BEGIN")
        try:
            for statement in statements:
                with self.noting(statement):
                    self._connection.execute(statement)
            self._connection.execute("COMMIT")
        except duckdb.InterruptException:
            raise
        except duckdb.Error as error:
            with contextlib.suppress(duckdb.TransactionException):  # A failed commit has ended it already.
                self._connection.execute("ROLLBACK")
            return str(error).partition("\n")[0] or type(error).__name__
        return None

    def _variables(self) -> Iterator[tuple[str, str]]:
        """Yields each variable's name, and an expression for its value."""
        for name, kind in self._rows("SELECT name, type FROM duckdb_variables()"):
            ((text,),) = self._rows(f"SELECT getvariable({literal(name)})::VARCHAR")
            yield name, f"CAST({'NULL' if text is None else literal(text)} AS {kind})"

    def _rows(self, query: str) -> list[Any]:
        return list(self._connection.execute(query).fetchall())


def table_step(name: str, definition: str | None, rows: str) -> tuple[str, list[str]]:
    """Returns the step that brings back a temporary table, whose rows are in the table `rows`."""
    making = definition or f"CREATE TEMP TABLE {quote(name)} AS FROM {rows} LIMIT 0"
    return name, [making, f"INSERT INTO temp.main.{quote(name)} FROM {rows}"]


def _attachment(name: str, path: str, is_read_only: bool, kind: str) -> str:
    # DuckDB would make a file that has gone anew, and empty, unless it is only to be read.
    mode = "READ_ONLY" if is_read_only or not os.path.exists(located(path)) else "READ_WRITE"
    return f"ATTACH {literal(located(path))} AS {quote(name)} (TYPE {quote(kind)}, {mode})"


def _unbound(statement: str) -> str:
    """Lets a view be made without what it reads, such as one of Python's DataFrames."""
    is_view = statement.startswith("CREATE TEMP VIEW ")
    return before_keyword(statement, "as", "WITH (DEFER_BINDING)") if is_view else statement
