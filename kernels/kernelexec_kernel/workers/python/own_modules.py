"""Keeps a session from silently running old code after one of its own modules has been rewritten."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import CodeType

from kernelexec_kernel.workers.python import notices


@dataclass
class _Source:
    path: str
    content: bytes
    version: tuple[int, ...]
    was_reported: bool = False

    def has_changed(self) -> bool:
        """Tells whether the file has new content.

        One that has gone does not count, since there is no newer code to use.
        """
        with contextlib.suppress(OSError):
            if (version := _version(self.path)) != self.version:
                with open(self.path, "rb") as file:
                    if file.read() != self.content:
                        return True
                self.version = version
        return False


_loaded: dict[str, _Source] = {}


def compile_source(loader: SourceFileLoader, name: str) -> CodeType:
    """Compiles one of the session's own modules from its source, which is remembered."""
    # Cached bytecode would pass for current after a rewrite of the same size within the same second.
    content = loader.get_data(loader.path)
    _loaded[name] = _Source(loader.path, content, ())
    return loader.source_to_code(content, loader.path)


def reload_imported(code: str) -> None:
    """Reloads each rewritten module that `code` is about to import."""
    for name in _stale():
        dotted = re.escape(name)
        package, _, member = map(re.escape, name.rpartition("."))
        statements = rf"from\s+{dotted}\s+import|import\s[\w\s.,]*?\b{dotted}\b|from\s+{package}\s+import.*\b{member}\b"
        if re.search(rf"(?:^|;)[ \t]*(?:{statements})", code, re.MULTILINE):
            importlib.reload(sys.modules[name])


def report_stale(code: str) -> None:
    """Adds a notice for each rewritten module that is still loaded: once, and again whenever `code` uses it."""
    for name in _stale():
        source = _loaded[name]
        if not source.was_reported or re.search(rf"\b{re.escape(name)}\.(?!py\b)", code):
            source.was_reported = True
            notices.add(
                f"{os.path.basename(source.path)} has changed since it was imported, so the old code is still in use. "
                f"Import `{name}` again in a new call, or use importlib.reload({name})."
            )


def is_own(name: str) -> bool:
    """Tells whether a module comes from one of the session's own files."""
    return name in _loaded


def loaded() -> dict[str, bool]:
    """Returns each of the session's own modules, with whether its file is still as it was imported."""
    return {name: not source.has_changed() for name, source in list(_loaded.items()) if name in sys.modules}


def _stale() -> list[str]:
    return [name for name, source in list(_loaded.items()) if name in sys.modules and source.has_changed()]


def _version(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_ctime_ns
