"""Applies a patch when its library is imported, whether by the template or by a cell."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]

skipped: list[str] = []
"""This lists each patch that did not fit its library, with the reason. A test checks that there is none."""
_patches: dict[str, list[Patch]] = {}
_withheld: dict[str, str] = {}


def after_import(name: str, *patches: Patch) -> None:
    """Calls each patch with the module `name`, now or as soon as it is imported.

    A patch that raises is skipped, and the import succeeds. So a patch looks up all that it needs before it assigns.
    """
    _patches.setdefault(name, []).extend(patches)
    if name in sys.modules:
        _apply(name, sys.modules[name], patches)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def without(name: str, optional: str) -> None:
    """Has the module `name` go without one that it only tries to import, unless something has imported that before."""
    _withheld[name] = optional
    after_import(name)


def observe(owner: Any, method: str, note: Callable[..., object]) -> None:
    """Has each call of a method followed by `note`, which gets the result and then the method's own arguments.

    An error in `note` is dropped, so a release that changes the arguments or the result still works.
    """
    original = getattr(owner, method)

    @functools.wraps(original)
    def observed(*args: Any, **options: Any) -> Any:
        result = original(*args, **options)
        with contextlib.suppress(Exception):
            note(result, *args, **options)
        return result

    setattr(owner, method, observed)


def observe_function(module: Any, name: str, note: Callable[..., object]) -> None:
    """Does as `observe`, for a function that was defined elsewhere. Pickle would not find it under its old name."""
    observe(module, name, note)
    observed = getattr(module, name)
    observed.__module__, observed.__qualname__ = module.__name__, name


def _apply(name: str, module: ModuleType, patches: Sequence[Patch]) -> None:
    for patch in patches:
        try:
            patch(module)
        except Exception as error:
            skipped.append(f"{name}: {type(error).__name__}: {error}")


@contextlib.contextmanager
def _missing(name: str) -> Iterator[None]:
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _patches or name in sys.modules:
            return None
        patches = _patches.pop(name)  # Lets the search below pass this finder.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _patches[name] = patches
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        optional = _withheld.get(module.__name__)
        with _missing(optional) if optional and optional not in sys.modules else contextlib.nullcontext():
            self._loader.exec_module(module)
        _apply(module.__name__, module, _patches.get(module.__name__, ()))


_finder = _Finder()
