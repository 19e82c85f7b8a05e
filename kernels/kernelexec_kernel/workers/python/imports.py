"""Adapts a library when it is first imported, whether by the template or by a cell."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]

_hooks: dict[str, list[Hook]] = {}


def after_import(name: str, hook: Hook) -> None:
    if name in sys.modules:
        hook(sys.modules[name])
        return
    _hooks.setdefault(name, []).append(hook)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _hooks:
            return None
        hooks = _hooks.pop(name)  # Lets the search below pass this finder.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _hooks[name] = hooks
        if spec and spec.loader:
            spec.loader = _HookedLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _HookedLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for hook in _hooks.pop(module.__name__, ()):
            hook(module)


_finder = _Finder()
