"""Rewrites a cell as plain Python: without magics and shell lines, and only as far as it ran."""

import ast
import contextlib
import functools
import inspect
import re
import shlex
import textwrap
import warnings
from collections.abc import Callable, Collection

_AUTOMAGIC = re.compile(r"\s*(?:cat|cd|cp|env|ls|mkdir|mv|pip|rm|run|time)\s[^\n]*\s*")
_SHELL_ALIASES = ("cat", "cp", "ls", "mkdir", "mv", "rm", "rmdir")
_EXPANDED = re.compile(r"\{\{|\}\}|\$\$|\{([^{}]+)\}|\$([^\W\d]\w*)")
_INSTALLS = re.compile(r"\s*(?:\S+ -m )?pip[\d.]* install\b")
_FAILED = "except (Exception, SystemExit):  # It failed here in the session too.\n    pass"


def parse(code: str) -> list[ast.stmt] | None:
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(code).body
    return None


def without_magic_syntax(code: str) -> str:
    """Returns a cell as IPython runs it, with calls of `get_ipython()`."""
    if parse(code) is not None:
        return code
    from IPython.core.inputtransformer2 import TransformerManager  # Slow to import.

    code = re.sub(r"\A(?:[ \t]*(?:#.*)?\n)*", "", code)
    with contextlib.suppress(SyntaxError, ValueError, RuntimeError):
        return str(TransformerManager().transform_cell(f"%{code.strip()}" if _AUTOMAGIC.fullmatch(code) else code))
    return code


def finished_part(code: str, count: int | None) -> tuple[str, str]:
    """Returns the first `count` statements of a cell, and the one after them. With no count, any may have failed."""
    body = parse(code)
    if body is None or count is None:
        return "", code if body else ""
    if count >= len(body):
        return code, ""
    end = _offsets(code, body[count - 1])[1] if count else 0
    return code.encode()[:end].decode(), ast.unparse(body[count])


def allowed_to_fail(code: str) -> str:
    body = parse(code)
    # A string that goes over several lines would take on the indent.
    lines = ast.unparse(ast.Module(body, [])) if body and re.search(r"'''|\"\"\"|\\\n", code) else code
    return f"try:\n{textwrap.indent(lines.strip(), '    ')}\n{_FAILED}" if body else code


def without_magics(code: str, variables: Collection[str]) -> str:
    """Replaces each call of `get_ipython()`. `variables` are the names that a shell line can expand."""

    def replacement(node: ast.AST) -> str | None:
        if not (isinstance(node, ast.Call) and ast.unparse(node.func).startswith("get_ipython().")):
            return None
        texts = [str(each.value) for each in node.args if isinstance(each, ast.Constant)]
        text = _magic(getattr(node.func, "attr", ""), texts, variables) if texts else "None"
        return text.strip("\n") or "None"

    if "get_ipython" not in code:
        return code
    code = _rewritten(code, replacement)
    starts = {each.lineno for each in parse(code) or ()}
    return "\n".join(line for number, line in enumerate(code.split("\n"), 1) if line != "None" or number not in starts)


def without_top_level_await(code: str) -> str:
    """A statement such as `async with`, which has no plain form, is given to `run_async` whole."""

    def replacement(source: str, node: ast.AST) -> str | None:
        if isinstance(node, ast.AsyncFunctionDef):
            return ast.get_source_segment(source, node)
        return f"event_loop.run_until_complete({ast.unparse(node.value)})" if isinstance(node, ast.Await) else None

    def statement(node: ast.AST) -> str:
        source = code.encode()[slice(*_offsets(code, node))].decode()
        simple = _rewritten(source, functools.partial(replacement, source))
        return f"run_async({literal(source)})" if _needs_event_loop(simple) else simple

    return _rewritten(code, statement) if _needs_event_loop(code) else code


def _needs_event_loop(code: str) -> bool:
    if re.search(r"\b(?:await|async)\b", code):
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError, ValueError, RecursionError):
            compiled = compile(code, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            return bool(compiled.co_flags & inspect.CO_COROUTINE)
    return False


def with_last_value(code: str, form: str) -> str:
    """Puts a cell's last expression, if it ends with one, into a form such as `print({})`."""
    body = parse(code)
    if not (body and isinstance(body[-1], ast.Expr)) or code.rstrip().endswith(";"):
        return code
    (start, end), source = _offsets(code, body[-1]), code.encode()
    expression = source[start:end].decode()
    if re.match(r"(?:bash|print|display|plt\.\w+|subprocess\.run)\(", expression):
        return code
    shown = f"({expression})" if isinstance(body[-1].value, ast.Tuple) else expression
    return source[:start].decode() + form.replace("{}", shown) + source[end:].decode()


def literal(text: str) -> str:
    """Returns a string literal, over several lines where that reads better."""
    is_plain = "\n" in text and '"""' not in text and "\\" not in text and not text.endswith('"')
    return f'"""{text}"""' if is_plain and all(map(str.isprintable, text.split("\n"))) else repr(text)


def _rewritten(code: str, replacement: Callable[[ast.AST], str | None]) -> str:
    source, found = code.encode(), []
    waiting: list[ast.AST] = list(parse(code) or ())
    while waiting:
        node = waiting.pop()
        if (text := replacement(node)) is None:
            waiting += ast.iter_child_nodes(node)
        else:
            found.append((*_offsets(code, node), text))
    for start, end, text in sorted(found, reverse=True):
        source = source[:start] + text.encode() + source[end:]
    return source.decode()


def _offsets(code: str, node: ast.AST) -> tuple[int, int]:
    """Returns the bytes at which a node starts and ends."""
    assert isinstance(node, ast.stmt | ast.expr)
    lengths = [len(line) for line in code.encode().splitlines(keepends=True)]
    start = sum(lengths[: node.lineno - 1]) + node.col_offset
    return start, sum(lengths[: (node.end_lineno or 1) - 1]) + (node.end_col_offset or 0)


def _magic(method: str, texts: list[str], variables: Collection[str]) -> str:
    if method == "system":
        return "" if _INSTALLS.match(texts[0]) else _shell(_expanded(texts[0], variables))
    if method == "getoutput":
        return f"subprocess.getoutput({_expanded(texts[0], variables)}).splitlines()"
    name, line, body = (*texts, "", "")[:3]
    if name in ("time", "capture", "prun") and (body or name != "capture"):
        return without_magics(without_magic_syntax(body or line), variables)
    if name in ("bash", "sh") or (name == "script" and body and line.strip() in ("bash", "sh")):
        return _shell(literal(body))
    if name in ("writefile", "file") and line.split():
        mode = "a" if {"-a", "--append"} & set(line.split()) else "w"
        path = shlex.split(line)[-1]
        return (
            f"with open({path!r}, {mode!r}, encoding='utf-8') as written_file:\n    written_file.write({literal(body)})"
        )
    if name in _SHELL_ALIASES:
        return _shell(_expanded(f"{name} {line}", variables))
    if name == "cd":
        path = line.removeprefix("-q").strip().strip("'\"")
        return f"os.chdir({_expanded(path, variables)})"
    if name in ("env", "set_env") and (pair := re.fullmatch(r"\s*(\w+)\s*[= ]\s*(.*)", line)):
        return f"os.environ[{pair[1]!r}] = {_expanded(pair[2], variables)}"
    if name == "run" and line.split():
        return f"exec(open({line.split()[-1]!r}, encoding='utf-8').read())"
    return ""  # The others show something, or set up a notebook.


def _shell(command: str) -> str:
    return f"subprocess.run(['bash', '-c', {command}])"


def _expanded(line: str, variables: Collection[str]) -> str:
    """Returns the expression for a line in which IPython fills in `{value}` and `$name`."""
    parts: list[ast.expr] = []
    position = 0
    for found in _EXPANDED.finditer(line):
        parts.append(ast.Constant(line[position : found.start()]))
        position = found.end()
        body = parse((found[1] or found[2] or "").strip())
        names = {node.id for each in body or () for node in ast.walk(each) if isinstance(node, ast.Name)}
        if not (found[1] or found[2]):
            parts.append(ast.Constant(found[0][0]))
        elif body and isinstance(body[0], ast.Expr) and names & set(variables):
            parts.append(ast.FormattedValue(body[0].value, -1, None))
        else:
            return repr(line)  # IPython leaves a line as it is if any part of it cannot be filled in.
    return ast.unparse(ast.JoinedStr([*parts, ast.Constant(line[position:])])) if parts else repr(line)
