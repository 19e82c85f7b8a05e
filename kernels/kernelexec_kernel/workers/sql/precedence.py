"""When a table and one of Python's DataFrames have the same name, the name means whichever is newer."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import duckdb

from kernelexec_kernel.libraries.duckdb import script
from kernelexec_kernel.workers.python.frames import MARK


class Relation(NamedTuple):
    """A table or a view."""

    parts: tuple[str, ...]
    kind: str
    column_count: int
    number: int
    """DuckDB gives one that is made again another number."""
    columns_hash: int

    @property
    def sql(self) -> str:
        return ".".join(map(script.quote, self.parts))


class Precedence:
    """Keeps track of which is newer. All names are in lower case."""

    def __init__(self, connection: Any, notices: dict[str, str]) -> None:
        self.older_frames: dict[str, str] = {}
        """For a table's name, this has the version of the frame that is known to be older than the table."""
        self.undated: set[str] = set()
        """These tables were made without a look at Python. The frame that is seen next counts as older."""
        self._connection = connection
        self._fingerprints: dict[str, str] = {}
        self._notices = notices
        self._settled: set[str] = set()

    def note_import(self, names: set[str], frames: Mapping[str, Any]) -> None:
        """Notes that Python was asked for `names`, and now has `frames`."""
        self._fingerprints = {name: each for name, each in self._fingerprints.items() if name not in names}
        self._settled -= names
        for name in names & self.undated & frames.keys():
            self.note_table(name, frames[name])
        self.undated -= names

    def note_table(self, name: str, frame: Any) -> None:
        """Notes that the table is newer than the frame."""
        self.older_frames[name] = self._version(name, frame)

    def is_outdated(self, name: str, frame: Any, table: str | None) -> bool:
        """Tells whether the frame is the older, and has other rows than those with the fingerprint `table`."""
        return self.older_frames.get(name) == self._version(name, frame) and self._fingerprint(name, frame) != table

    def settle(self, name: str, frame: Any, relations: Mapping[str, Relation]) -> None:
        """Moves the table out of the way if the frame is newer."""
        relation, current = relations[name], self._fingerprint(name, frame)
        is_older = self.older_frames.get(name) == self._version(name, frame)
        if is_older and name in self._settled:
            return
        if relation.kind == "table" and fingerprint(self._connection.sql(f"FROM {relation.sql}")) == current:
            self.note_table(name, frame)
        elif is_older:
            self._notices[name] = f"`{name}` is the SQL {relation.kind}, not Python's DataFrame of that name."
        else:
            self._notices[name] = (
                f"`{name}` now means Python's DataFrame, which is newer than the SQL {relation.kind} of that name. "
                f"The {relation.kind} was renamed `{self._rename(name, relation, relations)}`."
            )
            self.older_frames.pop(name, None)
        self._settled.add(name)

    def _rename(self, name: str, relation: Relation, taken: Collection[str]) -> str:
        new_name = next(each for each in _spare_names(name) if each not in taken)
        if relation.parts[0] in ("memory", "temp"):  # An attached database is the user's file.
            with contextlib.suppress(duckdb.DependencyException, duckdb.CatalogException):
                self._connection.execute(f"ALTER {relation.kind} {relation.sql} RENAME TO {script.quote(new_name)}")
                return new_name
        raise duckdb.CatalogException(
            f"`{name}` is both a SQL {relation.kind}, which cannot be renamed, and a newer DataFrame in Python. "
            f"Write {relation.sql} for the {relation.kind}, or give the DataFrame another name."
        )

    def _version(self, name: str, frame: Any) -> str:
        return self._fingerprint(name, frame) + str((frame.schema.metadata or {}).get(MARK, b""), "ascii")

    def _fingerprint(self, name: str, frame: Any) -> str:
        if name not in self._fingerprints:
            self._fingerprints[name] = fingerprint(self._connection.from_arrow(frame))
        return self._fingerprints[name]


def fingerprint(relation: duckdb.DuckDBPyRelation) -> str:
    columns = ", ".join(f"#{n + 1}" for n in range(len(relation.columns)))
    rows = relation.project(f"hash(row_number() OVER (), {columns}) AS digest").aggregate("sum(digest)").fetchall()
    return repr((relation.columns, [str(each) for each in relation.types], rows))


def _spare_names(name: str) -> Iterator[str]:
    yield f"{name}_old"
    yield from (f"{name}_old_{number}" for number in itertools.count(2))
