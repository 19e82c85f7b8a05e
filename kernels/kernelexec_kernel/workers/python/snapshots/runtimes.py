"""Libraries with native thread pools, which a fork leaves without their threads."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from kernelexec_kernel import processes
from kernelexec_kernel.workers.python import forking
from kernelexec_kernel.workers.python.compat import duckdb_connections

# These hang in a fork, and offer no way to stop their threads first.
_UNFIT_FOR_FORKS = ("polars", "tensorflow", "jax")
_OMP_PAUSE_SOFT = 1
_REPLACEABLE_THREADS = {b"jemalloc_bg_thd\n", b"tqdm_monitor\n"}
# For each of DuckDB's pools, the setting that leaves it no thread. Older versions have only the first.
_DUCKDB_AT_REST = {"threads": 1, "async_threads": 0}


def are_unfit_for_forks() -> bool:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return any(name in sys.modules for name in _UNFIT_FOR_FORKS) or bool(cuda and cuda.is_initialized())


def have_own_threads() -> bool:
    """Tells whether a library has threads that a fork would lose, as ZeroMQ, gRPC and Java do. Those name theirs."""
    names = {processes.read_proc(f"self/task/{each}/comm") for each in processes.list_proc("self/task")}
    return bool(names - _REPLACEABLE_THREADS - {processes.read_proc("self/comm"), b""})


def pause_openmp() -> None:
    """Stops OpenMP's threads, which come back by themselves at the next parallel region."""
    for library in forking.loaded_libraries("libgomp"):
        with contextlib.suppress(AttributeError):
            library.omp_pause_resource_all(_OMP_PAUSE_SOFT)


class DuckDatabases:
    """Stops DuckDB's threads for the length of a fork. Closing a database that has lost them would crash."""

    def __init__(self) -> None:
        self.files: set[str] = set()
        """DuckDB caches these files, and would corrupt one that something else has changed."""
        self.are_paused = True
        self._paused: list[tuple[Any, str, int]] = []
        duckdb: Any = sys.modules.get("duckdb")
        if not hasattr(duckdb, "DuckDBPyConnection"):
            return
        if forking.threads_are_at_work():  # One may be in a query, and a pause would wait for its end.
            self.are_paused = False
            return
        for connection in [*duckdb_connections.opened, duckdb]:
            with contextlib.suppress(Exception):  # It is closed.
                self._pause(connection.cursor())  # A cursor of our own leaves the user's pending rows alone.

    def _pause(self, cursor: Any) -> None:
        paths = [os.path.realpath(path) for _, _, path in cursor.execute("PRAGMA database_list").fetchall() if path]
        self.files.update(path + suffix for path in paths for suffix in ("", ".wal"))
        for setting, at_rest in _DUCKDB_AT_REST.items():
            (threads,) = cursor.execute(f"SELECT current_setting('{setting}')").fetchone()
            if int(threads) > at_rest:
                try:
                    _set_threads(cursor, setting, at_rest)
                    self._paused.append((cursor, setting, int(threads)))
                except Exception:  # Its configuration is locked.
                    self.are_paused = False

    def resume(self) -> None:
        while self._paused:
            with contextlib.suppress(Exception):
                _set_threads(*self._paused.pop())


def _set_threads(cursor: Any, setting: str, count: int) -> None:
    cursor.execute(f"SET {setting} = {count}")
    cursor.execute("SELECT 1").fetchall()  # The setting takes effect with the next query.
