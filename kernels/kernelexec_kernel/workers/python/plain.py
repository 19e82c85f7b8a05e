"""Runs a cell of plain Python as IPython would, in a third of the function calls.

After a snapshot each function that is called costs the copy of a few pages, which is most of a small cell's time.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
from typing import Any

_LEFT_TO_IPYTHON = re.compile(r"^\s*[%!]|await|async|__future__", re.MULTILINE)


def run(shell: Any, code: str, number: int) -> bool:
    """Returns False, with nothing done, for a cell or a customised shell that needs more."""
    hooks = shell.events.callbacks
    if hooks["pre_run_cell"] or hooks["post_run_cell"] or shell.ast_transformers or _LEFT_TO_IPYTHON.search(code):
        return False
    if shell.ast_node_interactivity != "last_expr" or shell.logger.log_active or shell.is_automagic(code):
        return False
    source, flags = code if code.endswith("\n") else code + "\n", shell.compile.flags
    name = shell.compile.cache(source, number)
    try:
        statements = compile(source, name, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True).body
    except Exception:
        statements = []
    if not statements:
        del linecache.cache[name]
        return False
    shell.events.trigger("pre_execute")
    shell.history_manager.store_inputs(number, source, code)
    sys.displayhook = shell.displayhook
    try:
        for statement in statements:
            is_shown = statement is statements[-1] and type(statement) is ast.Expr
            tree = ast.Interactive([statement]) if is_shown else ast.Module([statement], [])
            compiled = compile(tree, name, "single" if is_shown else "exec", flags, dont_inherit=True)
            exec(compiled, shell.user_global_ns, shell.user_ns)
    except BaseException as error:
        shell.fail(error)
    finally:
        shell.events.trigger("post_execute")
    return True
