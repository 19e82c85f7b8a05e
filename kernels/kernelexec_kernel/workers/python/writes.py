"""What code says that it writes to. This is the evidence for values too large to compare in full."""

from __future__ import annotations

import ast
import linecache
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.introspection import for_type

CONTAINER_MUTATORS = frozenset(
    {"append", "appendleft", "extend", "extendleft", "insert", "remove", "pop", "popitem", "popleft", "clear", "sort"}
    | {"reverse", "update", "setdefault", "add", "discard", "difference_update", "intersection_update", "move_to_end"}
)
_MUTATE_FIRST_ARGUMENT = frozenset(
    {"shuffle", "copyto", "putmask", "put_along_axis", "place", "at", "fill_diagonal", "heapify", "setattr"}
)
_VIEWS = frozenset({"get", "items", "values", "ravel", "reshape", "squeeze", "transpose", "view"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)


def parse(source: str) -> list[ast.stmt]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(source).body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return []


def begun(statements: list[ast.stmt], last_line: float) -> list[ast.stmt]:
    """Returns the statements that may have had an effect, of a cell that failed at a line."""
    reached = [each for each in statements if each.lineno <= last_line]
    unfinished = [each for each in reached if (each.end_lineno or 0) >= last_line]
    # A block that failed may have done part of its work, and so may a line with several statements.
    return reached[:-1] if len(unfinished) == 1 and not hasattr(unfinished[0], "body") else reached


class Writes:
    """Follows calls into `functions`, which cells defined."""

    def __init__(self, namespace: Mapping[str, object], functions: Iterable[types.CodeType] = ()) -> None:
        self._namespace = namespace
        self._functions = {code.co_name: code for code in functions}
        self._followed: dict[str, set[str]] = {}

    def of(self, statements: Sequence[ast.AST]) -> tuple[set[str], set[str]]:
        """Returns the names that are bound anew, and those whose values are written into."""
        into: set[str] = set()
        parts: list[tuple[ast.AST, ast.AST]] = []
        for node in walk(statements):
            if isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
                into |= _roots(node)
            elif isinstance(node, ast.AugAssign):
                into |= _roots(node.target)
            elif isinstance(node, ast.Call):
                into |= self._call(node)
            elif isinstance(node, ast.For):
                parts.append((node.target, node.iter))
            elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Name):
                parts.append((node.targets[0], node.value))
        for target, source in parts:
            if isinstance(target, ast.Name) and target.id in into:
                into |= _roots(source)
        return defined(statements), into

    def _call(self, call: ast.Call) -> set[str]:
        name = called_name(call)
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        keywords = {each.arg: each.value for each in call.keywords}
        targets = [keywords["out"]] if "out" in keywords else []
        is_in_place = any(getattr(keywords.get(each), "value", None) is True for each in ("inplace", "in_place"))
        for root in set().union(*map(_roots, receiver)):
            is_mutator = for_type(library.known.mutators, type(self._namespace.get(root))) or _is_mutator
            if is_mutator(name, is_in_place):
                targets += receiver
        if name in _MUTATE_FIRST_ARGUMENT:
            targets += call.args[:1]
        found: set[str] = set()
        if code := self._functions.get(name):
            written = self._follow(code)
            arguments = [*zip(code.co_varnames[: code.co_argcount], receiver + call.args), *keywords.items()]
            targets += [argument for parameter, argument in arguments if parameter in written]
            found = written.difference(code.co_varnames, code.co_cellvars, code.co_freevars)
        return found.union(*map(_roots, targets))

    def _follow(self, code: types.CodeType) -> set[str]:
        if code.co_name not in self._followed:
            self._followed[code.co_name] = set()  # Ends recursion.
            for statement in parse("".join(linecache.getlines(code.co_filename))):
                for node in ast.walk(statement):
                    if isinstance(node, _FUNCTIONS) and node.name == code.co_name:
                        bound, into = self.of(node.body)
                        self._followed[code.co_name] |= into - bound  # After `df = df.copy()`, it is another frame.
        return self._followed[code.co_name]


def _is_mutator(method: str, is_in_place: bool) -> bool:
    """A name that ends in one underscore is the mark of such a method in tensor libraries."""
    return (
        is_in_place
        or method in (*CONTAINER_MUTATORS, "fill", "fit")
        or (method.endswith("_") and not method.startswith("_"))
    )


def defined(statements: Sequence[ast.AST]) -> set[str]:
    """Returns the names that statements bind."""
    names = set()
    for node in walk(statements):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias) and node.name != "*":
            names.add(node.asname or node.name.partition(".")[0])
    return names


def walk(statements: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Leaves out the bodies of functions, which do not run where they stand."""
    pending = list(statements)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, (*DEFINITIONS, ast.Lambda)):
            pending.extend(
                [node.iter, *node.ifs] if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node)
            )


def _is_view(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _VIEWS


def _roots(node: ast.AST) -> set[str]:
    while isinstance(node, (ast.Subscript, ast.Attribute)) or _is_view(node):
        node = getattr(node, "func", node).value  # type: ignore[union-attr]
    if isinstance(node, (ast.Tuple, ast.List)):
        return {name for each in node.elts for name in _roots(each)}
    return {node.id} if isinstance(node, ast.Name) else set()


def called_name(call: ast.Call) -> str:
    """Returns the name of the function or method that a call is to, or nothing if it has none."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))
