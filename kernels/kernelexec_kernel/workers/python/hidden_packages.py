"""Keeps preloaded packages out of `sys.modules` until a cell imports them.

So a session behaves as if it had imported them itself. A package is imported afresh if the preloaded copy would differ:
because the workspace or an added package replaces it or something that it uses, or its environment variables changed.
"""

from __future__ import annotations

import builtins
import contextlib
import os
import shutil
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

# The sandbox sets this for each kernel, and joblib reads it only when it starts a pool.
_READ_LATER = {"JOBLIB_TEMP_FOLDER"}


@dataclass
class _Package:
    """What the preloading found out about one top-level name, which may be one that was not installed."""

    uses: set[str] = field(default_factory=set)
    """These are the top-level names that it imported, or tried to."""
    origin: str | None = None
    module: ModuleType | None = None
    environment: dict[str, str] = field(default_factory=dict)
    first_filters: list[Any] = field(default_factory=list)
    last_filters: list[Any] = field(default_factory=list)


_packages: defaultdict[str, _Package] = defaultdict(_Package)
_hidden: dict[str, dict[str, ModuleType]] = {}
"""This has all the modules of each package that no cell has imported yet."""
_visible: set[str] = set()


@contextlib.contextmanager
def hiding(name: str) -> Iterator[None]:
    """Hides the installed packages that the block imports. `name` is the module that it is meant to import."""
    before, filters = {_top(each) for each in sys.modules}, list(warnings.filters)
    try:
        with _recording():
            yield
    finally:
        loaded: defaultdict[str, dict[str, ModuleType]] = defaultdict(dict)
        for each, module in list(sys.modules.items()):
            if _top(each) not in before:
                loaded[_top(each)][each] = module
        new = {top: modules for top, modules in loaded.items() if _is_installed(top)}
        if _top(name) in new:
            _take_back_filters(filters, _top(name), new)
        for top, modules in new.items():
            _packages[top].module, _packages[top].environment = modules[top], _environment_of(top)
            _hidden[top] = modules
            for each in modules:
                del sys.modules[each]
        _visible.update(map(_top, sys.modules))
        for top in {*new, *(used for each in new for used in _packages[each].uses)} - _visible:
            _packages[top].origin = _origin(top)
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Notes which package imports which. Finders miss what is loaded already, and `__import__` misses `importlib`."""
    plain_import = builtins.__import__

    def note(name: str) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and _top(importer := str(frame.f_globals.get("__name__"))) in ("importlib", _top(__name__)):
            frame = frame.f_back
        _packages[_top(importer)].uses.add(_top(name))

    def noted_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level:
            note(name)
        return plain_import(name, globals, locals, fromlist, level)

    class Recorder:
        def find_spec(self, name: str, path: object = None, target: object = None) -> None:
            note(name)

    recorder = Recorder()
    builtins.__import__ = noted_import
    sys.meta_path.insert(0, recorder)
    try:
        yield
    finally:
        builtins.__import__ = plain_import
        sys.meta_path.remove(recorder)


def _take_back_filters(before: list[Any], imported: str, packages: dict[str, Any]) -> None:
    """Removes the warning filters that imports have added, and keeps each with its package."""
    known = [each for package in _packages.values() for each in (*package.first_filters, *package.last_filters)]
    is_first = True
    for each in warnings.filters:
        is_first = is_first and each not in before
        if each not in before and each not in known:
            owner = _top(each[2].__module__)
            package = _packages[owner if owner in packages else imported]
            (package.first_filters if is_first else package.last_filters).append(each)
    _set_filters(before)


def _set_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # This also clears the record of warnings that were shown.
    warnings.filters[:] = dict.fromkeys(filters)  # type: ignore[index]


def _top(name: str) -> str:
    return name.partition(".")[0]


def _is_installed(name: str) -> bool:
    """Tells an installed package from a part of the standard library, and from a name that is only an alias."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and spec.name == name and "-packages/" in (spec.origin or "")


def _origin(name: str) -> str | None:
    spec = PathFinder.find_spec(name)
    return spec.origin if spec else None


def _environment_of(name: str) -> dict[str, str]:
    """Returns the variables that are named after a package, as `SCIPY_ARRAY_API` is."""
    prefix = f"{name.upper()}_"
    return {key: os.environ[key] for key in os.environ if key.startswith(prefix) and key not in _READ_LATER}


def _with_dependencies(name: str) -> list[str]:
    found = [name]
    for each in found:
        if each in _hidden:
            found += sorted(_packages[each].uses - _visible - set(found))
    return found


def _is_as_preloaded(name: str) -> bool:
    package = _packages[name]
    if name in sys.modules:
        return sys.modules[name] is package.module
    return _origin(name) == package.origin and (name not in _hidden or _environment_of(name) == package.environment)


def _reveal(name: str) -> None:
    for each in reversed(_with_dependencies(name)):
        if modules := _hidden.pop(each, None):
            sys.modules.update(modules)
            package = _packages[each]
            if package.first_filters or package.last_filters:
                _set_filters([*package.first_filters, *warnings.filters, *package.last_filters])


class _HiddenFinder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        preloaded = _hidden.get(_top(name), {}).get(name)
        if preloaded is None or target is not None or not (spec := PathFinder.find_spec(name, path)):
            return None
        if name in _hidden and all(map(_is_as_preloaded, _with_dependencies(name))):
            spec.loader = _RevealingLoader(preloaded)  # type: ignore[assignment]
        elif isinstance(spec.loader, ExtensionFileLoader) and spec.origin == getattr(preloaded, "__file__", None):
            spec.loader = _CopyingLoader(name, spec.loader.path)
        else:
            return None
        return spec


class _RevealingLoader:
    def __init__(self, module: ModuleType) -> None:
        self._module, self._spec = module, module.__spec__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module.__loader__, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        _reveal(spec.name)
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec


class _CopyingLoader(ExtensionFileLoader):
    """Loads a second copy of a native module, since the preloaded one refers to the preloaded Python modules."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        with tempfile.TemporaryDirectory() as folder:
            module = super().create_module(ModuleSpec(spec.name, self, origin=shutil.copy(self.path, folder)))
        module.__file__ = self.path
        return module


_finder = _HiddenFinder()
