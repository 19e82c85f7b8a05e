"""Records for a save what cells register with the libraries that do not tell a cell's entries from their own."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from kernelexec_kernel.workers.python.compat import patching

Call = tuple[str, tuple[Any, ...], dict[str, Any]]
"""This is a function's path in its module, its arguments, and its keyword arguments."""

_FUNCTIONS = {
    "mimetypes": "add_type",
    "sympy.interactive.printing": "init_printing",
    "xml.etree.ElementTree": "register_namespace",
}

# By module, and then by what each call registered, so that a loop leaves one call.
_calls: dict[str, dict[object, Call]] = {}


def install() -> None:
    _observe("matplotlib.font_manager", "FontManager", "addfont", _note_font)
    _observe("matplotlib.cm", "ColormapRegistry", "register", _note_colormap)
    for module, name in _FUNCTIONS.items():
        _observe(module, "", name, partial(_note_call, module))


def made_to(module: str) -> list[Call]:
    """Returns the calls that would register the same again, oldest first."""
    return list(_calls.get(module, {}).values())


def _observe(module: str, owner: str, method: str, note: Callable[..., None]) -> None:
    patching.after_import(module, lambda it: patching.observe(getattr(it, owner) if owner else it, method, note))


def _note_call(module: str, result: object, /, *arguments: Any, **options: Any) -> None:
    _record(module, repr((arguments, options)), (_FUNCTIONS[module], arguments, options))


def _note_font(result: object, manager: Any, path: Any) -> None:
    file = Path(os.fsdecode(path)).absolute()
    _record("matplotlib.font_manager", file, ("fontManager.addfont", (file,), {}))


def _note_colormap(result: object, registry: Any, cmap: Any, *, name: str | None = None, force: bool = False) -> None:
    name = name or cmap.name
    _record("matplotlib.cm", name, ("_colormaps.register", (registry[name],), {"name": name, "force": True}))


def _record(module: str, key: object, call: Call) -> None:
    # A call that an import makes is made again when that module is imported.
    if not any(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(sys._getframe())):
        calls = _calls.setdefault(module, {})
        calls.pop(key, None)
        calls[key] = call
