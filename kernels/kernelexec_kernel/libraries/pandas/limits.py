"""How much memory pandas' values hold, and what to try where it runs out of memory or time."""

from __future__ import annotations

from typing import Any

from kernelexec_kernel.workers.python.introspection import library_class
from kernelexec_kernel.workers.python.library import Remedy

_SAMPLE = 1000
_READING = "Read fewer columns (usecols=), read in chunks (chunksize=), or query the file with SQL in DuckDB."
_WORKBOOK = "Workbooks are slow and large. Take only the sheets and rows needed, and keep big tables as Parquet or CSV."
_JOINING = "Keys that repeat on both sides multiply the rows. Check them with duplicated(), or aggregate first."
_WIDENING = "Each distinct value becomes a column. Check nunique(), and group the rare ones first."
_BY_ROW = "This calls Python for each row or group. Use column operations or SQL."

REMEDIES = {
    "pandas/io/parsers/": Remedy(_READING, _READING),
    "pandas/io/excel/": Remedy(_WORKBOOK, _WORKBOOK),
    "pandas/core/reshape/merge": Remedy(_JOINING, _JOINING),
    **dict.fromkeys(("pandas/core/reshape/encoding", "pandas/core/reshape/pivot"), Remedy(out_of_memory=_WIDENING)),
    "pandas/core/apply": Remedy(timeout=_BY_ROW),
}


def weigh(table: Any) -> int:
    """Weighs a frame or a series. Python's objects in it are slow to measure, so the first rows stand for all."""
    base = library_class(table, "pandas", "DataFrame", "Series")

    def usage(part: Any, *, deep: bool) -> int:
        sizes = base.memory_usage(part, deep=deep)
        return int(sizes if base.__name__ == "Series" else sizes.sum())

    first = base.head(table, _SAMPLE)
    in_objects = usage(first, deep=True) - usage(first, deep=False)
    return int(usage(table, deep=False) + in_objects * base.__len__(table) / max(1, base.__len__(first)))
