"""The SQL worker's loop, which runs a cell's statements in turn, up to the first that fails."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import duckdb

from kernelexec_kernel.libraries.duckdb import script
from kernelexec_kernel.libraries.duckdb.state import ConnectionState, settings_of
from kernelexec_kernel.wire import Channel, Message
from kernelexec_kernel.workers import folders, requests
from kernelexec_kernel.workers.python import findings, library, short_forms
from kernelexec_kernel.workers.python.link import link
from kernelexec_kernel.workers.sql import database, results
from kernelexec_kernel.workers.sql.catalog import Catalog
from kernelexec_kernel.workers.sql.changes import NewTables
from kernelexec_kernel.workers.sql.damage import Damage
from kernelexec_kernel.workers.sql.lending import TableLender

_VERBS = {"INSERT": "inserted", "UPDATE": "updated", "DELETE": "deleted", "MERGE_INTO": "merged", "COPY": "copied"}
_QUIET = ("CREATE", "DROP", "ALTER", "SET", "TRANSACTION", "ATTACH", "DETACH", "LOAD", "PREPARE", "EXPORT")
_DEFINES = re.compile(r"\b(?:create|alter)\b", re.IGNORECASE)
_CALL = re.compile(r"^call\b", re.IGNORECASE)
_QUERY = re.compile(r"(?:select|from|with|values)\b", re.IGNORECASE)
_ENDS_IN_LIMIT = re.compile(r"\blimit\s+\d+(?:\s+offset\s+\d+)?(?:\s|--.*)*\Z", re.IGNORECASE)
_EXCERPT = re.compile(r"^LINE (\d+):(.*\n)", re.MULTILINE)
_NO_TABLE = re.compile(r"Table with name \"?(\w+)\"? does not exist")
_NO_EXTENSION = re.compile(r"\bINSTALL \w|[Ii]nstall it first|load the required extension|requires the extension")


class Cells:
    def __init__(
        self, connection: Any, catalog: Catalog, state: ConnectionState, lender: TableLender, settings: Message
    ) -> None:
        self._lender = lender
        self._connection = connection
        self._catalog = catalog
        self._state = state
        self._max_output: int = settings["max_output"]
        self._has_network = database.has_network(settings)
        self._has_getenv = False
        self._table_rows = 0
        self._damage = Damage(connection, catalog)
        self._new_tables = NewTables(connection)

    def execute(self, request: Message) -> Message:
        self._table_rows = request["table_rows"]
        if not _DEFINES.search(request["code"]):
            return self._execute(request)
        before = self._catalog.relations().values()
        reply = self._execute(request)
        return {**reply, "variable_notes": self._new_tables.notes(before, self._catalog.relations())}

    def _execute(self, request: Message) -> Message:
        with requests.environment(request["env"]):
            for statement in script.split(request["code"]):
                try:
                    self._run(statement.text)
                except (Exception, KeyboardInterrupt) as error:
                    link.disarm()
                    return self._failure(error, statement)
        return {"notices": self._catalog.take_notices()}

    def _run(self, text: str) -> None:
        connection, call = self._connection, self._catalog.with_frames(text)
        if not self._has_network and (extension := database.extension_to_download(text)) is not None:
            if database.is_installed(connection, extension):
                return
            raise duckdb.PermissionException(database.NO_DOWNLOADS)
        if "getenv" in text.lower():
            self._provide_getenv()
        text = _CALL.sub("FROM", text)  # The same, except that DuckDB would compute all the rows of a CALL.
        parsed = call(connection.extract_statements, text)
        kind = parsed[-1].type.name if parsed else ""
        if kind == "SELECT":
            self._lender.expect_renames()
        else:
            self._lender.expect_changes()
        with self._catalog.preferring_newer(text, kind), self._state.noting(text), self._damage.reported(text, call):
            self._perform(text, kind, call)

    def _perform(self, text: str, kind: str, call: Callable[..., Any]) -> None:
        connection = self._connection
        if kind in _QUIET:
            call(connection.execute, text)
            self._catalog.note_statement(text)
        elif kind == "EXPLAIN":
            _print("\n".join(row[-1] for row in call(connection.execute, text).fetchall()))
        elif kind in _VERBS and not script.has_keyword(text, "returning"):
            _print_count(call(connection.execute, text).fetchall(), kind)
        elif (relation := call(connection.sql, text)) is not None:
            if kind != "SELECT" and relation.columns == ["Count"]:
                _print_count(relation.fetchall(), kind)
            elif kind == "SELECT" or relation.columns != ["Success"]:
                # DuckDB has already run a query that has effects, such as one that calls `nextval`.
                is_pending = kind == "SELECT" and relation.type == "QUERY_RELATION"
                self._show(relation, text if is_pending and _QUERY.match(text) else None, call)

    def _show(self, relation: Any, query: str | None, call: Callable[..., Any]) -> None:
        def fetch(expressions: str, most: int) -> list[Any]:
            if query:  # Takes a third of the time of the steps below, but not every statement can be a subquery.
                source = call(self._connection.execute, f"FROM ({query}\n) SELECT {expressions} LIMIT {most}")
            else:
                source = call(call(relation.limit, most).project, expressions)
            return list(call(source.fetchall))

        is_limited = bool(query and _ENDS_IN_LIMIT.search(query))
        link.send(results.describe(relation, self._max_output, self._table_rows, fetch, is_limited=is_limited))

    def _provide_getenv(self) -> None:
        """Adds `getenv`, as DuckDB's own shell does."""
        if not self._has_getenv:
            self._has_getenv = True
            self._connection.create_function("getenv", lambda name: os.environ.get(name, ""), ["VARCHAR"], "VARCHAR")

    def _failure(self, error: BaseException, statement: script.Statement) -> Message:
        name = type(error).__name__
        value = _EXCERPT.sub(lambda excerpt: _renumber(excerpt, statement.line), str(error))
        if not self._has_network and _NO_EXTENSION.search(value):
            value = f"{value.splitlines()[0]}\n{database.NO_DOWNLOADS}"
        if (missing := _NO_TABLE.search(value)) and self._catalog.is_frame(missing[1]):
            value += f"\nSQL can only read Python's DataFrame. Copy it: CREATE TABLE {missing[1]} AS FROM {missing[1]}"
        if isinstance(error, (KeyboardInterrupt, duckdb.InterruptException)) or value == "Query interrupted":
            name = value = "KeyboardInterrupt"
        notices = self._catalog.take_notices()
        if database.end_aborted_transaction(self._connection):
            notices.append("The open transaction failed, and was rolled back.")
        traceback = f"In the statement at line {statement.line}:\n{value if value == name else f'{name}: {value}'}"
        return {**requests.failure(name, value, traceback), "notices": notices}


def _renumber(excerpt: re.Match[str], first_line: int) -> str:
    """Gives an error's excerpt the cell's line number.

    DuckDB counts from the statement's start, and the caret must move.
    """
    number = str(int(excerpt[1]) + first_line - 1)
    return f"LINE {number}:{excerpt[2]}{' ' * (len(number) - len(excerpt[1]))}"


def _print_count(rows: list[tuple[Any, ...]], kind: str) -> None:
    if rows and isinstance(rows[0][0], int):
        _print(f"{results.count_rows(rows[0][0])} {_VERBS.get(kind, 'changed')}")


def _print(text: str) -> None:
    link.send({"type": "stream", "name": "stdout", "text": text.rstrip("\n") + "\n"})


def main(channel: Channel, settings: Message, argument: str) -> None:
    folders.remember(settings)
    library.load("pandas")
    connection = database.connect(settings)
    catalog, state = Catalog(connection), ConnectionState(connection, settings_of(connection))
    lender = TableLender(connection, catalog)
    handlers: dict[str, Callable[[Message], Message]] = {
        "start": lambda request: {},
        "execute": Cells(connection, catalog, state, lender, settings).execute,
        "set_variable": catalog.set_variable,
        "get_variable": catalog.get_variable,
        "variables": catalog.list_variables,
        "stale_names": catalog.stale_names,
        "import_frames": catalog.import_frames,
        "forget_frames": catalog.forget_frames,
        "changed_tables": lender.changed_tables,
        "export_tables": lender.export_tables,
        "save": functools.partial(database.save, connection, catalog, state),
        "load": functools.partial(database.load, connection, catalog, state),
    }
    link.connect(channel)
    while True:
        request = link.next_request()
        if request["type"] in ("set_variable", "load") or request.get("seeds"):  # A seeded table follows Python.
            lender.expect_changes()
        try:
            try:
                link.arm()
                reply = handlers.get(request["type"], _refuse)(request)
            finally:
                link.disarm()
        except (Exception, KeyboardInterrupt) as error:
            link.disarm()
            database.end_aborted_transaction(connection)
            reply = requests.failure(type(error).__name__, str(error))
        if "error" in reply:  # A transaction may have been rolled back.
            lender.expect_changes()
        found = findings.take(has_failed="error" in reply)
        link.send({**reply, "type": "reply", "tables": short_forms.take(), "findings": found})


def _refuse(request: Message) -> Message:
    return {"refusal": f"SQL does not support {request['type']!r}"}
