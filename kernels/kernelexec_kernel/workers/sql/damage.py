"""SQL's findings. Each takes a query of its own, so they are looked for only where the data is small."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import duckdb

from kernelexec_kernel.libraries import damage
from kernelexec_kernel.libraries.duckdb import script
from kernelexec_kernel.libraries.duckdb.state import is_in_transaction
from kernelexec_kernel.workers.sql.catalog import Catalog
from kernelexec_kernel.workers.sql.queries import Node, Queries, Select, arguments, conjuncts, walk

_Finding = Callable[[], None]
"""This reports it."""

_MOST_SECONDS = 2
_WORTH_A_LOOK = re.compile(r"\b(?:join|try|try_cast|try_strptime)\b", re.IGNORECASE)
_HANDLES_NULL = ("OPERATOR_COALESCE", "OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL", "CASE_EXPR")
_LOST = """
    SELECT count(*), count(*) FILTER (lost), min(old::VARCHAR) FILTER (lost)
    FROM (SELECT #1 AS old, #2 IS NULL AS lost FROM (SELECT {old}, {new} FROM {source})) WHERE old IS NOT NULL
"""
_MATCHES = """
    SELECT sum(l.n), sum(l.n * coalesce(r.n, {unmatched_rows})), count(r.n), max(l.n) FILTER (r.n > 1),
        count(*) FILTER (r.n > 1), min(l.k) FILTER (r.n > 1),
        coalesce(sum(l.n) FILTER (r.n IS NULL), 0), min(l.k) FILTER (r.n IS NULL)
    FROM (SELECT {left_keys}, count(*), {key} FROM {left} GROUP BY ALL) l({keys}, n, k)
    LEFT JOIN (SELECT {right_keys}, count(*) FROM {right} GROUP BY ALL) r({keys}, n) USING ({keys})
"""


class Damage:
    def __init__(self, connection: Any, catalog: Catalog) -> None:
        self._connection = connection
        self._queries = Queries(connection, catalog)

    @contextlib.contextmanager
    def reported(self, statement: str, call: Callable[..., Any]) -> Iterator[None]:
        """Looks before a statement, which may replace what it reads, and reports once that has succeeded."""
        found: list[_Finding] = []
        if _WORTH_A_LOOK.search(statement):
            with self._briefly():
                selects = self._queries.selects(statement)
                # An error of ours would end the cell's transaction.
                for select in selects if selects and not is_in_transaction(self._connection) else ():
                    found += _Look(self._connection, self._queries, select, call).findings()
        yield
        for report in found:
            report()

    @contextlib.contextmanager
    def _briefly(self) -> Iterator[None]:
        """Drops any error. An interrupt of the cell's is also a signal, whose `KeyboardInterrupt` passes."""
        timer = threading.Timer(_MOST_SECONDS, self._connection.interrupt)
        timer.start()
        try:
            yield
        except Exception as error:
            if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt) or str(error) == "Query interrupted":
                raise
        finally:
            timer.cancel()
            timer.join()


class _Look:
    """Looks at one SELECT."""

    def __init__(self, connection: Any, queries: Queries, select: Select, call: Callable[..., Any]) -> None:
        self._connection, self._queries, self._call = connection, queries, call
        self._node, self._prefix = select
        self._conditions = conjuncts(self._node["where_clause"])

    def findings(self) -> Iterator[_Finding]:
        joins, source = [], self._node["from_table"]
        while source["type"] == "JOIN":
            joins.append(source)
            source = source["left"]
        # A query that asks where a conversion fails has seen to it.
        tries = [] if any(map(_tried, walk(self._conditions))) else _unhandled_tries(self._node["select_list"])
        for look in (*map(self._join, reversed(joins)), *map(self._conversion, tries)):
            # The part may read a column of the query around it, or an alias.
            with contextlib.suppress(duckdb.BinderException):
                yield from look

    def _conversion(self, attempt: Node) -> Iterator[_Finding]:
        value = _tried(attempt)
        assert value
        columns = {node["column_names"][-1]: node for node in walk(value) if node.get("type") == "COLUMN_REF"}
        if len(columns) != 1:
            return
        [(label, column)] = columns.items()
        text = self._queries.expression
        # What the code has made NULL or blank by itself is not lost.
        old = f"CASE WHEN lower(trim(({text(value)})::VARCHAR)) NOT IN {damage.BLANKS} THEN {text(column)} END"
        source = self._filtered(self._queries.source(self._node["from_table"]), self._conditions)
        total, lost, example = self._row(_LOST.format(old=old, new=text(attempt), source=source))
        if lost:
            yield partial(damage.values_lost, label, lost, total, example, became="NULL")

    def _join(self, join: Node) -> Iterator[_Finding]:
        if join["ref_type"] != "REGULAR" or join["join_type"] not in ("INNER", "LEFT"):
            return
        if _tables(join["left"]) & _tables(join["right"]):  # Rows are paired with others, or with their own totals.
            return
        left, right = self._queries.source(join["left"]), self._queries.source(join["right"])
        if not (keys := self._keys(join, left, right)):
            return
        on_left = [each for each in self._conditions if self._binds(self._queries.expression(each), left)]
        on_right = [each for each in self._conditions if each not in on_left and self._reads(each, left, right)]
        if on_right or self._node["qualify"]:  # The query goes on to choose among the matches.
            return
        left_keys, right_keys = zip(*keys)
        rows, joined, matched, most_on_left, repeats, repeated, unmatched, missing = self._row(
            _MATCHES.format(
                left=self._filtered(left, on_left),
                right=right,
                left_keys=", ".join(left_keys),
                right_keys=", ".join(right_keys),
                keys=", ".join(f"k{n}" for n in range(len(keys))),
                key=left_keys[0] if len(keys) == 1 else f"row({', '.join(left_keys)})",
                unmatched_rows=int(join["join_type"] == "LEFT"),
            )
        )
        # SQL cannot declare a join of one to many. It shows in keys that are single here and mostly repeat there.
        if not rows or (most_on_left == 1 and 2 * repeats > matched):
            return
        seen = damage.Join(", ".join(key.rpartition(".")[2].strip('"') for key in left_keys), rows, "right")
        is_inner = join["join_type"] == "INNER"
        if repeats and not any(each["type"] == "DISTINCT_MODIFIER" for each in self._node["modifiers"]):
            kept = rows - unmatched if is_inner else rows
            yield partial(seen.multiplied, joined - kept, joined, repeats, _key(repeated, len(keys)))
        if unmatched and not self._expects_unmatched(join, left, right):
            yield partial(seen.unmatched, unmatched, _key(missing, len(keys)), are_dropped=is_inner)

    def _expects_unmatched(self, join: Node, left: str, right: str) -> bool:
        """Tells whether the join is a filter, or the query deals with the gaps that it leaves."""
        if join["join_type"] == "LEFT":
            handlers = filter(_handles_null, walk(self._node["select_list"]))
            return any(self._reads(each, left, right) for each in handlers)
        is_table = join["right"]["type"] == "TABLE_FUNCTION" or (
            join["right"]["type"] == "BASE_TABLE" and join["right"]["table_name"] not in script.words(self._prefix)
        )
        return not is_table

    def _keys(self, join: Node, left: str, right: str) -> list[tuple[str, str]]:
        """Returns the left and right side of each equality, or none if the join has another kind of condition."""
        keys = [(script.quote(name),) * 2 for name in join["using_columns"]]
        for each in conjuncts(join["condition"]):
            if each["type"] != "COMPARE_EQUAL" or "CONSTANT" in (each["left"]["class"], each["right"]["class"]):
                return []
            one, other = self._queries.expression(each["left"]), self._queries.expression(each["right"])
            keys.append((one, other) if self._binds(one, left) else (other, one))
        return keys

    def _reads(self, expression: Node, left: str, right: str) -> bool:
        """Tells whether an expression has a column of the right side."""
        columns = (self._queries.expression(each) for each in walk(expression) if each.get("type") == "COLUMN_REF")
        return any(self._binds(each, right) and not self._binds(each, left) for each in columns)

    def _binds(self, expression: str, source: str) -> bool:
        try:
            self._call(self._connection.sql, f"{self._prefix} SELECT {expression} FROM {source}")
        except duckdb.BinderException:
            return False
        return True

    def _filtered(self, source: str, conditions: list[Node]) -> str:
        return f"{source} WHERE {' AND '.join(map(self._queries.expression, conditions)) or 'true'}"

    def _row(self, query: str) -> Any:
        return self._call(self._call(self._connection.execute, f"{self._prefix} {query}").fetchall)[0]


class _Null:
    def __str__(self) -> str:
        return "NULL"


def _key(value: Any, width: int) -> tuple[object, ...]:
    return tuple(_Null() if part is None else part for part in (value if width > 1 else [value]))


def _tables(source: Node) -> set[str]:
    return {node["table_name"].lower() for node in walk(source) if node.get("type") == "BASE_TABLE"}


def _tried(node: Node) -> Node | None:
    """Returns the value that a conversion takes, if it is one that gives NULL in place of an error."""
    if node.get("try_cast"):
        return dict(node["child"])
    if node.get("type") == "OPERATOR_TRY" and (inner := arguments(node)[0])["type"] == "OPERATOR_CAST":
        return dict(inner["child"])
    return arguments(node)[0] if node.get("function_name") == "try_strptime" else None


def _handles_null(node: Node) -> bool:
    return node.get("type") in _HANDLES_NULL or node.get("function_name") in ("count", "ifnull")


def _unhandled_tries(expressions: list[Node]) -> list[Node]:
    """Leaves out the conversions whose failures the query counts, tests or fills in, or that see only some rows."""
    nodes = list(walk(expressions))
    around = (node for node in nodes if _handles_null(node) or node.get("filter") or "subquery" in node)
    handled = {id(each) for node in around for each in walk(node)}
    return [node for node in nodes if _tried(node) and id(node) not in handled]
