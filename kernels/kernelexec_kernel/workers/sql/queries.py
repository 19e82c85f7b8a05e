"""The parts of a statement's query, from DuckDB's own parser, and whether they are small and safe to run again."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelexec_kernel.libraries.duckdb import script
from kernelexec_kernel.workers.sql.catalog import Catalog

Node = dict[str, Any]

_MOST_ROWS = 1_000_000
_MOST_FILE_BYTES = 10 * 2**20
_READERS = re.compile(r"read_(?:csv|json|parquet)(?:_auto)?")
# These draw random numbers, or write tables, in places other than a function's call.
_HAS_EFFECTS = re.compile(r"\b(?:tablesample|using\s+sample|store_rejects|rejects_\w+)\b", re.IGNORECASE)
_SIZES = "SELECT lower(table_name), max(estimated_size) FROM duckdb_tables() GROUP BY ALL"
_FUNCTIONS = """
    SELECT lower(function_name) FROM duckdb_functions()
    GROUP BY ALL HAVING bool_and(internal AND stability IS DISTINCT FROM 'VOLATILE')
"""


class Select(NamedTuple):
    node: Node
    prefix: str
    """This is the `WITH` clause that it can see."""


def walk(part: Any) -> Iterator[Node]:
    if isinstance(part, dict):
        yield part
    for each in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from walk(each)


def conjuncts(condition: Node | None) -> list[Node]:
    if condition and condition["type"] == "CONJUNCTION_AND":
        return [each for child in condition["children"] for each in conjuncts(child)]
    return [condition] if condition else []


def arguments(call: Node) -> list[Node]:
    """DuckDB 1 has them as children."""
    return call.get("children") or [each["expression"] for each in call.get("arguments", ())]


class Queries:
    def __init__(self, connection: Any, catalog: Catalog) -> None:
        self._connection = connection
        self._catalog = catalog

    def selects(self, statement: str) -> list[Select]:
        """Returns each SELECT that makes the statement's rows, or none if it is too costly or unsafe to run parts."""
        query = script.query_in(statement)
        if not query or _HAS_EFFECTS.search(query):
            return []
        if not self._catalog.definitions.keys().isdisjoint(map(str.lower, script.words(query))):
            return []  # A view or a macro may do anything.
        tree = self._parse(query)
        if tree["error"] or not self._can_run_again(tree):
            return []
        return list(self._selects(tree["statements"][0]["node"], []))

    def expression(self, node: Node) -> str:
        return self._text(select_list=[{**node, "alias": ""}]).removeprefix("SELECT ")

    def source(self, node: Node) -> str:
        return self._text(from_table=node).removeprefix("SELECT 1 FROM ")

    def _selects(self, node: Node, named: list[Node]) -> Iterator[Select]:
        for each in node["cte_map"]["map"]:
            yield from self._selects(each["value"].get("query_node") or each["value"]["query"]["node"], named)
            named = [*named, each]
        if node["type"] == "SELECT_NODE":
            sources = [node["from_table"]]
            for source in sources:
                if source["type"] == "JOIN":
                    sources += source["left"], source["right"]
                elif source["type"] == "SUBQUERY":
                    yield from self._selects(source["subquery"]["node"], named)
            yield Select(node, self._text(cte_map={"map": named}).removesuffix("SELECT 1") if named else "")
        elif node["type"] == "SET_OPERATION_NODE":
            for side in node.get("children") or (node["left"], node["right"]):
                yield from self._selects(side, named)

    def _can_run_again(self, tree: Node) -> bool:
        nodes = list(walk(tree))
        named = {each["key"].lower(): 0 for node in nodes if "cte_map" in node for each in node["cte_map"]["map"]}
        sizes = {**named, **self._catalog.frame_sizes()}
        for name, rows in self._connection.execute(_SIZES).fetchall():
            sizes[name] = max(rows, sizes.get(name, 0))
        for node in nodes:
            if node.get("type") == "BASE_TABLE":
                name = node["table_name"]
                if not (sizes[name.lower()] <= _MOST_ROWS if name.lower() in sizes else _is_small_file(name)):
                    return False
            elif node.get("type") == "TABLE_FUNCTION":
                call = node["function"]
                if not _READERS.fullmatch(call["function_name"]):
                    return False
                if not _is_small_file(self.expression(arguments(call)[0]).strip("'")):
                    return False
        return all(node["function_name"].lower() in self._pure_functions for node in nodes if "function_name" in node)

    @functools.cached_property
    def _pure_functions(self) -> set[str]:
        return {name for (name,) in self._connection.execute(_FUNCTIONS).fetchall()}

    @functools.cached_property
    def _template(self) -> Node:
        return self._parse("SELECT 1")

    def _parse(self, query: str) -> Node:
        [(text,)] = self._connection.execute(f"SELECT json_serialize_sql({script.literal(query)})").fetchall()
        return dict(json.loads(text))

    def _text(self, **parts: Any) -> str:
        [statement] = self._template["statements"]
        tree = json.dumps({**self._template, "statements": [{**statement, "node": {**statement["node"], **parts}}]})
        [(text,)] = self._connection.execute(f"SELECT json_deserialize_sql({script.literal(tree)})").fetchall()
        return str(text)


def _is_small_file(path: str) -> bool:
    """One that is compressed may hold many times the rows."""
    most = _MOST_FILE_BYTES if path.lower().endswith((".csv", ".tsv", ".txt", ".json", ".jsonl")) else 2**20
    return os.path.isfile(path) and os.path.getsize(path) <= most
