"""The text of a cell. DuckDB's own splitting gives no positions, and nothing at all after one syntax error."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<comment>--[^\r\n]*) | (?P<block>/\*) | (?P<end>;)
    | [eE]'(?:[^'\\]+|\\.|'')*'? | '[^']*'? | "[^"]*"?
    | (?P<tag>\$(?:[^\W\d]\w*)?\$) .*? (?:(?P=tag)|\Z) | \w[\w$]* | \S""",
    re.VERBOSE | re.DOTALL,
)
NO_LONGER_SEEDED = "random() is no longer seeded, so call setseed again"
_SETS_SEED = re.compile(r'\bsetseed"?\s*\(', re.IGNORECASE)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_WORD = re.compile(r"[^\W\d]\w*")
_BEFORE_A_TABLE = frozenset(
    ("from", "join", "using", "into", "update", "table", "exists", "copy", "describe", "summarize", "pivot", "unpivot")
)
_OTHER_CLAUSES = frozenset(("select", "where", "group", "having", "qualify", "order", "set", "values", "returning"))


class Statement(NamedTuple):
    text: str
    line: int


def split(code: str) -> Iterator[Statement]:
    line, counted = 1, 0
    for start, end in _spans(code):
        line, counted = line + code.count("\n", counted, start), start
        yield Statement(code[start:end], line)


def words(code: str) -> set[str]:
    """Returns each word that could be the name of a Python variable."""
    return set(_WORD.findall(code))


def table_names(statement: str) -> set[str]:
    """Returns, in lower case, the words that stand where a table's bare name can."""
    tokens = [token[0].lower() for token in _tokens(statement)]
    names, is_in_from = set(), [False]  # One for each open bracket.
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""]):
        if token == "(":
            is_in_from.append(before in _BEFORE_A_TABLE)
        elif token == ")" and len(is_in_from) > 1:
            is_in_from.pop()
        elif token == "from" or token in _OTHER_CLAUSES:
            is_in_from[-1] = token == "from"
        elif after != "." and (before in _BEFORE_A_TABLE or (before in ",(" and is_in_from[-1])):
            names.add(token.strip("\"'"))
    return names


def query_in(statement: str) -> str | None:
    """Returns a statement that is a query, or the query in a CREATE ... AS or an INSERT."""
    tokens = list(_tokens(statement))
    words = [token[0].lower() for token in tokens]
    if words[:1] == ["insert"]:
        start = next((at for at, word in enumerate(words) if word in ("select", "from", "with")), None)
    elif words[:1] == ["create"]:
        start = words.index("as") + 1 if "as" in words[:-1] and "macro" not in words[:5] else None
    else:
        start = 0 if words else None
    return None if start is None else statement[tokens[start].start() :]


def has_keyword(statement: str, keyword: str) -> bool:
    """Tells whether a statement has a keyword outside quotes and comments."""
    return keyword in statement.lower() and any(token[0].lower() == keyword for token in _tokens(statement))


def sets_seed(code: str) -> bool:
    return bool(_SETS_SEED.search(code))


def before_keyword(statement: str, keyword: str, text: str) -> str:
    """Inserts `text` before the first such keyword outside quotes and comments, if there is one."""
    start = next((token.start() for token in _tokens(statement) if token[0].lower() == keyword), None)
    return statement if start is None else f"{statement[:start]}{text} {statement[start:]}"


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _spans(code: str) -> Iterator[tuple[int, int]]:
    start = None
    for token in _tokens(code):
        if not token["end"]:
            start = token.start() if start is None else start
        elif start is not None:
            yield start, token.start()
            start = None
    if start is not None:
        yield start, len(code)


def _tokens(code: str) -> Iterator[re.Match[str]]:
    """Yields the tokens, without comments. One that is never closed comes last, and DuckDB will report it."""
    position: int | None = 0
    while position is not None and (token := _TOKEN.search(code, position)):
        position = _comment_end(code, token.end()) if token["block"] else token.end()
        if position is None or not (token["block"] or token["comment"]):
            yield token


def _comment_end(code: str, position: int) -> int | None:
    depth = 1
    for mark in _COMMENT_MARK.finditer(code, position):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return None
