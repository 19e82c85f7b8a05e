"""Joins that repeat or drop rows, and groupings that leave rows out."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import pandas as pd
from pandas.core.resample import TimeGrouper
from pandas.core.reshape.merge import _MergeOperation  # type: ignore[attr-defined]

from kernelexec_kernel.libraries import damage
from kernelexec_kernel.libraries.pandas.checks.values import missing
from kernelexec_kernel.workers.python import findings
from kernelexec_kernel.workers.python.watching import Call, watch

_MERGING = ("pandas.core.reshape.merge.",)
_MANY_ROWS = 100_000


def install() -> None:
    # Every spelling of a join comes here, with the row of each table that each row of the result is made from.
    watch(_MergeOperation, "_reindex_and_concat", _joined, via=_MERGING)
    watch(_MergeOperation, "_validate_validate_kwd", _validated, via=_MERGING)
    watch(pd.DataFrame, "groupby", _grouped, via=("pandas.core.reshape.pivot.__internal_pivot_table",))
    watch(pd.Series, "groupby", _grouped)
    watch(TimeGrouper, "_get_time_bins", _resampled, via=("pandas.core.resample.",))


def _validated(call: Call, join: Any, *args: Any) -> None:
    join.is_validated = True


def _joined(call: Call, join: Any, index: Any, left_rows: Any, right_rows: Any, **options: Any) -> None:
    how = join.how
    # pandas 2 makes a cross join by joining on a column of its own.
    if type(join) is not _MergeOperation or getattr(join, "anti_join", False) or call.local("cross_col"):
        return
    sides = [(join.left, join.left_join_keys, left_rows), (join.right, join.right_join_keys, right_rows)]
    (table, keys, rows), (_, _, other_rows) = sides[::-1] if how == "right" else sides
    has_no_columns = join.left_index and join.right_index
    names = damage.label(table.index.names if has_no_columns else join.left_on) or damage.label(join.right_on or ())
    said = damage.Join(names or "the index", len(table), "left" if how == "right" else "right")

    def keys_at(places: Any) -> Any:
        if has_no_columns:
            return table.index.take(places).to_frame(index=False)
        return pd.DataFrame({number: key.take(places) for number, key in enumerate(keys)})

    def first(frame: Any) -> tuple[object, ...]:
        return tuple(next(frame.head(1).itertuples(index=False)))

    is_kept: Any = None
    kept = len(table)
    if how == "inner" and rows is not None:
        is_kept = np.zeros(len(table), bool)
        is_kept[rows] = True
        kept = int(np.count_nonzero(is_kept))
    only_others = int(np.count_nonzero(rows < 0)) if how == "outer" and rows is not None else 0
    is_expected = hasattr(join, "is_validated") or join.orig_left is join.orig_right
    if (extra := len(index) - only_others - kept) > 0 and not (is_expected or (join.indicator and how == "outer")):
        repeated = keys_at(np.flatnonzero(np.bincount(rows[rows >= 0] if only_others else rows) > 1))
        said.multiplied(extra, len(index), len(repeated.drop_duplicates()), first(repeated))
    if join.indicator or how == "outer":
        return
    # A table that brings no column of its own is a filter.
    if kept < len(table) and call.result.shape[1] > join.orig_left.shape[1]:
        said.unmatched(len(table) - kept, first(keys_at([np.argmin(is_kept)])), are_dropped=True)
    elif how != "inner" and other_rows is not None and len(index) and other_rows.min() < 0:
        is_alone = other_rows < 0
        place = is_alone.argmax()
        if call.next_step() != "fillna":
            key = first(keys_at([place if rows is None else rows[place]]))
            said.unmatched(int(np.count_nonzero(is_alone)), key, are_dropped=False)


def _grouped(call: Call, table: Any, *args: Any, **options: Any) -> None:
    grouper = call.result._grouper
    if not call.result.dropna or call.is_given("dropna", options) or hasattr(grouper, "bins"):
        return
    masks = [(each.name, mask) for each in grouper.groupings if (mask := _missing_keys(call, each)) is not None]
    if masks:
        in_crosstab = {**(call.local("rownames_mapper") or {}), **(call.local("colnames_mapper") or {})}
        names = damage.label(in_crosstab.get(name, name) for name, _ in masks)
        mask = functools.reduce(np.logical_or, (mask for _, mask in masks))
        _left_out(names, mask, f", such as row {findings.example(table.index[mask.argmax()])}. dropna=False keeps them")


def _missing_keys(call: Call, grouping: Any) -> Any:
    keys = grouping.grouping_vector
    if not hasattr(keys, "dtype") or isinstance(grouping._orig_grouper, TimeGrouper):
        return None
    # Searching objects is slow. A grouping that is about to be used needs its codes anyway, and keeps them.
    if keys.dtype == object and len(keys) > _MANY_ROWS and call.next_step() != "=":
        return grouping.codes < 0 if grouping.codes.min() < 0 else None
    return missing(keys)


def _resampled(call: Call, grouper: Any, times: Any) -> None:
    if times.hasnans and not call.is_given("dropna", {}):
        _left_out(damage.label([times.name]), times.isna())


def _left_out(names: str, mask: Any, rest: str = "") -> None:
    count = int(np.count_nonzero(mask))
    text = f"Grouping left out {count:,} of {len(mask):,} rows that have no {names or 'key'}{rest}."
    findings.add("rows_ungrouped", text, count, names or "key")
