"""What the text of a cell's statement says that it reads, binds and changes."""

from __future__ import annotations

import ast
import dis
import functools
import re
import types
from collections.abc import Iterable
from typing import Any

from kernelexec_kernel.workers.python import writes
from kernelexec_kernel.workers.python.introspection import nested_code

WORD = re.compile(r"[^\W\d]\w*")

_WRITER = re.compile(r"(?:to|write|sink|save)(?:_\w+|fig|txt)?")
_PRINTERS = frozenset({"print", "display", "set_title", "title", "suptitle", "add_heading", "add_paragraph"})
_READER = re.compile(r"(?:read|scan|load|open)_\w+|Parquet\w+|sql|execute|dataset|imread|fromfile")
_CODE_MAGICS = frozenset({"time", "timeit", "capture", "prun"})
_NAMESPACE_MAGICS = re.compile(r"run|reset\w*|store|who\w*|xdel")
_EXPANDED = re.compile(r"\{[^{}]*\}|\$\w+")
_ADDS_COLUMNS = frozenset({"assign", "with_columns"})
_KEEPS_VALUES = frozenset({"copy", "rename", "reset_index", "set_index", "sort", "sort_index", "sort_values"})


class Usage:
    """What some code does with the session's names."""

    def __init__(self) -> None:
        self.loads: set[str] = set()
        """These are read before the code has bound them."""
        self.deferred: set[str] = set()
        """These are read by functions that the code defines."""
        self.stores: set[str] = set()
        """These are bound on some path."""
        self.binds: set[str] = set()
        """These are bound on every path."""
        self.deletes: set[str] = set()
        self.imports: set[str] = set()
        self.attributes: set[str] = set()
        self.strings: list[str] = []
        """These leave out what is only printed, and what is in `outputs`."""
        self.patterns: list[str] = []
        """These are f-strings, with a `*` for each value."""
        self.outputs: list[str] = []
        """These strings were given to a call such as `to_csv`."""
        self.labels: dict[str, set[str]] = {}
        """By name, these are the columns or keys that get new values, where the code spells them out."""
        self.in_place: set[str] = set()
        self.effects: list[tuple[str, list[str]]] = []
        """These are the calls that stand alone and the attributes that are set, each as a name and the way from it."""
        self.has_call = self.has_unnamed_file = self.reads_any_name = False


def of_statement(statement: ast.stmt) -> Usage:
    usage = Usage()
    _Reader(usage).visit(statement, usage.binds)
    return usage


@functools.lru_cache(maxsize=1000)
def of_function(code: types.CodeType) -> Usage:
    """Reads a function that an earlier cell has defined."""
    usage = Usage()
    for each in nested_code(code):
        usage.attributes.update(each.co_names)
        usage.strings += [text for text in each.co_consts if type(text) is str]
        for step in dis.get_instructions(each):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                usage.loads.add(step.argval)
            elif step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                usage.stores.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                usage.imports.add(step.argval)
    usage.has_unnamed_file = any(map(_READER.fullmatch, usage.attributes))
    return usage


class _Reader:
    """Follows the order of evaluation. `bound` has the names that are sure to have been bound on the way to a node."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._loads, self._stores = usage.loads, usage.stores

    def visit(self, node: Any, bound: set[str]) -> None:
        getattr(self, type(node).__name__, self._children)(node, bound)

    def each(self, nodes: Iterable[Any], bound: set[str]) -> None:
        for node in nodes:
            if isinstance(node, ast.AST):
                self.visit(node, bound)

    def _children(self, node: ast.AST, bound: set[str]) -> None:
        for field in node._fields:
            value = getattr(node, field, None)
            if type(value) is list:  # A block or a branch may not run to its end.
                self.each(value, set(bound) if field in ("body", "orelse", "finalbody", "handlers", "cases") else bound)
            elif field != "ctx" and isinstance(value, ast.AST):
                self.visit(value, bound)

    def _bind(self, name: str, bound: set[str]) -> None:
        self._stores.add(name)
        bound.add(name)

    def _scope(self, nodes: Iterable[Any], bound: set[str], *, is_deferred: bool = False) -> None:
        outer = self._loads, self._stores
        self._loads, self._stores = self._usage.deferred if is_deferred else self._loads, set()
        self.each(nodes, set(bound))
        self._loads, self._stores = outer

    def Name(self, node: ast.Name, bound: set[str]) -> None:
        if isinstance(node.ctx, ast.Store):
            self._bind(node.id, bound)
        elif node.id not in bound:
            self._loads.add(node.id)
        if isinstance(node.ctx, ast.Del) and self._stores is self._usage.stores:
            self._usage.deletes.add(node.id)

    def Constant(self, node: ast.Constant, bound: set[str]) -> None:
        if type(node.value) is str:
            self._usage.strings.append(node.value)

    def JoinedStr(self, node: ast.JoinedStr, bound: set[str]) -> None:
        self._usage.patterns.append("".join(str(it.value) if type(it) is ast.Constant else "*" for it in node.values))
        self.each((it for it in node.values if type(it) is not ast.Constant), bound)

    def Attribute(self, node: ast.Attribute, bound: set[str]) -> None:
        if isinstance(node.ctx, ast.Load):
            self._usage.attributes.add(node.attr)
        else:
            self._write_into(node, {node.attr} if isinstance(node.value, ast.Name) else None)
        self.visit(node.value, bound)

    def Subscript(self, node: ast.Subscript, bound: set[str]) -> None:
        self.visit(node.value, bound)
        if isinstance(node.ctx, ast.Load):
            self.visit(node.slice, bound)
            return
        is_by_row = getattr(node.value, "attr", "") in ("loc", "at") and isinstance(node.slice, ast.Tuple)
        *rows, key = node.slice.elts if is_by_row else [node.slice]  # type: ignore[attr-defined]
        labels = _literal_labels(key) if is_by_row or isinstance(node.value, ast.Name) else None
        self._write_into(node, labels)
        self.each([*rows, key] if rows or not labels else (), bound)  # The other rows keep their values.

    def _write_into(self, node: ast.expr, labels: set[str] | None) -> None:
        if path := _path(node):
            self._usage.effects.append((path[0], [*path[1:], "="]))
            if labels:
                self._usage.labels.setdefault(path[0], set()).update(labels)

    def Assign(self, node: ast.Assign, bound: set[str]) -> None:
        self.each([node.value, *node.targets], bound)
        if isinstance(name := getattr(node.targets[0], "id", None), str):
            labels = _labels_made(name, node.value)
            if labels is not None:
                self._usage.labels[name] = labels

    def AnnAssign(self, node: ast.AnnAssign, bound: set[str]) -> None:
        self.each([node.annotation, node.value, node.value and node.target], bound)

    def AugAssign(self, node: ast.AugAssign, bound: set[str]) -> None:
        if isinstance(node.target, ast.Name) and node.target.id not in bound:
            self._loads.add(node.target.id)
        self._usage.strings += _literal_labels(getattr(node.target, "slice", None)) or ()
        self.each([node.value, node.target], bound)

    def NamedExpr(self, node: ast.NamedExpr, bound: set[str]) -> None:
        self.visit(node.value, bound)
        self._usage.stores.add(node.target.id)

    def For(self, node: ast.For, bound: set[str]) -> None:
        self.visit(node.iter, bound)
        self.each([node.target, *node.body], set(bound))
        self.each(node.orelse, set(bound))

    def ExceptHandler(self, node: ast.ExceptHandler, bound: set[str]) -> None:
        self.each([node.type, *node.body], bound | {node.name or ""})

    def Import(self, node: ast.Import, bound: set[str]) -> None:
        for each in node.names:
            package, _, inner = each.name.partition(".")
            if inner and not each.asname and package not in bound:  # An earlier import's submodules are needed too.
                self._loads.add(package)
            self._usage.imports.add(each.name)
            self._bind(each.asname or package, bound)

    def ImportFrom(self, node: ast.ImportFrom, bound: set[str]) -> None:
        self._usage.imports.update([node.module or "", *(f"{node.module}.{each.name}" for each in node.names)])
        for each in node.names:
            if each.name != "*":
                self._bind(each.asname or each.name, bound)

    def FunctionDef(self, node: ast.FunctionDef, bound: set[str]) -> None:
        self.each([*node.decorator_list, node.args, node.returns], bound)
        self._scope(node.body, _parameters(node.args), is_deferred=True)
        self._bind(node.name, bound)

    def Lambda(self, node: ast.Lambda, bound: set[str]) -> None:
        self.visit(node.args, bound)
        self._scope([node.body], bound | _parameters(node.args))

    def ClassDef(self, node: ast.ClassDef, bound: set[str]) -> None:
        self.each([*node.decorator_list, *node.bases, *node.keywords], bound)
        self._scope(node.body, bound)
        self._bind(node.name, bound)

    def ListComp(self, node: Any, bound: set[str]) -> None:
        loops = [part for each in node.generators for part in (each.iter, each.target, *each.ifs)]
        self._scope([*loops, *(getattr(node, name, None) for name in ("elt", "key", "value"))], bound)

    AsyncFor, AsyncFunctionDef = For, FunctionDef
    SetComp = DictComp = GeneratorExp = ListComp

    def Expr(self, node: ast.Expr, bound: set[str]) -> None:
        if isinstance(node.value, ast.Call) and (path := _path(node.value.func)):
            self._usage.effects.append((path[0], path[1:] or path))
        self.visit(node.value, bound)

    def Call(self, node: ast.Call, bound: set[str]) -> None:
        usage, name = self._usage, writes.called_name(node)
        if getattr(getattr(getattr(node.func, "value", None), "func", None), "id", "") == "get_ipython":
            self._magic(name, [str(it.value) for it in node.args if isinstance(it, ast.Constant)], bound)
            return
        usage.has_call = True
        arguments = node.args
        if name in _PRINTERS:
            arguments = [it for it in arguments if type(it) is not ast.Constant]
        elif arguments and _WRITER.fullmatch(name) and type(text := getattr(arguments[0], "value", None)) is str:
            usage.outputs.append(text)
            arguments = arguments[1:]
        elif arguments and _READER.fullmatch(name):
            usage.has_unnamed_file |= type(arguments[0]) not in (ast.Constant, ast.JoinedStr)
        is_in_place = any(it.arg == "inplace" and getattr(it.value, "value", True) for it in node.keywords)
        if is_in_place and (path := _path(node.func)):
            usage.in_place.add(path[0])
        self.each([node.func, *arguments, *node.keywords], bound)

    def _magic(self, method: str, texts: list[str], bound: set[str]) -> None:
        usage = self._usage
        usage.has_call = True
        is_magic = method.endswith("_magic") and bool(texts)
        if is_magic and texts[0] in _CODE_MAGICS:
            self.each(writes.parse(texts[-1]), bound)
        elif method in ("system", "getoutput") or is_magic:
            usage.reads_any_name |= is_magic and bool(_NAMESPACE_MAGICS.fullmatch(texts[0]))
            self._loads.update(WORD.findall(" ".join(_EXPANDED.findall("".join(texts[is_magic:][:1])))))
            if is_magic and texts[0] in ("bash", "sh", "script"):
                usage.strings += texts[-1].split()
        else:
            usage.reads_any_name = True


def _parameters(arguments: ast.arguments) -> set[str]:
    every = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg]
    return {each.arg for each in every if each}


def _path(node: ast.AST) -> list[str]:
    """Returns the name that an expression starts with, and the attributes after it."""
    path = []
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        path.append(getattr(node, "attr", "[]"))
        node = node.value
    return [node.id, *reversed(path)] if isinstance(node, ast.Name) else []


def _literal_labels(key: Any) -> set[str] | None:
    labels = [getattr(each, "value", None) for each in (key.elts if isinstance(key, ast.List) else [key])]
    return {str(each) for each in labels} if all(type(each) is str for each in labels) else None


def _labels_made(name: str, value: ast.expr) -> set[str] | None:
    """Returns the columns that get new values in `df = df.assign(...)` and its like, or None if any may."""
    labels: set[str] = set()
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        method, keywords = value.func.attr, {each.arg or "" for each in value.keywords}
        aliases = [it for it in value.args if getattr(getattr(it, "func", None), "attr", "") == "alias"]
        if method in _ADDS_COLUMNS and len(aliases) == len(value.args) and "" not in keywords:
            labels.update(keywords, *(_literal_labels(it.args[0]) or () for it in aliases))  # type: ignore[attr-defined]
        elif method not in _KEEPS_VALUES and not (method == "drop" and keywords & {"columns", "axis"}):
            return None
        value = value.func.value
    return labels if getattr(value, "id", None) == name else None
