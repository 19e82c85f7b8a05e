"""Finds in source code what it does to things that belong to modules, such as `wordcloud.STOPWORDS.add("a")`."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from kernelexec_kernel.workers.python.saving.setters import is_setter, stores_an_argument, syntax_of
from kernelexec_kernel.workers.python.writes import CONTAINER_MUTATORS, called_name

Step = tuple[bool, Any]
"""This is True and an item's key, or False and an attribute's name."""

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Place(NamedTuple):
    """The way from a module to something in it."""

    module: str
    steps: tuple[Step, ...] = ()

    def __str__(self) -> str:
        return self.module + "".join(f"[{key!r}]" if is_item else f".{key}" for is_item, key in self.steps)

    def then(self, key: Any, *, is_item: bool = False) -> Place:
        """Goes one step on. A module that is reached through another becomes the start."""
        place = Place(self.module, (*self.steps, (is_item, key)))
        found = place.peek()
        name = vars(found).get("__name__") if issubclass(type(found), types.ModuleType) else None
        return Place(name) if name and sys.modules.get(name) is found else place

    @property
    def owner(self) -> Place:
        return Place(self.module, self.steps[:-1])

    def get(self) -> Any:
        value = sys.modules[self.module]
        for is_item, key in self.steps:
            value = value[key] if is_item else getattr(value, key)  # type: ignore[index]
        return value

    def peek(self) -> Any:
        """Returns what is there, or None if to find out would run a library's code."""
        value: Any = sys.modules.get(self.module)
        for is_item, key in self.steps:
            if is_item:
                value = dict.get(value, key) if issubclass(type(value), dict) else None
            else:
                value = inspect.getattr_static(value, key, None)
        return value


class Mention(NamedTuple):
    verb: Literal["reads", "assigns", "changes", "calls", "imports"]
    """A call counts if it is made for its effect, or is to a setter. What `changes` names is changed inside."""
    place: Place
    arguments: int = 0


class MentionReader:
    """Reads pieces of code that share their names, in the order in which they ran."""

    def __init__(self, names: dict[str, Place]) -> None:
        self._names = dict(names)
        self._then = functools.cache(Place.then)  # Cells name the same things again and again.

    def read(self, source: str) -> list[Mention]:
        try:
            return self.read_tree(ast.parse(source))
        except (SyntaxError, ValueError, RecursionError):
            return []

    def read_tree(self, tree: ast.Module) -> list[Mention]:
        found: list[Mention] = []
        for statement in tree.body:
            with contextlib.suppress(Exception):  # A module may be any object, and must not stop a save.
                self._visit(statement, found)
        return found

    def _visit(self, node: ast.AST, found: list[Mention]) -> None:
        """Adds a node's mentions, and keeps track of what each name means where it is used."""
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                self._names.pop(node.id, None)
            elif place := self._place(node):
                found.append(Mention("reads", place))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            self._learn_imports(node)
            origin = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            modules = [origin[:-1], *(origin + each.name for each in node.names)]
            found += [Mention("imports", Place(name)) for name in modules if name in sys.modules]
        elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            if isinstance(node.value, ast.Call) and is_setter(called_name(node.value)):
                found += self._call(node.value)
            self._visit(node.value, found)
            if place := self._place(node.value):
                self._names[target.id] = place
            elif getattr(node.value, "value", ...) is not None:  # None may be for when an import fails.
                self._names.pop(target.id, None)
            for other in node.targets[1:]:
                self._visit(other, found)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):  # It may keep its object.
            found += self._about("reads", node.target)
            self._visit(node.value, found)
        elif isinstance(node, _SCOPES):
            found += self._mentions(node)
            self._visit_scope(node, found)
        elif not isinstance(node, (ast.Constant, ast.expr_context)):
            found += self._mentions(node)
            for each in ast.iter_child_nodes(node):
                self._visit(each, found)

    def _visit_scope(self, scope: ast.AST, found: list[Mention]) -> None:
        outer, self._names = self._names, dict(self._names)
        try:
            if arguments := getattr(scope, "args", None):
                self._visit(arguments, found)
                for each in ast.iter_child_nodes(arguments):
                    self._names.pop(getattr(each, "arg", ""), None)
            # A comprehension's loops are written last, and run first.
            for each in sorted(ast.iter_child_nodes(scope), key=lambda each: not isinstance(each, ast.comprehension)):
                self._visit(each, found)
        finally:
            self._names = outer

    def _learn_imports(self, node: ast.Import | ast.ImportFrom) -> None:
        if isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                self._names[each.asname or top] = Place(each.name if each.asname else top)
        elif node.module in sys.modules and not node.level:
            for each in node.names:
                names = list(vars(sys.modules[node.module])) if each.name == "*" else [each.name]
                self._names.update({each.asname or name: Place(node.module).then(name) for name in names})

    def _place(self, node: ast.AST) -> Place | None:
        if isinstance(node, ast.Name):
            place = self._names.get(node.id)
            return place if place and place.module in sys.modules and place.module != "__main__" else None
        if isinstance(node, ast.Attribute) and (owner := self._place(node.value)):
            return self._then(owner, node.attr)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = self._place(node.value)
            return owner and owner.then(node.slice.value, is_item=True)
        return None

    def _mentions(self, node: ast.AST) -> Iterator[Mention]:
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            if isinstance(node.ctx, ast.Store) and (owner := self._place(node.value)):
                if isinstance(node, ast.Attribute):
                    yield Mention("assigns", Place(owner.module, (*owner.steps, (False, node.attr))))
                    return
                if isinstance(node.slice, ast.Constant):
                    yield Mention("assigns", Place(owner.module, (*owner.steps, (True, node.slice.value))))
                    return
            yield from self._about("changes", node.value)
        elif isinstance(node, ast.Attribute):
            yield from self._about("reads", node)
        elif isinstance(node, ast.Call):
            yield from self._in_call(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield from self._call(node.value)
        for decorator in getattr(node, "decorator_list", ()):
            yield from self._about("calls", decorator.func if isinstance(decorator, ast.Call) else decorator)

    def _in_call(self, call: ast.Call) -> Iterator[Mention]:
        name = called_name(call)
        texts = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        if name in ("run_cell_magic", "run_line_magic", "exec") and texts:
            yield from self.read(texts[-1])
        elif name in ("setattr", "delattr") and call.args and (owner := self._place(call.args[0])):
            if name == "setattr" and call.args[1:] and isinstance(key := call.args[1], ast.Constant):
                yield Mention("assigns", Place(owner.module, (*owner.steps, (False, key.value))))
            else:
                yield Mention("changes", owner)
        elif name in CONTAINER_MUTATORS and isinstance(call.func, ast.Attribute):
            owner = self._place(call.func.value)
            if owner and owner.steps and not callable(owner.peek()):  # Not `np.append`, or `dict.update`.
                yield Mention("changes", owner)
        else:
            yield from (each for each in self._call(call) if stores_an_argument(each.place.peek()))

    def _call(self, call: ast.Call) -> Iterator[Mention]:
        return self._about("calls", call.func, len(call.args) + 2 * len(call.keywords))

    def _about(self, verb: Any, node: ast.AST, arguments: int = 0) -> Iterator[Mention]:
        if place := self._place(node):
            yield Mention(verb, place, arguments)


def changes_a_global(function: Any, depth: int = 3) -> bool:
    """Tells whether a function that returns nothing changes something in a module, itself or through its like."""
    function = getattr(function, "__func__", function)
    if not depth or type(function) is not types.FunctionType:
        return False
    assigns_its_own, mentions = _read_procedure(inspect.unwrap(function))
    return assigns_its_own or any(
        changes_a_global(each.place.peek(), depth - 1) if each.verb == "calls" else each.verb in ("assigns", "changes")
        for each in mentions
    )


@functools.lru_cache(maxsize=256)
def _read_procedure(function: Any) -> tuple[bool, list[Mention]]:
    """Returns whether a function has a `global` statement, and its mentions. One that returns a value has neither."""
    nodes = list(ast.walk(tree := syntax_of(function)))
    if not tree.body or any(
        isinstance(each, ast.Yield) or (isinstance(each, ast.Return) and each.value) for each in nodes
    ):
        return False, []
    home, code = Place(function.__globals__["__name__"]), function.__code__
    names = {name: home.then(name) for name in code.co_names if name in function.__globals__}
    return any(isinstance(each, ast.Global) for each in nodes), MentionReader(names).read_tree(tree)
