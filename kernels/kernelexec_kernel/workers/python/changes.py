"""Which variables a cell created, modified or deleted.

Every name is compared by identity. Content is compared only for what the cell can be seen to reach: the names in its
text, those in the functions that they lead to, and other names for the same objects. In a namespace of over
`_MOST_COMPARED` names, only new ones and those that the cell reaches by name are compared at all.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import operator
import re
import types
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import past, summaries, writes
from kernelexec_kernel.workers.python.fingerprints import Fingerprint
from kernelexec_kernel.workers.python.introspection import base_among, nested_code
from kernelexec_kernel.workers.python.library import Array, Table
from kernelexec_kernel.workers.python.variables import is_user_variable

MOST_REPORTED = 100
_MOST_COST = 5000
_MOST_COMPARED = 5000
_WORD = re.compile(r"[^\W\d]\w*")
_REACH_ANY_NAME = frozenset({"globals", "locals", "vars", "exec", "get_ipython", "__main__"})
_BINDS_UNSEEN = re.compile(r"^\s*%(?:run|reset)|\bimport\s*\*", re.MULTILINE)
_MOST_NOTES = 20
_MOST_COLUMNS = 100
_MOST_REMEMBERED = 10_000

_told_columns: set[tuple[str, str]] = set()
"""This has the label and type of each column that the model has been told of."""


class _Seen(NamedTuple):
    type: str
    extent: summaries.Extent | None
    fingerprint: Fingerprint | None


class Watch:
    """Finds the variables that one cell changes.

    It is made just before the cell, and keeps ids and digests, not values.
    """

    def __init__(self, shell: Any, code: str) -> None:
        self._shell, self._code = shell, code
        self._namespace: dict[str, Any] = shell.user_ns
        self._size = len(self._namespace)
        self._is_partial = self._size > _MOST_COMPARED
        self._ids = {} if self._is_partial else self._identities()
        self._seen: dict[str, _Seen] = {}
        self._ignored: set[str] = set()
        self._functions: list[types.CodeType] = []
        self._budget = _MOST_COST
        self._now: dict[str, int] = {}
        self.rebound: list[str] = []
        """After `report`, these names are new or have another object, whether or not they are variables."""
        self.modified: list[str] = []
        self.gone: set[str] = set()
        words = _WORD.findall(unicodedata.normalize("NFKC", code))
        self._look(words)
        reached = itertools.chain(words, *map(_names_in, self._functions))
        if not _REACH_ANY_NAME.isdisjoint(reached) or _BINDS_UNSEEN.search(code):
            if self._is_partial:
                self._is_partial, self._ids = False, self._identities()
            self._look(list(self._ids))

    def report(self, statements_run: Callable[[], list[ast.stmt]]) -> Message:
        """Returns the reply's fields, once the cell has ended. Its statements are asked for only if need be."""
        before, now = self._ids, self._reached_and_new() if self._is_partial else self._identities()
        self._now, self.gone = now, before.keys() - now.keys()
        self.rebound = list(itertools.compress(now, map(operator.ne, now.values(), map(before.get, now))))
        self.modified = list(self._modified_in_place(now, statements_run))
        present = [
            name
            for name in dict.fromkeys([*self.rebound, *self.modified])
            if is_user_variable(self._shell, name, self._namespace.get(name))
        ]
        past.note_cell(present, before)
        deleted = sorted(filter(self._was_variable, self.gone))
        reply: Message = {"changed": [self._entry(name) for name in (present + deleted)[:MOST_REPORTED]]}
        if (total := len(present) + len(deleted)) > MOST_REPORTED:
            reply["notices"] = [f"The cell changed {total:,} variables. The first {MOST_REPORTED} are listed."]
        if present:
            extents = {name: seen.extent for name, seen in self._seen.items()}
            values = ((name, self._namespace.get(name), extents.get(name)) for name in present[:MOST_REPORTED])
            reply["variable_notes"] = _notes_for_the_model(values, self._code)
        return reply

    def existed(self, name: str) -> bool:
        return name in self._ids

    def names_of(self, ids: set[int]) -> Iterator[str]:
        """Yields the names that the cell has left for any of these objects."""
        return itertools.compress(self._now, map(ids.__contains__, self._now.values()))

    def _identities(self) -> dict[str, int]:
        namespace = self._namespace.copy()  # In one step, as a thread may be adding names.
        return dict(zip(namespace, map(id, namespace.values())))

    def _reached_and_new(self) -> dict[str, int]:
        namespace = self._namespace
        now = {name: id(value) for name in self._ids if (value := namespace.get(name, self)) is not self}
        added = max(0, len(namespace) - self._size + len(self._ids) - len(now))
        # New names are the last ones. They are taken in one step, as a thread may be adding more.
        new = list(itertools.islice(itertools.filterfalse(self._ids.__contains__, reversed(namespace)), added))
        return now | {name: id(namespace.get(name)) for name in reversed(new)}

    def _look(self, names: list[str]) -> None:
        visited = self._ignored | self._seen.keys()
        while names:
            reached: set[int] = set()
            following: list[str] = []
            for name in names:
                if self._is_partial and name in self._namespace:
                    self._ids[name] = id(self._namespace.get(name))
                if name in visited or name not in self._ids:
                    continue
                visited.add(name)
                value = self._namespace.get(name)
                fingerprint = None
                is_variable = is_user_variable(self._shell, name, value)
                if self._budget > 0 and (is_variable or type(value) is types.FunctionType):
                    fingerprint = Fingerprint(value, self._namespace)
                    self._budget -= fingerprint.cost
                    self._functions += fingerprint.code
                    reached |= fingerprint.reached
                    following += itertools.chain(*map(_names_in, fingerprint.code))
                if is_variable:
                    extent = summaries.extent(value) if fingerprint and fingerprint.reached else None
                    self._seen[name] = _Seen(summaries.type_name(value), extent, fingerprint)
                else:
                    self._ignored.add(name)
            if reached:
                following += itertools.compress(self._ids, map(reached.__contains__, self._ids.values()))
            names = following

    def _modified_in_place(self, now: dict[str, int], statements_run: Callable[[], list[ast.stmt]]) -> Iterator[str]:
        unsure = []
        for name, (_, _, before) in self._seen.items():
            if now.get(name) != self._ids[name]:
                continue
            if before and before.digest != Fingerprint(self._namespace.get(name), self._namespace).digest:
                yield name
            elif not (before and before.complete):
                unsure.append(name)
        if unsure:
            bound, into = self._writes(statements_run())
            written = {self._ids[name] for name in into if name in self._ids and now.get(name) == self._ids[name]}
            for name, (_, _, before) in self._seen.items():
                if before and before.owner and self._ids[name] in written:
                    written.add(before.owner)
            yield from (name for name in unsure if name in bound or self._ids[name] in written)

    def _writes(self, statements: list[ast.stmt]) -> tuple[set[str], set[str]]:
        try:
            return writes.Writes(self._namespace, self._functions).of(statements)
        except RecursionError:
            return set(), set()

    def _was_variable(self, name: str) -> bool:
        if name in self._seen:
            return True
        return name in self._ids and name not in self._ignored and is_user_variable(self._shell, name, self)

    def _entry(self, name: str) -> Message:
        seen = self._seen.get(name, _Seen("", None, None))
        value = self._namespace.get(name, self)
        if value is self:
            return {"name": name, "change": "deleted", "type": seen.type, "summary": ""}
        kind = summaries.type_name(value)
        return {
            "name": name,
            "change": "modified" if self._was_variable(name) else "created",
            "type": kind,
            "summary": summaries.summarise(value, seen.extent if seen.type == kind else None),
        }


def _names_in(code: types.CodeType) -> Iterator[str]:
    return itertools.chain.from_iterable(each.co_names for each in nested_code(code))


def _notes_for_the_model(changed: Iterable[tuple[str, Any, summaries.Extent | None]], code: str) -> list[Message]:
    """Takes each variable's name, value and earlier extent. The host leaves out what the cell's output shows."""
    notes: list[Message] = []
    in_loops = _loop_variables(code)
    for name, value, before in changed:
        with contextlib.suppress(Exception):  # A half-built object, or a library whose insides have moved.
            note = None if name in in_loops else _note(value, before)
            if note and not _is_typed_in(name, value, note, code):
                notes.append({"name": name[:200], **note})
                _told_columns.update(note.get("columns", ()))
        if len(notes) == _MOST_NOTES:
            break
    if len(_told_columns) > _MOST_REMEMBERED:
        _told_columns.clear()
    return notes


def _note(value: Any, before: summaries.Extent | None) -> Message | None:
    if (text := summaries.scalar(value, 60)) is not None:
        return None if value is None else {"text": summaries.cut(text, 200)}
    found = summaries.outline(value, _MOST_COLUMNS)
    if isinstance(found, Array):
        return None if found.dtype == "object" else {"text": f"shape {found.shape}"}
    if not isinstance(found, Table):
        extent, unit = summaries.extent(value), found.unit if found else "item"
        return {"text": summaries.count(extent.length, unit)} if extent and extent != before else None
    rows, width, labels, dtypes = found
    columns = [(summaries.cut(label, 60), summaries.cut(dtype, 60)) for label, dtype in zip(labels, dtypes)]
    new = [column for column in columns if column not in _told_columns]
    if not new and before and (before.length, len(before.columns or ())) == (rows, width):
        return None
    note = {"shape": [rows, width], "columns": new, "unlisted": width - len(columns) if new else 0}
    return {**note, "rows_before": before.length} if before and before.columns and before.length != rows else note


def _is_typed_in(name: str, value: Any, note: Message, code: str) -> bool:
    """Tells whether the model can read the value in its own code."""
    starts = ("[", "{", "(") if base_among(value, summaries.CONTAINERS) else (note.get("text", "\0"), '"')
    assignments = [f"{name}{equals}{start}" for equals in (" = ", "=") for start in starts]
    return any(each in code for each in assignments) and " for " not in code


def _loop_variables(code: str) -> set[str]:
    """Returns the names that a loop assigns. Most cells have no loop, and are spared the parsing."""
    statements = writes.parse(code) if "for " in code or "while " in code else []
    loops = (node for each in statements for node in ast.walk(each) if isinstance(node, (ast.For, ast.While)))
    nodes = (node for loop in loops for node in ast.walk(loop))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
