"""Has installed modules that lack bytecode compiled once, since a sandbox can read their folders but not write to them.

A worker notes each such module, and the host runs `main` outside the sandbox. Compiling runs none of a module's code.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys
from typing import Any

MOST_REPORTED = 2000

_uncompiled: list[str] = []


def use_cache(folder: str, machinery: Any) -> None:
    """Makes imports look in `folder` for the bytecode that has no place beside its source, and note what is missing."""
    plain_get_data, plain_compile = machinery.SourceFileLoader.get_data, machinery.SourceFileLoader.source_to_code
    libraries = _libraries()

    def get_data(loader: Any, path: str) -> Any:
        is_cached = str(path).endswith(".pyc") and os.path.exists(folder + str(path))
        return plain_get_data(loader, folder + str(path) if is_cached else path)

    def source_to_code(loader: Any, *args: Any, **options: Any) -> Any:
        if loader.path.startswith(libraries) and len(_uncompiled) < MOST_REPORTED:
            _uncompiled.append(loader.path)
        return plain_compile(loader, *args, **options)

    machinery.SourceFileLoader.get_data, machinery.SourceFileLoader.source_to_code = get_data, source_to_code


def take_report() -> dict[str, list[str]]:
    """Returns a reply's field for the installed files that imports have compiled since the last call, if any."""
    paths, _uncompiled[:] = list(_uncompiled), []
    return {"uncompiled": paths} if paths else {}


def main(folder: str) -> None:
    """Compiles the files that standard input lists. It comes from a sandbox, so only installed ones count."""
    import py_compile

    os.nice(10)
    libraries = _libraries()
    for path in json.load(sys.stdin):
        with contextlib.suppress(OSError, ValueError, py_compile.PyCompileError):
            if path == os.path.normpath(path) and path.startswith(libraries) and path.endswith(".py"):
                target = importlib.util.cache_from_source(path)
                is_writable = any(os.access(each, os.W_OK) for each in (os.path.dirname(path), os.path.dirname(target)))
                py_compile.compile(path, target if is_writable else folder + target, doraise=True)


def _libraries() -> tuple[str, ...]:
    """Returns the interpreter's own folders of modules, which no cell can write to."""
    homes = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return tuple(os.path.join(entry, "") for entry in sys.path if entry.startswith(homes))
