"""Recognises a value by its real type, without running any of its code or importing anything."""

from __future__ import annotations

import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

_Entry = TypeVar("_Entry")


def class_attribute(kind: type, name: str) -> Any:
    """Reads `__name__`, `__mro__` and the like past any metaclass."""
    return type.__dict__[name].__get__(kind)


def package_of(kind: type) -> str:
    module = class_attribute(kind, "__dict__").get("__module__", None) or class_attribute(kind, "__module__")
    return module.partition(".")[0] if type(module) is str else ""


def library_class(value: Any, module: str, *names: str) -> Any:
    """Returns whichever of the module's named classes `value` is an instance of. It imports nothing."""
    members = getattr(sys.modules.get(module), "__dict__", {})
    return base_among(value, [members[name] for name in names if name in members])


def base_among(value: Any, classes: Iterable[Any]) -> Any:
    for base in classes:
        if type.__subclasscheck__(base, type(value)):
            return base
    return None


def attributes(value: Any) -> dict[str, Any]:
    """Returns an instance's own attributes and slots."""
    found: dict[str, Any] = {}
    for kind in class_attribute(type(value), "__mro__"):
        members = class_attribute(kind, "__dict__")
        stored = members.get("__dict__")
        if base_among(stored, (types.GetSetDescriptorType, types.MemberDescriptorType)):
            found.update(itertools.islice(dict.items(stored.__get__(value)), 1000))
        if "__slots__" in members:
            for name, slot in list(members.items()):
                if type(slot) is types.MemberDescriptorType:
                    try:
                        found[name] = slot.__get__(value)
                    except AttributeError:
                        continue
    return {name: each for name, each in found.items() if type(name) is str}


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields a code object, and then those of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from nested_code(constant)


def type_key(kind: type) -> str:
    """Returns a type's package and name, such as `numpy.ndarray`, so that no table has to import a library."""
    return f"{package_of(kind)}.{class_attribute(kind, '__name__')}"


def for_type(table: Mapping[str, _Entry], kind: type) -> _Entry | None:
    """Returns the entry for a type or its nearest base, in a table by `type_key`."""
    for base in class_attribute(kind, "__mro__"):
        if entry := table.get(type_key(base)):
            return entry
    return None
