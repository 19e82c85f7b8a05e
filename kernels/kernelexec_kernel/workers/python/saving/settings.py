"""What cells change in libraries and in their own modules. Each setting is saved as the calls that make it again."""

from __future__ import annotations

import contextlib
import importlib
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python import own_modules
from kernelexec_kernel.workers.python.saving import library_settings, process, rebuild, registrations
from kernelexec_kernel.workers.python.saving.library_settings import Calls
from kernelexec_kernel.workers.python.saving.losses import Losses, explain

# `name.attribute = ...`, or `name.attribute["key"] = ...`, with any number of attributes.
_ASSIGNMENT = re.compile(r"""(?<![\w.])(\w+)((?:\.\w+)*)(?:\[["']([^"'\\\n]*)["']\])?[ \t]*[-+*/|]?=(?!=)""")
# These are restored in another way, or belong to the worker.
_NOT_ASSIGNED = re.compile(r"sys\.(?:std\w+|path|modules)\b|os\.environ\b")


def is_setting(name: str) -> bool:
    """Tells a setting's name from a variable's."""
    return name.startswith("<") and name.endswith(">")


def capture(namespace: dict[str, Any], losses: Losses) -> dict[str, Calls]:
    """Returns the calls for each setting. A setting that cannot be read joins `losses`."""
    found = {}
    for name, (module, read) in {**registrations.READERS, **library_settings.READERS}.items():
        try:
            if module in sys.modules and (calls := read(sys.modules[module])):
                found[name] = calls
        except Exception as error:
            losses.unsaved[name] = explain(error)
    for name, call in (*_own_module_data(losses), *_assignments(namespace)):
        found[f"<{name}>"] = [call]
    return found


def apply(name: str, saved: Any, version: int) -> None:
    """Makes a saved setting again."""
    if version == 1:
        module, write = _VERSION_1[name]
        write(importlib.import_module(module), saved)
    else:
        for call in saved:
            call()


def library_home(name: str, value: object) -> types.ModuleType | None:
    """Returns the library of which a variable is an instance imported by name, as after `from mpmath import mp`."""
    origin = str(type(value).__module__)
    for each in (origin.partition(".")[0], origin):
        module = sys.modules.get(each)
        is_library = each not in ("builtins", "__main__") and not own_modules.is_own(each)
        if is_library and name in getattr(module, "__dict__", ()) and vars(module)[name] is value:
            return module
    return None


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


def _assignments(namespace: dict[str, Any]) -> Iterator[tuple[str, Callable[[], object]]]:
    """Finds in the cells' text what they have set on modules, and on classes and objects that belong to libraries."""
    text = "".join(line for lines in process.cell_sources().values() for line in lines)
    for name, attributes, key in dict.fromkeys(_ASSIGNMENT.findall(text)):
        root, path = namespace.get(name), attributes.split(".")[1:]
        is_module = isinstance(root, types.ModuleType)
        is_imported_class = isinstance(root, type) and root.__module__ != "__main__"
        if not (path or key) or not (is_module or is_imported_class or library_home(name, root)):
            continue
        title = f"{getattr(root, '__name__', name)}{attributes}" + f"[{key!r}]" * bool(key)
        with contextlib.suppress(Exception):  # The assignment may have failed, or never have run.
            value: Any = operator.attrgetter(attributes[1:])(root) if path else root
            if not _NOT_ASSIGNED.match(title):
                yield title, partial(rebuild.assign, root, path, key, value[key] if key else value)


# Format version 1 holds each setting's value, and not the calls.
_VERSION_1: dict[str, tuple[str, Callable[[Any, Any], object]]] = {
    "<random state>": ("random", lambda module, state: module.setstate(state)),
    "<NumPy random state>": ("numpy.random", lambda module, state: module.set_state(state)),
    "<matplotlib settings>": ("matplotlib", lambda module, changed: module.rcParams.update(changed)),
    "<pandas options>": ("pandas", lambda module, options: [module.set_option(*each) for each in options.items()]),
}
