"""What pandas' objects hold, how two of them differ, and the packages that pandas loads for some calls."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from kernelexec_kernel.libraries import numpy
from kernelexec_kernel.workers.python import findings
from kernelexec_kernel.workers.python.tracing.comparing import differ
from kernelexec_kernel.workers.python.tracing.reach import Reach

NEEDS = [
    ("", "numpy"),
    ("", "pyarrow"),  # It decides how text is stored.
    (r"_excel\(|Excel", "openpyxl"),
    (r"to_excel\(|ExcelWriter", "xlsxwriter"),
    (r"\.xls\b", "xlrd"),
    (r"\.(?:plot|hist|boxplot)\b|_gradient\(", "matplotlib"),
    (r"to_markdown\(", "tabulate"),
    (r"\.style\b|to_latex\(", "jinja2"),
    (r"read_(?:html|xml)\(", "lxml"),
    (r"spearman|kendall|\bkde\b|interpolate\(", "scipy"),
]


def _table(reach: Reach, table: Any) -> Iterable[object]:
    reach.objects.add(id(table))
    copies_on_write = not sys.modules["pandas"].__version__.startswith(("1.", "2."))
    for block in object.__getattribute__(table, "_mgr").blocks[:100]:
        if type(block.values) is sys.modules["numpy"].ndarray:
            (reach.buffers if copies_on_write else reach.objects).add(id(numpy.owner_of(block.values)))
    return ()


def _grouping(reach: Reach, grouping: Any) -> Iterable[object]:
    reach.objects.add(id(grouping))
    return [vars(grouping).get("obj")]


CONTENTS = {
    "pandas.NDFrame": _table,
    **dict.fromkeys(("pandas.BaseGroupBy", "pandas.BaseWindow"), _grouping),
    "pandas.ExtensionArray": Reach.hidden,
    **{
        f"pandas.{name}": Reach.nothing
        for name in [
            "Index",
            "ExtensionDtype",
            "Timestamp",
            "Timedelta",
            "Period",
            "Interval",
            "BaseOffset",
            "NaTType",
            "NAType",
            "ExcelFile",
        ]
    },
}


def compare_tables(old: Any, new: Any, where: str) -> Iterator[str]:
    if old.shape != new.shape:
        yield differ(f"The shape of `{where}`", old.shape, new.shape)
    elif old.ndim == 2 and not old.columns.equals(new.columns):
        yield differ(f"`{where}.columns`", list(old.columns), list(new.columns))
    elif not old.index.equals(new.index):
        yield from compare_indexes(old.index, new.index, f"{where}.index")
    elif old.ndim == 1:
        yield from _compare_columns(old, new, where)
    else:
        for number, label in enumerate(old.columns):
            yield from _compare_columns(old.iloc[:, number], new.iloc[:, number], f"{where}[{label!r}]")


def compare_indexes(old: Any, new: Any, where: str) -> Iterator[str]:
    series = sys.modules["pandas"].Series
    return compare_tables(series(old.to_flat_index()), series(new.to_flat_index()), where)


def _compare_columns(old: Any, new: Any, where: str) -> Iterator[str]:
    if str(old.dtype) != str(new.dtype):
        yield differ(f"The type of `{where}`", old.dtype, new.dtype)
    elif not old.equals(new):
        options = {"dtype": float, "na_value": float("nan")} if old.dtype.kind == "f" else {"dtype": object}
        is_unlike = numpy.unlike(old.to_numpy(**options), new.to_numpy(**options))
        if is_unlike.any():
            first = int(is_unlike.argmax())
            count = f"`{where}` differs in {is_unlike.sum():,} of {len(old):,} rows"
            row, *pair = map(findings.example, (old.index[first], old.iloc[first], new.iloc[first]))
            yield differ(f"{count}. Row {row}", *pair)
