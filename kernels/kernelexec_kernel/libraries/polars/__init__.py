"""Polars."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from kernelexec_kernel.libraries.pandas import lineage
from kernelexec_kernel.workers.python import short_forms
from kernelexec_kernel.workers.python.fingerprints import Fingerprint
from kernelexec_kernel.workers.python.introspection import library_class
from kernelexec_kernel.workers.python.library import Forks, Library, Remedy, Table, Vector
from kernelexec_kernel.workers.python.saving import standard_settings
from kernelexec_kernel.workers.python.saving.reducers import Saver
from kernelexec_kernel.workers.python.tracing.reach import Reach

_DISPLAY = {"POLARS_FMT_MAX_COLS": "100", "POLARS_FMT_STR_LEN": "300", "POLARS_TABLE_WIDTH": "-1"}
_USUAL_ROWS = 10
_STREAMING = "Start from scan_csv or scan_parquet, filter early, and end with collect(engine='streaming')."


def _show_whole_tables(polars: Any) -> None:
    if hasattr(polars, "DataFrame"):
        for name, value in _DISPLAY.items():
            os.environ.setdefault(name, value)
        short_forms.record_results(polars.DataFrame, "__str__", lambda text, frame: short_form(text, len(frame)))


def _check_calls(polars: Any) -> None:
    if hasattr(polars, "DataFrame"):
        from kernelexec_kernel.libraries.polars import checks  # It imports Polars.

        checks.install()


def short_form(text: str, row_count: int) -> str | None:
    shape, top, names, dashes, types, rule, *body, _ = text.split("\n")
    most = int(os.environ.get("POLARS_FMT_MAX_ROWS", _USUAL_ROWS))
    rows = [line[1:-1].split("┆") for line in (names, types, *body)]
    # A bar or a line break inside a value would pass for the end of its cell, and a setting can change the borders.
    is_regular = (
        (top[0], rule[0], dashes.strip("│┆- ")) == ("┌", "╞", "")
        and len(body) == (row_count if most < 0 else min(row_count, most + 1))
        and all(len(row) == top.count("┬") + 1 for row in rows)
    )
    return (
        f"{shape}\n{short_forms.join((cell[1:].rstrip(' ') for cell in row) for row in rows)}" if is_regular else None
    )


def _outline_frame(frame: Any, most: int) -> Table:
    base = sys.modules["polars"].DataFrame
    rows, width = base.shape.__get__(frame)
    return Table(rows, width, base.columns.__get__(frame)[:most], map(str, base.dtypes.__get__(frame)))


def _outline_series(series: Any, most: int) -> Vector:
    base = sys.modules["polars"].Series
    return Vector(base.len(series), "row", str(base.dtype.__get__(series)))


def _fingerprint(fingerprint: Fingerprint, value: Any) -> object:
    fingerprint.complete = False  # To hash the rows would start Polars' threads, which a snapshot cannot keep.
    base = library_class(value, "polars", "DataFrame", "Series")
    return base.shape.__get__(value), str((base.schema if hasattr(base, "schema") else base.dtype).__get__(value))


def _weigh(value: Any) -> int:
    return int(library_class(value, "polars", "DataFrame", "Series").estimated_size(value))


def _compare(old: Any, new: Any, where: str) -> Iterator[str]:
    return iter(()) if old.equals(new) else lineage.compare_tables(old.to_pandas(), new.to_pandas(), where)


def _read_page(table: Any, rows: range, sort: str | None, descending: bool) -> dict[str, list[Any]]:
    frame = table.to_frame(table.name or "value") if len(table.shape) == 1 else table
    if sort is not None:
        column = frame.get_column(sort)
        keys = (column.fill_nan(None) if column.dtype.is_float() else column).to_frame("key").with_row_index("row")
        order = keys.sort("key", descending=descending, nulls_last=True, maintain_order=True)["row"]
        frame = frame[order.slice(rows.start, len(rows))]
    else:
        frame = frame.slice(rows.start, len(rows))
    return {column.name: column.to_list() for column in frame.get_columns()}


def _is_mutator(method: str, is_in_place: bool) -> bool:
    """Unlike those of a list, `sort`, `reverse`, `update` and `clear` return a new table."""
    return is_in_place or method in ("replace_column", "scatter")


def _reduce_series(saver: Saver, series: Any) -> Any:
    """Polars' own pickling waits for its thread pool, which a forked process does not have."""
    polars = sys.modules["polars"]
    if series.dtype == polars.Object:
        return polars.Series, (series.name, series.to_list(), polars.Object)
    return polars_series, (series.name, [chunk.to_arrow() for chunk in series.get_chunks()], series.dtype)


def polars_series(name: str, chunks: list[Any], dtype: Any) -> Any:
    import polars

    return polars.concat([polars.Series(name, chunk).cast(dtype) for chunk in chunks], rechunk=False)


LIBRARY = Library(
    patches={"polars": [_show_whole_tables, _check_calls]},
    outlines={"polars.DataFrame": _outline_frame, "polars.Series": _outline_series},
    fingerprints={"polars.DataFrame": _fingerprint, "polars.Series": _fingerprint},
    mutators=dict.fromkeys(("polars.DataFrame", "polars.Series"), _is_mutator),
    pages=dict.fromkeys(("polars.DataFrame", "polars.Series"), _read_page),
    contents={"polars": Reach.leaf, "polars.Expr": Reach.nothing, "polars.SQLContext": Reach.hidden},
    comparers=dict.fromkeys(("polars.DataFrame", "polars.Series"), _compare),
    needs={"polars": [(r"(?:to|from)_pandas\(", "pandas"), (r"(?:to|from)_(?:pandas|arrow)\(", "pyarrow")]},
    reducers={"polars.Series": _reduce_series, "polars.DataFrame": lambda _, it: (type(it), (it.get_columns(),))},
    settings={"<Polars settings>": ("polars", standard_settings.pair("Config.save", "Config.load"))},
    weights=dict.fromkeys(("polars.DataFrame", "polars.Series"), _weigh),
    remedies={"polars/": Remedy(out_of_memory=_STREAMING)},
    saved_setters={r"polars\.Config\.\w+"},
    forks={"polars": Forks(is_unfit=lambda _: True)},
)
