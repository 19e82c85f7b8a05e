"""Records for a save what cells register with the libraries that do not tell a cell's entries from their own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python import tracebacks
from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.library import Calls
from kernelexec_kernel.workers.python.saving import rebuild

# By module, and then by what each call registered, so that a loop leaves one call.
_calls: dict[str, dict[object, Callable[[], object]]] = {}


def install() -> None:
    patching.after_import("mimetypes", watching("add_type"))
    patching.after_import("xml.etree.ElementTree", watching("register_namespace"))


def watching(function: str) -> patching.Patch:
    """Returns a patch that records each call of a module's function."""

    def note(module: str, result: object, /, *arguments: Any, **options: Any) -> None:
        record(module, repr((arguments, options)), function, *arguments, **options)

    return lambda module: patching.observe(module, function, partial(note, module.__name__))


def record(module: str, key: object, function: str, /, *arguments: Any, **options: Any) -> None:
    """Records the call that would register `key` again. `function` is a path in the module."""
    # A call that an import makes is made again when that module is imported.
    if not tracebacks.is_importing():
        calls = _calls.setdefault(module, {})
        calls.pop(key, None)
        calls[key] = partial(rebuild.call, module, function, *arguments, **options)


def made_to(module: Any) -> Calls:
    """Returns the recorded calls, oldest first."""
    return list(_calls.get(module.__name__, {}).values())
