"""Tells the functions of libraries that change a setting, even if they also return a value."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import re
import textwrap
import types
from typing import Any

_SETTER = re.compile(
    r"(?:set|(?:un)?register|enable|disable|use|(?:un)?install|configure|config|(?:de)?activate|patch)(?:[_A-Z]\w*)?"
    r"|set(?!diff|xor|p$|up$|item|attr|default$)[a-z]+|\w*seed|add(?:_search_path|audithook)|simplefilter"
)


def is_setter(function: str) -> bool:
    """Tells from its name whether a library's function changes a setting."""
    return bool(_SETTER.fullmatch(function))


def stores_an_argument(function: Any) -> bool:
    """Tells whether a function assigns to a global from its arguments. One that only fills a cache seldom does."""
    # Few functions have the instruction, so few have to be parsed.
    if type(function) is not types.FunctionType or dis.opmap["STORE_GLOBAL"] not in function.__code__.co_code[::2]:
        return False
    nodes = list(ast.walk(syntax_of(function)))
    own_globals = {name for each in nodes if isinstance(each, ast.Global) for name in each.names}
    arguments = {each.arg for each in nodes if isinstance(each, ast.arg)}
    assignments = (each for each in nodes if isinstance(each, (ast.Assign, ast.AugAssign)))
    uses = ((_names(each, ast.Store), _names(each, ast.Load)) for each in assignments)
    # A comprehension's own variable may have an argument's name.
    return any(stored & own_globals and (loaded - stored) & arguments for stored, loaded in uses)


@functools.lru_cache(maxsize=256)
def syntax_of(function: Any) -> ast.Module:
    """Returns a function's source as a tree, which is empty if there is none."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TypeError):
        return ast.parse("")


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}
