"""What cells change in libraries and in their own modules. Each setting is saved as the calls that make it again."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python import library, own_modules
from kernelexec_kernel.workers.python.library import Calls
from kernelexec_kernel.workers.python.saving import library_changes, moved, standard_settings
from kernelexec_kernel.workers.python.saving.losses import Losses, explain


def is_setting(name: str) -> bool:
    """Tells a setting's name from a variable's."""
    return name.startswith("<") and name.endswith(">")


def capture(namespace: dict[str, Any], losses: Losses) -> dict[str, Calls]:
    """Returns the calls for each setting. A setting that cannot be read joins `losses`."""
    found = library_changes.imports(namespace)  # First, since the settings were made after them.
    readers = standard_settings.BEFORE_LIBRARIES | library.known.settings | standard_settings.AFTER_LIBRARIES
    for name, (module, read) in readers.items():
        try:
            if module in sys.modules and (calls := read(sys.modules[module])):
                found[name] = calls
        except Exception as error:
            losses.unsaved[name] = explain(error)
    for name, call in (*_own_module_data(losses), *library_changes.capture(namespace, losses).items()):
        found[f"<{name}>"] = [call]
    return found


def apply(name: str, saved: Any, version: int) -> None:
    """Makes a saved setting again."""
    if version == 1:
        module, write = moved.VERSION_1_SETTINGS[name]
        write(importlib.import_module(module), saved)
    else:
        for call in saved:
            call()


def _own_module_data(losses: Losses) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yields the globals of the session's own modules, which are imported afresh on loading and so would be reset."""
    for name, is_current in own_modules.loaded().items():
        if not is_current:
            losses.differences.append(f"The module `{name}` is imported afresh from its file, which had changed.")
            continue
        module = sys.modules[name]
        if getattr(module.__spec__, "name", None) != name:
            continue
        for key, value in list(vars(module).items()):
            if not (key.startswith("__") or callable(value) or isinstance(value, types.ModuleType)):
                yield f"{name}.{key}", partial(setattr, module, key, value)
