"""Remembers how each SQLite connection was opened, which a save needs and the connection does not tell."""

from __future__ import annotations

import os
import re
from typing import Any

from kernelexec_kernel.workers.python.compat import patching

_ARGUMENTS = ("database", "timeout", "detect_types", "isolation_level", "check_same_thread")
_READ_ONLY = re.compile(r"file:.*[?&](?:mode=ro|immutable=1)\b")

# By id, since a connection has no attributes or weak references. The next one at an address replaces the last.
_options: dict[int, dict[str, Any]] = {}


def install() -> None:
    patching.after_import("sqlite3", _observe_connect)


def any_opened() -> bool:
    """Tells whether this process has ever opened a connection."""
    return bool(_options)


def options_of(connection: Any) -> dict[str, Any]:
    """Returns `read_only`, and those of `connect`'s arguments that cannot be set afterwards."""
    return _options.get(id(connection), {})


def _observe_connect(sqlite3: Any) -> None:
    patching.observe(sqlite3.dbapi2, "connect", _note)
    sqlite3.connect = sqlite3.dbapi2.connect
    sqlite3.connect.__module__ = "sqlite3"  # So that it is pickled by name.


def _note(connection: Any, /, *arguments: Any, **options: Any) -> None:
    given = {**dict(zip(_ARGUMENTS, arguments)), **options}
    kept: dict[str, Any] = {
        name: given[name] for name in ("timeout", "detect_types", "check_same_thread") if name in given
    }
    _options[id(connection)] = {**kept, "read_only": bool(_READ_ONLY.match(os.fsdecode(given["database"])))}
