"""Some rows of a DataFrame or a Series. No more than one column is copied, and only to sort by it."""

from __future__ import annotations

from typing import Any

import pandas as pd

from kernelexec_kernel.values.plain import named_columns


def read(table: Any, rows: range, sort: str | None, descending: bool) -> dict[str, list[Any]]:
    columns = named_columns(table)
    positions = rows if sort is None else _order(columns[sort], descending, rows.stop)[rows.start : rows.stop]
    return {name: values.take(positions).tolist() for name, values in columns.items()}


def _order(values: Any, descending: bool, count: int) -> Any:
    """Returns at least the first `count` positions. The sort is stable, so that no row is on two pages."""
    column = pd.Series(values, dtype=values.dtype).reset_index(drop=True)
    if column.dtype in ("float64", "int64") and 0 < count < column.count():  # Ten times as quick as sorting all.
        column = (column.nlargest if descending else column.nsmallest)(count, keep="all").sort_index()
    try:
        return column.sort_values(ascending=not descending, kind="stable").index
    except (TypeError, ValueError, NotImplementedError):  # Values such as a mix of numbers and text have no order.
        return _order(column.astype(object).map(str, na_action="ignore"), descending, count)
