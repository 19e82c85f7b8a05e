"""The working directory, environment, import path and cell sources, which are restored before any variable."""

from __future__ import annotations

import contextlib
import importlib
import linecache
import os
import re
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers import folders
from kernelexec_kernel.workers.folders import located, portable

_CELL_FILE = re.compile(r"(?:.*/)?<cell |<ipython-input-|.*/ipykernel_\d+/")
_start: dict[str, Any] = {}


def remember_start(settings: Message) -> None:
    """Takes the current directory as the workspace, and the process's settings as unchanged."""
    folders.remember(settings)
    _start.update(path=list(sys.path), environ=dict(os.environ), filters=list(warnings.filters), cells=())


def starting_warning_filters() -> list[Any]:
    """Returns the filters that were in force before any cell."""
    return list(_start["filters"])


def cell_sources() -> dict[str, list[str]]:
    """Returns the lines of each cell that has run, by its file name."""
    return {
        name: entry[2] for name, entry in list(linecache.cache.items()) if len(entry) == 4 and _CELL_FILE.match(name)
    }


def code_run_here() -> str:
    """Returns the cells that may have run in this process. Of those before a load, only a function can have."""
    sources = {name: "".join(lines) for name, lines in cell_sources().items()}
    return "\n".join(source for name, source in sources.items() if name not in _start["cells"] or "def " in source)


def describe(values: Iterable[Any]) -> Message:
    """Returns, as JSON, what cells have changed. `values` are the variables, whose modules' submodules are listed."""
    try:
        cwd = portable(os.getcwd())
    except FileNotFoundError:
        cwd = portable(folders.workspace())
    path = [os.fspath(entry) for entry in sys.path if isinstance(entry, (str, os.PathLike))]
    first_old = next((at for at, entry in enumerate(path) if entry in _start["path"][1:]), len(path))
    added = [(at < first_old, portable(entry)) for at, entry in enumerate(path) if entry not in _start["path"]]
    environ = {name: portable(value) for name, value in os.environ.items() if _start["environ"].get(name) != value}
    packages = tuple({f"{vars(each).get('__name__')}." for each in values if type(each) is types.ModuleType})
    return {
        "cells": cell_sources(),
        "cwd": cwd,
        "path_front": [entry for in_front, entry in added if in_front],
        "path_back": [entry for in_front, entry in added if not in_front],
        "path_removed": [portable(entry) for entry in _start["path"] if entry not in path],
        "environ": environ,
        "environ_removed": [name for name in _start["environ"] if name not in os.environ],
        "submodules": [name for name in list(sys.modules) if name.startswith(packages) and "._" not in name],
    }


@contextlib.contextmanager
def restored(saved: Message, unsaved: dict[str, str]) -> Iterator[None]:
    """Variables load inside this block, where the workspace's modules are found from any directory."""
    front, back, removed = ([*map(located, saved[key])] for key in ("path_front", "path_back", "path_removed"))
    sys.path[:] = front + [entry for entry in sys.path if entry not in front + back + removed] + back
    os.environ.update({name: located(value) for name, value in saved["environ"].items()})
    for name in saved["environ_removed"]:
        os.environ.pop(name, None)
    _start["cells"] = set(saved["cells"])
    for name, lines in saved["cells"].items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    try:
        os.chdir(located(saved["cwd"]))
    except OSError as error:
        unsaved["<working directory>"] = str(error)
    sys.path.append(folders.workspace())
    importlib.invalidate_caches()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in saved["submodules"]:
                with contextlib.suppress(Exception, SystemExit):  # A variable that needs it is named when it loads.
                    importlib.import_module(name)
        yield
    finally:
        sys.path.reverse()
        with contextlib.suppress(ValueError):
            sys.path.remove(folders.workspace())
        sys.path.reverse()
