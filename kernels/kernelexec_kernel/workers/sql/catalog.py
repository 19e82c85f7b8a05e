"""What a name means: a table, a seeded table that follows Python's variable, or one of Python's DataFrames."""

from __future__ import annotations

import builtins
import contextlib
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

from kernelexec_kernel import values
from kernelexec_kernel.libraries.duckdb import script
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import frames, summaries
from kernelexec_kernel.workers.requests import listing
from kernelexec_kernel.workers.sql import exporting
from kernelexec_kernel.workers.sql.precedence import Precedence, Relation, fingerprint

_DEFINITION = re.compile(
    r"""create\s[\w\s]{0,40}?\b(?:view|macro|function)\s+(?:if\s+not\s+exists\s+)?(?:"?\w+"?\.)*"?(\w+)""",
    re.IGNORECASE,
)
_RELATIONS = """
    SELECT database_name, schema_name, table_name, 'table', column_count, table_oid, hash(sql[instr(sql, '('):])
    FROM duckdb_tables() WHERE NOT internal UNION ALL
    SELECT database_name, schema_name, view_name, 'view', column_count, view_oid, 0
    FROM duckdb_views() WHERE NOT internal
"""


def _call(*_: Any) -> Any:
    """Has no local that DuckDB could take for a table."""
    return _[0](*_[1:])


def _caller(tables: dict[str, Any]) -> Callable[..., Any]:
    """Calls its first argument with the rest. DuckDB looks in its globals for a name that no table has."""
    return types.FunctionType(_call.__code__, {**tables, "__builtins__": builtins})


class Catalog:
    def __init__(self, connection: Any) -> None:
        self.definitions: dict[str, list[str]] = {}
        """These are the words in each view and macro, through which a cell can read a frame that it does not name."""
        self.received: dict[str, list[str]] = {}
        """For each table that the host sent, this has the digest of its frame and the fingerprint of its rows."""
        self._notices: dict[str, str] = {}
        self.precedence = Precedence(connection, self._notices)
        self._connection = connection
        self._frames: dict[str, Any] = {}
        self._version: int | None = None
        self._current: set[str] = set()

    def take_notices(self) -> list[str]:
        taken = list(self._notices.values())
        self._notices.clear()
        return taken

    def _note_mixed_columns(self, name: str, table: Any) -> None:
        if columns := (table.schema.metadata or {}).get(frames.MIXED_COLUMNS, b"").decode():
            notice = (
                f"These columns of `{name}` hold values of several types, so SQL has them as text: {columns[:500]}."
            )
            self._notices[notice] = notice

    def with_frames(self, code: str) -> Callable[..., Any]:
        """Returns a caller that shows DuckDB the frames, spelled as `code` spells them."""
        scope = {}
        if self._frames:
            any_case = self._frames_in_any_case()
            spellings = (word for word in self._reach(script.words(code)) if word.lower() in any_case)
            scope = {word: self._frames.get(word, any_case[word.lower()]) for word in spellings}
        return _caller(scope)

    @contextlib.contextmanager
    def preferring_newer(self, statement: str, kind: str) -> Iterator[None]:
        """Surrounds a statement, so that no table in it hides a newer frame."""
        named = {word.lower() for word in self._reach(script.words(statement))}
        self.precedence.undated -= named
        rivals = {name: frame for name, frame in self._frames_in_any_case().items() if name in named}
        relations = self.relations() if rivals else {}
        if rivals.keys() & relations.keys() and kind not in ("DROP", "ALTER"):  # Those can only mean the table.
            used = {word.lower() for word in self._reach(script.table_names(statement))}
            for name in sorted(used & rivals.keys() & relations.keys()):
                self.precedence.settle(name, rivals[name], relations)
            relations = self.relations()
        yield
        if rivals and kind not in ("SELECT", "EXPLAIN"):
            altered = script.table_names(statement) if kind == "ALTER" else set()
            for name in rivals.keys() & self.relations().keys() - (relations.keys() - altered):
                self.precedence.note_table(name, rivals[name])

    def _frames_in_any_case(self) -> dict[str, Any]:
        return {name.lower(): table for name, table in self._frames.items()}

    def frame(self, name: str) -> Any:
        """Returns Python's frame of just this name, if that is the one which SQL knows by it."""
        frame = self._frames.get(name)
        return frame if frame is self._frames_in_any_case().get(name.lower()) else None

    def frame_sizes(self) -> dict[str, int]:
        return {name: frame.num_rows for name, frame in self._frames_in_any_case().items()}

    def is_frame(self, name: str) -> bool:
        return name.lower() in map(str.lower, self._frames)

    def note_statement(self, text: str) -> None:
        if found := _DEFINITION.match(text):
            name = found[1].lower()
            self.definitions[name] = sorted(script.words(text).union(self.definitions.get(name, ())))

    def stale_names(self, request: Message) -> Message:
        if request["version"] != self._version:
            self._version, self._current = request["version"], set()
        named = {word.lower() for word in self._reach(script.words(request["code"]))}
        return {"names": sorted(named - self._current)}

    def forget_frames(self, request: Message) -> Message:
        self._frames, self._current = {}, set()
        self.precedence.undated.clear()
        return {}

    def import_frames(self, request: Message) -> Message:
        names = set(request["names"])
        self._frames = {name: table for name, table in self._frames.items() if name.lower() not in names}
        if request["frames"]:
            self._frames.update(frames.read(request["frames"], request["path"]))
            for name in request["frames"]:
                self._note_mixed_columns(name, self._frames[name])
        self._current |= names
        self.precedence.note_import(names, self._frames_in_any_case())
        for name, digest in request["seeds"].items():
            if name.lower() in names and name in self.received and digest in (None, self.received[name][0]):
                self._follow_python(name)
        return {}

    def set_variable(self, request: Message) -> Message:
        with open(request["path"], "rb") as file:
            frame = values.load(file, allow_pickle=True)
        name = request["name"]
        table = frames.to_table(frame)
        self._note_mixed_columns(name, table)
        self.received[name] = [values.digest(frame), self._store(name, table)]
        # A seed also reaches Python, perhaps later, and is no newer for that.
        self.precedence.older_frames[name.lower()] = self.received[name][1]
        self.precedence.undated.add(name.lower())
        self._current.discard(name.lower())
        return {}

    def get_variable(self, request: Message) -> Message:
        name = request["name"]
        relation = self.relations().get(name.lower())
        if relation is None:
            return {"missing": True}
        frame = exporting.to_frame(self._connection, relation, self.with_frames(name))
        try:
            with open(request["path"], "wb") as file:
                values.dump(frame, file)
        except (values.EncodeError, OSError) as error:
            return {"refusal": str(error)}
        return {}

    def list_variables(self, request: Message) -> Message:
        listed = []
        for name, (_, kind, columns, *_) in self._list_relations():
            listed.append({"name": name, "type": kind, "summary": summaries.count(columns, "column")})
        return listing(listed)

    def relations(self) -> dict[str, Relation]:
        """Returns what each name means, by its lower case."""
        return {name.lower(): relation for name, relation in reversed(self._list_relations())}

    def _list_relations(self) -> list[tuple[str, Relation]]:
        """Returns each one with its shortest name. Temporary ones come first, as they do in a query."""
        here = self._connection.execute("SELECT current_database(), current_schema()").fetchone()
        rows = self._connection.execute(f"FROM ({_RELATIONS}) ORDER BY #1 != 'temp', #1, #2, #3").fetchall()
        found = []
        for database, schema, name, *rest in rows:
            is_near = database == "temp" or (database, schema) == here
            parts = (database, schema, name)
            short = name if is_near else ".".join(parts[database == here[0] :])
            found.append((short, Relation(parts, *rest)))
        return found

    def _reach(self, words: set[str]) -> set[str]:
        found = set(words)
        waiting = list(found)
        while waiting:
            new = set(self.definitions.get(waiting.pop().lower(), ())) - found
            found |= new
            waiting += new
        return found

    def _follow_python(self, name: str) -> None:
        query = "FROM duckdb_tables() WHERE (database_name, schema_name) = ('memory', 'main') AND table_name = ?"
        exists = self._connection.execute(query, [name]).fetchall()
        if not exists or fingerprint(self._connection.sql(f"FROM {_in_main(name)}")) != self.received[name][1]:
            del self.received[name]  # SQL has made it its own.
        elif name not in self._frames:
            self._connection.execute(f"DROP TABLE {_in_main(name)}")
            del self.received[name]
        elif fingerprint(self._connection.from_arrow(self._frames[name])) != self.received[name][1]:
            self.received[name][1] = self._store(name, self._frames[name])

    def _store(self, name: str, table: Any) -> str:
        call = _caller({"kernelexec_incoming": table})
        call(self._connection.execute, f"CREATE OR REPLACE TABLE {_in_main(name)} AS FROM kernelexec_incoming")
        return fingerprint(self._connection.sql(f"FROM {_in_main(name)}"))


def _in_main(name: str) -> str:
    return f"memory.main.{script.quote(name)}"
