"""Records what a session registers to be run at exit. `atexit` itself also has the kernel's own handlers."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelexec_kernel.workers.python import attribution, tracebacks
from kernelexec_kernel.workers.python.compat import patching


@dataclass
class Handler:
    function: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    name: str
    is_own: bool
    """This says whether the session's code registered it, and not a library."""

    def call(self) -> None:
        self.function(*self.arguments, **self.options)


registered: list[Handler] = []


def install() -> None:
    patching.after_import("atexit", _watch_atexit)
    patching.after_import("weakref", lambda weakref: patching.observe(weakref.finalize, "__init__", _note_finalizer))


def _watch_atexit(atexit: Any) -> None:
    patching.observe(atexit, "register", _note_handler)
    patching.observe(atexit, "unregister", _forget)


def _note_handler(result: object, function: Callable[..., object], /, *arguments: Any, **options: Any) -> None:
    caller = sys._getframe(2)
    is_own = tracebacks.is_users(caller.f_code.co_filename)
    # What a library registers as it is imported only tidies up, and `weakref` would delete saved temporary files.
    is_routine = caller.f_globals.get("__name__") == "weakref" or tracebacks.is_importing()
    if is_own or (attribution.in_running_cell() and not is_routine):
        registered.append(Handler(function, arguments, options, _name(function), is_own))


def _note_finalizer(result: object, finalizer: Any, owner: object, function: Any, /, *_: Any, **__: Any) -> None:
    if tracebacks.is_users(sys._getframe(2).f_code.co_filename):
        registered[:] = [each for each in registered if each.function is not _finalize or each.arguments[0].alive]
        registered.append(Handler(_finalize, (finalizer,), {}, _name(function), is_own=True))


def _finalize(finalizer: Any) -> None:
    if finalizer.atexit:
        finalizer()


def _forget(result: object, function: object) -> None:
    registered[:] = [each for each in registered if each.function != function]


def _name(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))[:100]
