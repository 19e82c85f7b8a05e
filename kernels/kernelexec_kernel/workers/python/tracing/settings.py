"""Tells which libraries' settings a cell may have changed, which later cells depend on without naming anything."""

from __future__ import annotations

import os
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.saving import library_changes, setters
from kernelexec_kernel.workers.python.tracing import paths
from kernelexec_kernel.workers.python.tracing.statements import Usage

SEEDING = frozenset({"seed", "manual_seed", "setstate", "set_state"})
_CHARTS = ("matplotlib", "seaborn", "plotly", "altair")
_METHODS = ("update", "append", "insert", "extend", "add")
_SETTERS = frozenset(
    {*_METHODS, "=", "rc", "rcdefaults", "filterwarnings", "reset_option", "basicConfig", "dictConfig"}
)
_SETTERS_IN_FUNCTIONS = frozenset({"set_option", "options", "rcParams", "set_theme", "set_style", "set_printoptions"})
_OF_DISPLAY = re.compile(r"display|max_(?:rows|col)|float_format|printoptions|set_(?:tbl|fmt)|^warnings|^logging")


class SettingsWatch:
    """Made just before a cell. One that `is_plain` calls and imports nothing, so it cannot move the process."""

    def __init__(self, namespace: dict[str, Any], *, is_plain: bool) -> None:
        self._namespace = namespace
        self._surroundings = None if is_plain else _surroundings()

    def report(
        self, ran: list[Usage], called: list[Usage], written: set[str], held: Callable[[], list[str]]
    ) -> Message:
        """Returns whose settings the cell may have changed. `held` gives the strings that its variables hold."""
        changed, is_constant = set[str](), True
        for usage in ran:
            if kinds := self.changed_by(usage):
                changed |= kinds
                is_constant &= all(self._package(name) for name in usage.loads & self._namespace.keys())
                # One that has opened a file, as a log's handler does, would not do so a second time.
                is_constant &= written.isdisjoint(map(os.path.abspath, paths.among(usage.strings)))
        is_moved = self._surroundings and self._surroundings != _surroundings()
        is_hidden = any(each.attributes & _SETTERS_IN_FUNCTIONS for each in called) or self._fills_a_library(
            [*ran, *called], held
        )
        if is_moved or is_hidden:
            changed.add("libraries")
            is_constant = False
        return {"settings": sorted(changed), "has_varying_settings": not is_constant}

    def _fills_a_library(self, usages: list[Usage], held: Callable[[], list[str]]) -> bool:
        """Tells whether the cell may have changed data that a library keeps for itself, and no variable holds."""
        for module, may_write in library.in_use(library.known.own_data):
            is_named = any(
                self._package(name) in (module.__name__, f"_{module.__name__}") for it in usages for name in it.loads
            )
            texts = [*(text for it in usages for text in (*it.strings, *it.patterns)), *held()]
            if may_write({name for each in usages for name in each.attributes}, texts if is_named else []):
                return True
        return False

    def changed_by(self, usage: Usage) -> set[str]:
        kinds = {"libraries" for name in usage.imports if ".experimental" in name}
        for name, way in usage.effects:
            package = self._setting(name, way)
            if package in _CHARTS:
                kinds.add("charts")
            elif package and _OF_DISPLAY.search(" ".join([package, *way, *usage.strings])):
                kinds.add("libraries" if "error" in usage.strings else "display")
            elif package:
                kinds.add("libraries")
        return kinds

    def _setting(self, name: str, way: list[str]) -> str | None:
        package = self._package(name)
        if not package or way[-1] in SEEDING:
            return None
        if way[-1] in _METHODS and len(way) == 1 and issubclass(type(self._namespace.get(name)), types.ModuleType):
            return None  # Such as `np.append`.
        return package if way[-1] in _SETTERS or setters.is_setter(way[-1]) else None

    def _package(self, name: str) -> str | None:
        """Returns the library that a name was imported from, if it was."""
        value = self._namespace.get(name)
        if issubclass(type(value), types.ModuleType):
            home = vars(value).get("__name__")
        elif any(type(value) is kind for kind in (types.FunctionType, types.BuiltinFunctionType, type)):
            home = value.__module__
        else:
            home = getattr(library_changes.library_home(name, value), "__name__", None)
        return None if home in (None, "__main__") else str(home).partition(".")[0]


def _surroundings() -> tuple[str, object, object]:
    return paths.directory(), dict(vars(os.environ).get("_data", ())), list(sys.path)
