"""A host function as cells see it."""

import contextlib
import functools
import inspect
import keyword
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_Kind = Literal["POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD"]
_PLAIN = (type(None), bool, int, float, str)
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class ToolDescription(BaseModel):
    """What a kernel needs to stand in for a function."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    name: Annotated[str, Field(max_length=200)]
    doc: str | None = None
    is_async: bool = False
    parameters: list[tuple[str, _Kind, str | None, str | None]] = [
        ("args", "VAR_POSITIONAL", None, None),
        ("kwargs", "VAR_KEYWORD", None, None),
    ]
    """Each has a name, a kind, a default and an annotation."""
    returns: str | None = None


class Tool:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"{name!r} is not a valid function name")
        if not callable(function):
            raise ValueError(f"{name!r} should be a function, not {type(function).__name__}")
        self.name = name
        self.function = function
        inner = function.func if isinstance(function, functools.partial) else function
        self.doc = inspect.getdoc(inner)
        self._is_async = any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))
        # What the host has bound, such as a key, is neither shown to cells nor theirs to replace.
        self._bound = set(function.keywords) if isinstance(function, functools.partial) else set()
        signature = _ANY_ARGUMENTS
        with contextlib.suppress(TypeError, ValueError):
            signature = inspect.signature(function)
        self._signature = signature.replace(
            parameters=[each for each in signature.parameters.values() if each.name not in self._bound]
        )

    def check(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        try:
            for name in self._bound & kwargs.keys():
                raise TypeError(f"got an unexpected keyword argument {name!r}")
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}() {error}") from None

    def describe(self) -> dict[str, Any]:
        parameters = [
            (each.name, each.kind.name, _default(each.default), _annotation(each.annotation))
            for each in self._signature.parameters.values()
        ]
        returns = _annotation(self._signature.return_annotation)
        return {
            "name": self.name,
            "doc": self.doc,
            "is_async": self._is_async,
            "parameters": parameters,
            "returns": returns,
        }

    def headline(self) -> str:
        """Returns the signature and the first paragraph of the docstring, for a model."""
        shown = [
            each.replace(default=each.default if _default(each.default) != "..." else ...)
            for each in self._signature.parameters.values()
        ]
        summary = " ".join((self.doc or "").partition("\n\n")[0].split())
        call = f"{self.name}{self._signature.replace(parameters=shown)}"
        return f"{call}: {summary}" if summary else call


def check_tools(tools: object) -> dict[str, Tool]:
    if not isinstance(tools, Mapping | None):
        raise ValueError("it should map names to functions")
    return {name: Tool(name, function) for name, function in (tools or {}).items()}


def _default(value: object) -> str | None:
    if value is inspect.Parameter.empty:
        return None
    return repr(value) if type(value) in _PLAIN else "..."  # A client's repr may show its credentials.


def _annotation(value: object) -> str | None:
    if value is inspect.Parameter.empty:
        return None
    return value if isinstance(value, str) else inspect.formatannotation(value)
