"""The cells that led to the present variables, and which of them made or changed each one.

All of it is in the worker, and is saved with the variables. So whatever takes those back or copies them does the same
to this. A cell adds only its number to a variable. The lines are found when somebody asks.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import math
import os
import re
import traceback
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import tracebacks, writes
from kernelexec_kernel.workers.python.summaries import cut

_MOST_NAMES = 2000
_MOST_TOUCHES = 200
_MOST_TRACED = 200
_MOST_PARSED = 300
_LONGEST_LINE = 160
_CELL_NUMBER = re.compile(re.escape(tracebacks.CELL_PREFIX) + r"(\d+)>")


class _Touch(NamedTuple):
    cell: int
    how: Literal["bound", "changed", "set"]
    """A name that seems only "changed" may have a new value at the old one's address. The host has "set" one."""


class _Trail(NamedTuple):
    value_id: int
    """A thread can give the name another value, of which the touches say nothing."""
    touches: list[_Touch]


class _Step(NamedTuple):
    """One of a cell's statements, with the names that it gives a new value, and those whose value it builds on."""

    statement: ast.stmt
    makes: set[str]
    changes: set[str]


_shell: Any = None
"""This stays None in a stock kernel, whose cells are not watched."""
_trails: dict[str, _Trail] = {}
"""The name that was touched last comes last."""
_last_lines: dict[int, int] = {}
"""These cells ended early, at these lines."""


def follow(shell: Any) -> None:
    global _shell
    _shell = shell


def note_cell(names: Iterable[str], ids_before: Mapping[str, int]) -> None:
    """The running cell has created or modified these variables. A vendor's sandbox has no shell, and keeps no past."""
    for name in names if _shell else ():
        before, trail = ids_before.get(name), _trails.get(name)
        earlier = trail.touches[-_MOST_TOUCHES:] if trail and trail.value_id == before else []
        is_same = before == id(_shell.user_ns.get(name))
        _note(name, [*earlier, _Touch(_shell.cell_number, "changed" if is_same else "bound")])


def note_set(name: str) -> None:
    """The host has set a variable."""
    if _shell:
        _note(name, [_Touch(len(_shell.history_manager.input_hist_raw) - 1, "set")])


def trail(name: str) -> object:
    return _trails.get(name)


def restore_trail(name: str, earlier: object) -> None:
    """A rerun has put a variable back as it was."""
    if isinstance(earlier, _Trail):
        _note(name, earlier.touches)


def note_start(cell: int) -> None:
    _last_lines.pop(cell, None)  # A rerun gives a cell another chance.


def note_ending(error: BaseException) -> None:
    """An exception has ended the running cell."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if tracebacks.is_cell(frame.f_code.co_filename):
            _last_lines[_shell.cell_number] = line
            return


def _note(name: str, touches: list[_Touch]) -> None:
    _trails.pop(name, None)
    _trails[name] = _Trail(id(_shell.user_ns.get(name)), touches)
    if len(_trails) > 2 * _MOST_NAMES:
        for oldest in list(_trails)[:_MOST_NAMES]:
            del _trails[oldest]


def _live_touches() -> dict[str, list[_Touch]]:
    namespace = _shell.user_ns
    return {name: it.touches for name, it in _trails.items() if id(namespace.get(name, it)) == it.value_id}


def _source(cell: int) -> str:
    return "".join(_shell.history_manager.input_hist_parsed[cell : cell + 1])


def statements_run(cell: int) -> list[ast.stmt]:
    """Returns the statements of a cell that may have had an effect."""
    return writes.begun(writes.parse(_source(cell)), _last_lines.get(cell, math.inf))


def origins() -> list[Message]:
    """Returns what made and last changed the variables, latest first. Whatever is not certain is left out."""
    live, steps_of = _live_touches() if _shell else {}, functools.cache(_steps)
    found = []
    for name in itertools.islice(reversed(live), _MOST_TRACED):
        has_time = steps_of.cache_info().currsize < _MOST_PARSED
        found.append(_trace(name, live[name] if has_time else live[name][-1:], steps_of))
    return [origin for _, origin in sorted(found, key=lambda pair: pair[0], reverse=True)]


def _steps(cell: int) -> list[_Step]:
    steps = []
    for statement in statements_run(cell):
        bound, into = writes.Writes(_shell.user_ns).of([statement])
        makes = bound - {name for node in writes.walk([statement]) for name in _built_on(node)}
        steps.append(_Step(statement, makes, (bound | into) - makes))
    return steps


def _built_on(node: ast.AST) -> set[str]:
    """Returns the names whose value goes on in a new one, as in `df = df.dropna()`."""
    if isinstance(node, ast.AugAssign):
        return writes.defined([node.target])
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
        return writes.defined([node]) & {each.id for each in ast.walk(node.value) if isinstance(each, ast.Name)}
    return set()


def _trace(name: str, touches: list[_Touch], steps_of: Callable[[int], list[_Step]]) -> tuple[Any, Message]:
    """Returns a key that is greater for later work and least for a loop's own variable, and the variable's origin."""
    origin: Message = {"name": name}
    lines: list[float] = []
    is_scratch = False
    for cell, how in reversed(touches):
        if how == "set":
            origin["is_from_host"] = True
            lines.append(math.inf)
            break
        steps = [each for each in steps_of(cell) if name in each.makes or name in each.changes]
        makers = [each for each in steps if name in each.makes]
        is_made = bool(makers) or (how == "bound" and name not in writes.defined([it.statement for it in steps]))
        if not lines and (steps[-1] not in makers if steps else not is_made):
            origin["changed"] = {"cell": cell, "code": _show(cell, steps[-1].statement, name) if steps else ""}
        lines.append(steps[-1].statement.lineno if steps else 0)
        if is_made:
            is_scratch = any(name in writes.defined([it.target]) for it in _loops(makers[-1:]))
            # A branch that binds the name may not have been taken.
            is_sure = bool(makers) and (
                (not _may_be_skipped(makers[-1].statement) and cell not in _last_lines)
                or (len(makers) == 1 and how == "bound")
            )
            if is_sure or how == "bound":
                origin["made"] = {"cell": cell, "code": _show(cell, makers[-1].statement, name) if is_sure else ""}
            break
    return (not is_scratch, touches[-1].cell, lines[0]), origin


def _loops(steps: list[_Step]) -> list[ast.For]:
    return [node for node in writes.walk([each.statement for each in steps]) if isinstance(node, ast.For)]


def _may_be_skipped(statement: ast.stmt) -> bool:
    return hasattr(statement, "body") and not isinstance(statement, writes.DEFINITIONS)


def _show(cell: int, statement: ast.stmt, name: str) -> str:
    """Returns a statement on one line. Of a block, that is the header, and the only line that writes to the name."""
    lines = [each.encode(errors="replace") for each in re.split(r"\r\n?|\n", _source(cell))]

    def text(node: ast.stmt) -> str:
        own = lines[node.lineno - 1 : node.end_lineno]
        own[-1] = own[-1][: node.end_col_offset]
        own[0] = own[0][node.col_offset :]
        if len(own) > 1 and not hasattr(node, "body") and b"#" in b"".join(own):
            return ast.unparse(node)  # On one line, a comment would swallow the rest.
        return b" ".join(each.strip() for each in (own[:1] if hasattr(node, "body") else own)).decode(errors="replace")

    if isinstance(statement, writes.DEFINITIONS):
        return ""  # The summary has the signature.
    shown = text(statement)
    if hasattr(statement, "body") and statement.lineno != statement.end_lineno:
        simple = [it for it in writes.walk([statement]) if isinstance(it, ast.stmt) and not hasattr(it, "body")]
        inner = [it for it in simple if any(name in names for names in writes.Writes(_shell.user_ns).of([it]))]
        shown = f"{cut(shown, _LONGEST_LINE // 2)} ... {text(inner[0]) if len(inner) == 1 else ''}".rstrip()
    return cut(shown, _LONGEST_LINE)


def imports(shell: Any) -> list[str]:
    """Returns the modules that have names, as in `pandas as pd`."""
    modules = {
        name: str(vars(each).get("__name__"))
        for name, each in list(shell.user_ns.items())
        if type(each) is types.ModuleType and type(name) is str and not name.startswith("_")
    }
    return [cut(name if name == own else f"{own} as {name}", 100) for name, own in modules.items()][-_MOST_TRACED:]


def to_saved(cell_sources: Mapping[str, list[str]]) -> Message:
    """Returns all of this as JSON, without the cells that are just as `cell_sources`, which is saved too, has them."""
    if not _shell:
        return {}
    history, known = _shell.history_manager, _numbered(cell_sources)
    cells = enumerate(zip(history.input_hist_parsed, history.input_hist_raw))
    return {
        "inputs": [[cell, parsed, raw] for cell, (parsed, raw) in cells if not parsed == raw == known.get(cell, "")],
        "last_lines": list(_last_lines.items()),
        "touches": _live_touches(),
    }


def restore(saved: Message, cell_sources: Mapping[str, list[str]]) -> None:
    """Follows a load of the variables. Of a session that an earlier release saved, only the cells are known."""
    if not _shell:
        return
    history = _shell.history_manager
    cells = {cell: (source, source) for cell, source in _numbered(cell_sources).items()}
    cells.update({cell: (parsed, raw) for cell, parsed, raw in saved.get("inputs", ())})
    in_order = [cells.get(cell, ("", "")) for cell in range(max(cells, default=0) + 1)]
    history.input_hist_parsed[:], history.input_hist_raw[:] = zip(*in_order)
    _last_lines.update(saved.get("last_lines", ()))
    for name, touches in saved.get("touches", {}).items():
        if name in _shell.user_ns:
            _note(name, [_Touch(*each) for each in touches])


def _numbered(cell_sources: Mapping[str, list[str]]) -> dict[int, str]:
    named = ((_CELL_NUMBER.fullmatch(os.path.basename(name)), lines) for name, lines in cell_sources.items())
    return {int(number[1]): "".join(lines).rstrip("\n") for number, lines in named if number}


def undefined_names(shell: Any, request: Message) -> Message:
    """Says which of the names that a cell would import or bind do not exist."""
    statements: list[ast.stmt] = []
    with contextlib.suppress(Exception):
        statements = writes.parse(shell.transform_cell(request["code"]))
    imported = writes.defined([it for it in writes.walk(statements) if isinstance(it, (ast.Import, ast.ImportFrom))])
    # What a loop binds is mostly scratch, so it comes last.
    in_order = sorted(statements, key=lambda each: isinstance(each, (ast.For, ast.While)))
    names = dict.fromkeys(name for each in in_order for name in sorted(writes.defined([each])))
    gone = [name for name in names if name not in shell.user_ns and name != "_"]
    return {
        "imports": [cut(name, 100) for name in gone if name in imported],
        "names": [cut(name, 100) for name in gone if name not in imported],
    }
