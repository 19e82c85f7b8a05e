"""Loads what another version of Python has saved. Its bytecode cannot run here, so that is compiled again."""

from __future__ import annotations
import __future__

import ast
import collections
import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

from kernelexec_kernel.workers.python.introspection import nested_code
from kernelexec_kernel.workers.python.saving import foreign_code

_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")


class Translator:
    """Stands in for the functions by which a pickle makes code and classes."""

    def __init__(self, python: str, cells: dict[str, list[str]]) -> None:
        """`cells` has the lines of each cell that has run, by its file name."""
        self._python = python
        self._cells = cells
        self._stand_ins: list[tuple[types.CodeType, str]] = []
        """Each stands for code that has no source, and has the name of that code's file."""

    def replace(self, module: str, name: str, found: Any) -> Any:
        """Returns what a pickle gets for a global."""
        if (module, name) == ("marshal", "loads"):
            return self._make_code
        if module.startswith("cloudpickle") and name == "_class_setstate":
            return self._regenerating(found)
        return found

    def take_difference(self, variable: str) -> list[str]:
        """Returns a notice if the variable that has just loaded holds code that could not be compiled again."""
        stand_ins, self._stand_ins = self._stand_ins, []
        return [f"`{variable}` {self._problem(stand_ins[0][0].co_name)}"] if stand_ins else []

    def _problem(self, name: str) -> str:
        return f"holds code ({name}) that Python {self._python} compiled, and that has no source. Define it again."

    def _make_code(self, marshalled: bytes) -> types.CodeType:
        saved = foreign_code.read(marshalled, self._python)
        source, flags = "".join(self._cells.get(saved.file, ())), saved.flags & __future__.annotations.compiler_flag
        found = [
            code
            for code in _compiled(source, saved.file, flags)
            if (code.co_name, code.co_firstlineno, code.co_freevars) == (saved.name, saved.line, saved.free_variables)
        ]
        # Such as two lambdas on one line. Versions differ in whether a comprehension's names are among their own.
        if len(found) > 1 and not any(isinstance(each, foreign_code.ForeignCode) for each in saved.constants):
            found = [code for code in found if _ingredients(code.co_names, code.co_consts) == _ingredients(*saved[-2:])]
        if len(found) == 1:
            return found[0]
        self._stand_ins.append((_raising(f"This {self._problem(saved.name)}", saved), saved.file))
        return self._stand_ins[-1][0]

    def _regenerating(self, set_state: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def class_setstate(kind: Any, state: Any) -> Any:
            """Makes again the methods that a dataclass or a named tuple got from the standard library."""
            result = set_state(kind, state)
            generated = {id(code) for code, file in self._stand_ins if file not in self._cells}
            if generated and (twin := _twin_of(kind)):
                for name, method in list(vars(kind).items()):
                    code = getattr(getattr(method, "__func__", method), "__code__", None)
                    if id(code) in generated and name in vars(twin):
                        setattr(kind, name, vars(twin)[name])
                self._stand_ins = [each for each in self._stand_ins if id(each[0]) not in generated]
            return result

        return class_setstate


@functools.lru_cache(maxsize=16)
def _compiled(source: str, file: str, flags: int) -> list[types.CodeType]:
    with contextlib.suppress(SyntaxError, ValueError):
        module = compile(source, file, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return list(nested_code(module))[1:]
    return []


def _ingredients(names: tuple[str, ...], constants: tuple[Any, ...]) -> object:
    """Returns what all versions agree on, which is not whether None and small integers are among the constants."""
    return names, {each for each in constants if isinstance(each, (str, float, bytes))}


def _raising(message: str, saved: foreign_code.ForeignCode) -> types.CodeType:
    """Returns code that fits the same closure, and only raises."""
    names = ", ".join(f"v{number}" for number in range(len(saved.free_variables)))
    source = f"def outer({names}):\n def inner(*_, **__): raise RuntimeError({message!r}, *[{names}][:0])"
    return _compiled(source, "<saved by another Python>", 0)[1].replace(co_name=saved.name)


def _twin_of(kind: Any) -> Any:
    """Returns a class that this Python has generated from the same fields, if it is of such a kind."""
    own = vars(kind)
    if issubclass(kind, tuple) and "_fields" in own:
        return collections.namedtuple(kind.__name__, own["_fields"], defaults=own["_field_defaults"].values())
    if "__dataclass_fields__" not in own:
        return None
    kinds = {"_FIELD": object, "_FIELD_INITVAR": dataclasses.InitVar}
    fields = [
        (name, kinds[each._field_type.name], dataclasses.field(**_options(each, _FIELD_OPTIONS)))
        for name, each in own["__dataclass_fields__"].items()
        if each._field_type.name in kinds
    ]
    hooks = {"__post_init__": None} if hasattr(kind, "__post_init__") else {}
    options = _options(own["__dataclass_params__"], _DATACLASS_OPTIONS)
    return dataclasses.make_dataclass(kind.__name__, fields, namespace=hooks, **options)


def _options(holder: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(holder, name) for name in names if hasattr(holder, name)}
