"""What the docs show changes only on purpose. `python tests/test_public_api.py` writes the listing anew.

Each line of public_api.txt is a name, followed by facts about it on which a user's program may depend.
"""

import argparse
import importlib
import inspect
import pkgutil
from pathlib import Path
from typing import Unpack, get_args, get_origin, get_type_hints

import pytest
from pydantic import BaseModel

import kernelexec
import kernelexec.adapters
from kernelexec import cli
from kernelexec.servers.capacity import Capacity
from kernelexec.servers.http import native
from kernelexec.servers.http.service import Service
from kernelexec.servers.tokens import Tokens

pytestmark = pytest.mark.slow  # The frameworks take long to import.

LISTING = Path(__file__).with_name("public_api.txt")
REFERENCE = Path(__file__).parent.parent / "docs" / "api.md"
ADAPTERS = [
    each.name
    for each in pkgutil.iter_modules(kernelexec.adapters.__path__)
    if each.name not in ("conversations", "call_order", "graph_runs", "tool")
]
MODULES = ["kernelexec", "kernelexec.jupyter", *(f"kernelexec.adapters.{x}" for x in ADAPTERS)]


def public_objects():
    """Yields the name and value of each export, and of each public member that one of our classes defines."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path, value
            for base in value.__mro__ if inspect.isclass(value) else ():
                for member, each in vars(base).items() if base.__module__.startswith("kernelexec") else ():
                    is_public = not member.startswith(("_", "model_")) or member == "__call__"
                    if is_public and (inspect.isfunction(each) or type(each) in (property, classmethod)):
                        yield f"{path}.{member}", getattr(value, member)


def parameter_facts(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"requires({','.join(each.name for each in named if each.default is each.empty)})"
    for position, each in enumerate(named):
        is_plain = isinstance(each.default, str | int | float | None)
        place = "" if each.kind == each.KEYWORD_ONLY else f"@{position}"
        yield f"{each.name}{place}={each.default!r}" if is_plain else f"{each.name}{place}"
    for each in parameters:
        if get_origin(each.annotation) is Unpack:
            yield from get_type_hints(*get_args(each.annotation))


def facts_of(value, reference):
    if inspect.isclass(value) and issubclass(value, BaseException):
        return [f"is({base.__name__})" for base in value.__mro__[1:-3]]
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return [f".{name}" for name in value.model_fields]
    if inspect.iscoroutinefunction(value):
        return [*parameter_facts(value), "async"]
    if inspect.isroutine(value) or (inspect.isclass(value) and f"\n{value.__name__}(" in reference):
        return list(parameter_facts(value))
    return []


def commands(parser):
    yield parser.prog, [flag for action in parser._actions for flag in action.option_strings]
    for action in parser._actions:
        for each in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield from commands(each)


def routes():
    with kernelexec.UnsafeLocalCodeExecutor() as executor:
        document = native.make_view(Service(executor, Tokens(["token"]), None, Capacity())).app.openapi()
    for path, verbs in document["paths"].items():
        for verb, route in verbs.items():
            statuses = [status for status in route["responses"] if status != "default"]
            yield f"{verb.upper()} {path}", [*(each["name"] for each in route.get("parameters", ())), *statuses]


def current_api():
    reference = REFERENCE.read_text("utf-8")

    def is_shown(name):
        return f"`{name.removeprefix('kernelexec.').removeprefix('adapters.')}`" in reference

    entries = [(name, facts_of(value, reference)) for name, value in public_objects() if is_shown(name)]
    entries += [*commands(cli._build_parser()), *routes()]
    return {(name, fact) for name, facts in entries for fact in ("", *facts)}


def listed_api():
    lines = (line.partition(":") for line in LISTING.read_text().splitlines())
    return {(name, fact) for name, _, facts in lines for fact in ("", *facts.split())}


def test_nothing_that_is_listed_has_gone_or_changed():
    assert sorted(listed_api() - current_api()) == [], (
        "Programs depend on these. Restore them, or give the upgrade step in CHANGELOG.md and write the listing anew."
    )


def test_all_that_is_public_is_listed():
    assert sorted(current_api() - listed_api()) == [], "If these are to be kept, run: python tests/test_public_api.py"


def test_all_that_is_public_is_documented():
    def has_docstring(value):
        return value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)

    objects = ((name, value) for name, value in public_objects() if "__" not in name)
    assert sorted({name for name, value in objects if not has_docstring(value)}) == []


if __name__ == "__main__":
    by_name = {}
    for name, fact in sorted(current_api()):
        by_name.setdefault(name, []).append(fact)
    LISTING.write_text("".join(f"{name}:{' '.join(facts)}\n" for name, facts in by_name.items()))
