"""What cells change outside the namespace."""

from __future__ import annotations

import contextlib
import importlib
import linecache
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kernelexec_kernel.wire import Message

_CELL_FILE = re.compile(r"(?:.*/)?<cell |<ipython-input-|.*/ipykernel_\d+/")
# These stand for the session's own folders, which differ in a fork. No path or environment variable can contain them.
_WORKSPACE, _PACKAGES, _SHARED = "\0", "\0packages", "\0shared"
_start: dict[str, Any] = {}


def remember_start(packages: str = "", shared: str = "") -> None:
    """Takes the current directory as the workspace, and `sys.path` and the environment as unchanged."""
    _start.update(
        workspace=os.getcwd(), packages=packages, shared=shared, path=list(sys.path), environ=dict(os.environ)
    )


def portable(text: str) -> str:
    """Replaces the session's folders at the start of a path, or of each path in a list such as PATH."""
    for folder, mark in (
        (_start["packages"], _PACKAGES),
        (_start["shared"], _SHARED),
        (_start["workspace"], _WORKSPACE),
    ):
        if folder:
            text = re.sub(rf"(?<![^:]){re.escape(folder)}(?![^/:])", mark, text)
    return text


def located(text: str) -> str:
    text = text.replace(_PACKAGES, _start["packages"]).replace(_SHARED, _start["shared"])
    return text.replace(_WORKSPACE, _start["workspace"])


def describe(values: Iterable[Any]) -> Message:
    try:
        cwd = portable(os.getcwd())
    except FileNotFoundError:
        cwd = _WORKSPACE
    path = [os.fspath(entry) for entry in sys.path if isinstance(entry, (str, os.PathLike))]
    first_old = next((at for at, entry in enumerate(path) if entry in _start["path"][1:]), len(path))
    added = [(at < first_old, portable(entry)) for at, entry in enumerate(path) if entry not in _start["path"]]
    environ = {name: portable(value) for name, value in os.environ.items() if _start["environ"].get(name) != value}
    packages = tuple({f"{vars(each).get('__name__')}." for each in values if type(each) is types.ModuleType})
    return {
        "cwd": cwd,
        "path_front": [entry for in_front, entry in added if in_front],
        "path_back": [entry for in_front, entry in added if not in_front],
        "path_removed": [portable(entry) for entry in _start["path"] if entry not in path],
        "environ": environ,
        "environ_removed": [name for name in _start["environ"] if name not in os.environ],
        "submodules": [name for name in list(sys.modules) if name.startswith(packages) and "._" not in name],
        "cells": {
            name: entry[2]
            for name, entry in list(linecache.cache.items())
            if len(entry) == 4 and _CELL_FILE.match(name)
        },
    }


@contextlib.contextmanager
def restored(saved: Message, unsaved: dict[str, str]) -> Iterator[None]:
    """Variables load inside this block, where the workspace's modules are found from any directory."""
    front, back, removed = ([*map(located, saved[key])] for key in ("path_front", "path_back", "path_removed"))
    sys.path[:] = front + [entry for entry in sys.path if entry not in front + back + removed] + back
    os.environ.update({name: located(value) for name, value in saved["environ"].items()})
    for name in saved["environ_removed"]:
        os.environ.pop(name, None)
    for name, lines in saved["cells"].items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    try:
        os.chdir(located(saved["cwd"]))
    except OSError as error:
        unsaved["<working directory>"] = str(error)
    sys.path.append(_start["workspace"])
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
            sys.path.remove(_start["workspace"])
        sys.path.reverse()


def _changed_chart_settings(matplotlib: Any) -> dict[str, Any]:
    original = matplotlib.rcParamsOrig
    return {key: value for key, value in dict.items(matplotlib.rcParams) if key != "backend" and value != original[key]}


def _changed_options(pandas: Any) -> dict[str, Any]:
    config = pandas._config.config
    current = {
        key: pandas.get_option(key) for key in config._registered_options if key not in config._deprecated_options
    }
    return {key: value for key, value in current.items() if value != config._registered_options[key].defval}


def _set_options(pandas: Any, options: dict[str, Any]) -> None:
    for key, value in options.items():
        pandas.set_option(key, value)


# Each has its module, and how to read it from there and write it back.
SETTINGS: dict[str, tuple[str, Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "<random state>": ("random", lambda module: module.getstate(), lambda module, state: module.setstate(state)),
    "<NumPy random state>": (
        "numpy.random",
        lambda module: module.get_state(legacy=False),
        lambda module, state: module.set_state(state),
    ),
    "<matplotlib settings>": ("matplotlib", _changed_chart_settings, lambda module, new: module.rcParams.update(new)),
    "<pandas options>": ("pandas", _changed_options, _set_options),
}

remember_start()
