"""The SQL worker: one DuckDB database in memory."""

from kernelexec_kernel.workers.sql.server import main

__all__ = ["main"]
