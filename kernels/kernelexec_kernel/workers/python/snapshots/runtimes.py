"""Libraries with native thread pools, which a fork leaves without their threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from typing import Any

from kernelexec_kernel.processes import libc

# These hang in a fork, and offer no way to stop their threads first.
_UNFIT_FOR_FORKS = ("polars", "tensorflow", "jax")
_OMP_PAUSE_SOFT = 1


def are_unfit_for_forks() -> bool:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return any(name in sys.modules for name in _UNFIT_FOR_FORKS) or bool(cuda and cuda.is_initialized())


def pause_openmp() -> None:
    """Its threads come back by themselves at the next parallel region."""
    for library in _openmp_libraries(len(sys.modules)):
        with contextlib.suppress(AttributeError):
            library.omp_pause_resource_all(_OMP_PAUSE_SOFT)


@functools.lru_cache(maxsize=1)
def _openmp_libraries(module_count: int) -> list[Any]:
    """Libraries arrive with modules, so the search is repeated only when there are new ones."""
    paths: list[bytes] = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_char_p), ctypes.c_size_t, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def note(description: Any, size: int, data: int) -> int:
        paths.append(description[1] or b"")
        return 0

    libc.dl_iterate_phdr(note, None)
    return [ctypes.CDLL(os.fsdecode(path)) for path in paths if os.path.basename(path).startswith(b"libgomp")]


class DuckDatabases:
    """Stops DuckDB's threads for the length of a fork. Closing a database that has lost them would crash."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.files: set[str] = set()
        """DuckDB caches these, and would corrupt one that has changed behind its back."""
        self._paused: list[tuple[Any, int]] = []
        duckdb = sys.modules.get("duckdb")
        if duckdb is None:
            return
        for connection in [*_reachable(namespace, duckdb.DuckDBPyConnection), duckdb]:
            with contextlib.suppress(Exception):  # It is closed.
                self._pause(connection.cursor())  # A cursor of our own leaves the user's pending rows alone.

    def _pause(self, cursor: Any) -> None:
        (threads,) = cursor.execute("SELECT current_setting('threads')").fetchone()
        paths = [os.path.realpath(path) for _, _, path in cursor.execute("PRAGMA database_list").fetchall() if path]
        self.files.update(path + suffix for path in paths for suffix in ("", ".wal"))
        if threads > 1:
            self._paused.append((cursor, threads))
            cursor.execute("SET threads = 1")
            cursor.execute("SELECT 1")  # The setting takes effect with the next query.

    def resume(self) -> None:
        while self._paused:
            cursor, threads = self._paused.pop()
            with contextlib.suppress(Exception):
                cursor.execute(f"SET threads = {int(threads)}")
                cursor.close()


def _reachable(namespace: dict[str, Any], kind: type) -> list[Any]:
    """Variables of that type, and those one step inside a small container or an instance of a cell's class."""
    candidates = list(namespace.values())
    for value in list(candidates):
        inside = getattr(value, "__dict__", None) if type(value).__module__ == "__main__" else value
        if type(inside) in (dict, list, tuple) and len(inside) <= 100:  # type: ignore[arg-type]
            candidates.extend(inside.values() if isinstance(inside, dict) else inside)  # type: ignore[arg-type]
    return [each for each in candidates if type(each) is kind]
