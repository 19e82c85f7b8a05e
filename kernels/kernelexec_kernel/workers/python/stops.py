"""Says where a cell ran out of time or memory, and what to try there."""

from __future__ import annotations

import ast
import contextlib
import linecache
import os
import re
import traceback
from traceback import FrameSummary
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import library, tracebacks, variables, weights
from kernelexec_kernel.workers.python.library import Remedy
from kernelexec_kernel.workers.python.summaries import cut

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_IN_BACKGROUND = re.compile(r"""(?<![&>|])&[ \t]*(?:["']|$)""", re.MULTILINE)
_SHELL_CELL = re.compile(r"\s*%%(?:bash|sh|script)\b")
_MOST_NAMED = 5
_NEGLIGIBLE = 2**20
# A variable under this part of the largest is not worth naming.
_LEAST_SHARE = 0.02

_ANYWHERE = Remedy(
    timeout="Split the work over several calls, or try it on a sample.",
    out_of_memory="Avoid copies, work on part of the data at a time, and del what is no longer needed.",
)
_IN_A_LOOP = Remedy(
    timeout="Check that the loop ends. Replace a slow one with vectorised code or SQL, or split it over several calls.",
    out_of_memory="Keep less from each round of the loop: reduce as you go, or write results to a file.",
)
_ASLEEP = Remedy(timeout="The code was only waiting. Wait for less, and look again in a later call.")
_IN_A_COMMAND = Remedy(
    timeout="The command had not ended. Start a server or a long one in the background: `!command > log 2>&1 &`.",
    out_of_memory="A command shares the limit with the variables. Give it less to do at once, or del some of them.",
)
_BEHIND_A_COMMAND = Remedy(
    timeout="With `&` alone, the command holds its output open and is waited for. Use `command > log 2>&1 &`."
)
_SERVING = Remedy(timeout="A server never returns. Run it in a daemon thread, or in the background.")
_COMMAND_FILES = ("/subprocess.py", "/IPython/utils/_process")

_failed_at: tuple[int, list[FrameSummary]] = (0, [])


def remember(error: BaseException, number: int) -> None:
    """Notes where a cell has failed, in case a limit turns out to be the cause."""
    global _failed_at
    _failed_at = number, traceback.StackSummary.extract(traceback.walk_tb(error.__traceback__), lookup_lines=False)


def explain(shell: Any, request: Message) -> Message:
    """Serves the worker that ran the cell, or after a kill the one that has taken its place."""
    reason, code = request["reason"], request["code"]
    killed_at = _read_stack(request["last_words"], shell.transform_cell(code), code, request["number"])
    stack = killed_at or (_failed_at[1] if _failed_at[0] == request["number"] else [])
    advice = [next(filter(None, (getattr(each, reason) for each in _remedies(stack, code, request["number"]))))]
    if reason == "out_of_memory":
        has_survived = shell.cell_number == request["number"]
        if largest := _largest_variables(shell, code if has_survived and not stack else ""):
            advice.insert(0, f"Largest variables{'' if has_survived else ' before this cell'}: {largest}.")
    return {"frames": tracebacks.join(tracebacks.format_stack(killed_at)), "advice": advice}


def _read_stack(dump: str, compiled: str, code: str, number: int) -> list[FrameSummary]:
    """Returns the frames of the main thread, which `faulthandler` writes last, and from the innermost out."""
    stack = []
    # This worker has not seen the cell. Its lines are shown as they were written, unless magics have moved them.
    lines = (code if code.rstrip().count("\n") == compiled.rstrip().count("\n") else compiled).split("\n")
    for escaped, line, function in reversed(_FRAME.findall(dump.rstrip().rpartition("\n\n")[2])):
        filename, function = (text.encode().decode("unicode_escape", "replace") for text in (escaped, function))
        source = None
        if _is_cell_number(filename, number):
            source = "".join(lines[int(line) - 1 : int(line)])
        stack.append(FrameSummary(filename, int(line), function, line=source))
    return stack


def _is_cell_number(filename: str, number: int) -> bool:
    return os.path.basename(filename) == f"{tracebacks.CELL_PREFIX}{number}>"


def _remedies(stack: list[FrameSummary], code: str, number: int) -> list[Remedy]:
    """Returns those that fit where the cell was, the closest fit first."""
    found = []
    own = [frame for frame in stack if tracebacks.is_users(frame.filename)]
    line = (own[-1].line or "") if own else ""
    is_in_command = any(name in frame.filename for frame in stack for name in _COMMAND_FILES)
    if is_in_command or "os.system(" in line or _SHELL_CELL.match(code):
        found += [_BEHIND_A_COMMAND, _IN_A_COMMAND] if _IN_BACKGROUND.search(code) else [_IN_A_COMMAND]
    if any(frame.name == "serve_forever" for frame in stack):
        found.append(_SERVING)
    if re.search(r"\bsleep\(", line):
        found.append(_ASLEEP)
    for frame in reversed(stack):
        path = frame.filename.rpartition("-packages/")[2]
        found += [remedy for start, remedy in library.known.remedies.items() if path.startswith(start)]
    for frame in own:
        source = code if _is_cell_number(frame.filename, number) else "".join(linecache.getlines(frame.filename))
        loops = (each for each in _nodes(source) if isinstance(each, (ast.For, ast.While)))
        if any(each.lineno <= (frame.lineno or 0) <= (each.end_lineno or 0) for each in loops):
            found.append(_IN_A_LOOP)
    return [*found, _ANYWHERE]


def _largest_variables(shell: Any, ended_code: str) -> str:
    """Names them. A cell that had come to its end was at no line, so then it gives the lines that set them."""
    sizes = {name: weights.weigh(value) for name, value in variables.user_variables(shell).items()}
    least = max(_NEGLIGIBLE, _LEAST_SHARE * max(sizes.values(), default=0))
    largest = sorted((name for name in sizes if sizes[name] >= least), key=lambda name: -sizes[name])[:_MOST_NAMED]
    names = (each for each in _nodes(ended_code) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
    set_at = {each.id: each.lineno for each in sorted(names, key=lambda each: each.lineno)}
    lines = ended_code.split("\n")
    listed = []
    for name in largest:
        origin = f" (line {set_at[name]}: {cut(lines[set_at[name] - 1].strip(), 120)})" if name in set_at else ""
        listed.append(f"{cut(name, 60)} {sizes[name] / 2**20:,.0f} MB{origin}")
    return ", ".join(listed)


def _nodes(source: str) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):  # It has magics.
        return list(ast.walk(ast.parse(source)))
    return []
