"""Holds the session's own code to a list of modules. It guides a model; the sandbox is what contains it."""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import opcode
import os
import sys
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

import kernelexec_kernel
from kernelexec_kernel.workers.python.shell import get_shell
from kernelexec_kernel.workers.python.tracebacks import is_cell

_IMPORT_STATEMENT = opcode.opmap["IMPORT_NAME"]


def enforce(allowed: Sequence[str], session_library: str) -> None:
    policy = _ImportPolicy([name for name in allowed if not name.startswith("npm:")], session_library)
    plain_import, plain_import_module = builtins.__import__, importlib.import_module

    @functools.wraps(plain_import)
    def checked_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        caller = sys._getframe().f_back
        if caller and policy.governs(caller) and not _is_from_native_code(caller, globals, locals, fromlist):
            package = (globals or {}).get("__package__") if level else None
            policy.check("." * level + name, package, fromlist or (), caller)
        return plain_import(name, globals, locals, fromlist, level)

    @functools.wraps(plain_import_module)
    def checked_import_module(name: str, package: str | None = None) -> ModuleType:
        caller = sys._getframe().f_back
        if caller and policy.governs(caller):
            policy.check(name, package, (), caller)
        return plain_import_module(name, package)

    builtins.__import__ = importlib.__import__ = checked_import
    importlib.import_module = checked_import_module
    for magic in ("load_ext", "reload_ext"):
        _check_magic(magic, policy)


def _check_magic(name: str, policy: _ImportPolicy) -> None:
    shell: Any = get_shell()
    plain = shell.find_line_magic(name)

    @functools.wraps(plain)
    def checked(module: str) -> object:
        if module.strip():
            policy.check(module.strip(), None, (), sys._getframe())
        return plain(module)

    shell.register_magic_function(checked, magic_name=name)


class _ImportPolicy:
    def __init__(self, allowed: Sequence[str], session_library: str) -> None:
        self._allowed = allowed
        self._prefixes = tuple(f"{name}." for name in (*allowed, "__future__"))
        libraries = [*filter(os.path.isabs, sys.path), session_library, *kernelexec_kernel.__path__]
        owners = {os.path.join(folder, ""): False for folder in libraries} | {os.path.join(os.getcwd(), ""): True}
        # The innermost decides, since a workspace may hold an environment or be inside a library folder.
        self._folders = sorted(owners.items(), key=lambda item: -len(item[0]))

    def governs(self, frame: FrameType | None) -> bool:
        """Tells whether a frame is the session's own code. A string given to `exec` belongs to whoever ran it."""
        while frame:
            filename = frame.f_code.co_filename
            if filename.startswith("<frozen "):
                return False
            if is_cell(filename) or frame.f_globals is vars(sys.modules["__main__"]):
                return True
            if os.path.isabs(filename):
                return self._is_own_file(filename)
            frame = frame.f_back
        return False

    def check(self, name: str, package: str | None, members: Sequence[str], caller: FrameType) -> None:
        name = importlib.util.resolve_name(name, package)
        wanted = [f"{name}.{member}." for member in members] or [f"{name}."]
        if all(each.startswith(self._prefixes) for each in wanted):
            return
        if self._is_own_module(name.partition(".")[0]) or _is_restoring_a_value(caller):
            return
        listed = f"The allowed modules are: {', '.join(self._allowed)}" if self._allowed else "No modules are allowed"
        raise ImportError(f"Import of {name!r} is not allowed. {listed}.", name=name)

    def _is_own_file(self, path: str) -> bool:
        return next((is_own for folder, is_own in self._folders if path.startswith(folder)), True)

    def _is_own_module(self, name: str) -> bool:
        try:
            spec = importlib.util.find_spec(name)
        except ValueError:
            return False
        if spec is None:
            return False
        places = [spec.origin] if spec.has_location and spec.origin else list(spec.submodule_search_locations or ())
        return bool(places) and all(self._is_own_file(os.path.abspath(place)) for place in places)


def _is_from_native_code(caller: FrameType, globals: object, locals: object, fromlist: object) -> bool:
    """Tells whether C code made an import. It has no frame of its own, but the C API passes telltale arguments."""
    code = caller.f_code
    if code.co_code[caller.f_lasti] == _IMPORT_STATEMENT or "__import__" in code.co_names:
        return False
    return globals is locals is caller.f_globals and fromlist in ([], ())


def _is_restoring_a_value(frame: FrameType | None) -> bool:
    while frame and not str(frame.f_globals.get("__name__")).startswith("kernelexec_kernel.values"):
        frame = frame.f_back
    return frame is not None
