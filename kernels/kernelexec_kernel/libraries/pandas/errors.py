"""Advice on errors that pandas raises, or a library that was given one of its frames."""

from __future__ import annotations

import re
import traceback
from typing import Any

from kernelexec_kernel.workers.python import advice
from kernelexec_kernel.workers.python.introspection import library_class, package_of

_QUOTED = re.compile(r"""['"`]([^'"`]{1,200})['"`]""")
_UNQUOTED_COLUMN = re.compile(r"(?:Column not found: |.*name ')(.+?)'?(?: is not defined)?$")
_OPTIONAL_DEPENDENCY = re.compile(r"(?:Missing optional dependency '|`Import )([\w-]+)")
_COLUMN_ERRORS = re.compile(r"Could not interpret (?:value|input)|is not the name of a column|name '.*' is not defined")


def near_match(error: BaseException) -> str:
    """Covers a table's columns and a workbook's sheets."""
    message = str(error.args[0]) if error.args else ""
    if message.startswith("Worksheet "):
        books = (getattr(each, "sheet_names", None) or getattr(each, "sheetnames", None) for each in _receivers(error))
        return f"The sheets are: {advice.listed(next(filter(None, books)))}."
    is_attribute = isinstance(error, AttributeError) and message.startswith("'DataFrame")
    if not (isinstance(error, KeyError) or is_attribute or _COLUMN_ERRORS.search(message)):
        return ""
    frame = _frame_behind(error)
    if frame is None:
        return ""
    labels = list(frame.columns[: advice.MOST_CANDIDATES])
    columns = [label for label in labels if isinstance(label, str)]
    unquoted = _UNQUOTED_COLUMN.match(message)
    wanted = _QUOTED.findall(message)[is_attribute:] or [unquoted[1] if unquoted else message]
    missing = [name for name in wanted if name not in columns]
    if twin := next(filter(None, (advice.twin_of(name, columns) for name in missing)), None):
        return advice.explain_twin("the column ", twin)
    if matches := list(dict.fromkeys(filter(None, (advice.nearest(name, columns) for name in missing)))):
        return f"Did you mean the {'columns' if matches[1:] else 'column'} {advice.listed(matches)}?"
    if missing and not is_attribute and message.isprintable() and not message.lstrip("-").isdigit():
        return f"The columns are: {advice.listed(labels)}."
    return ""


def way_around(error: BaseException) -> str:
    optional = isinstance(error, ImportError) and _OPTIONAL_DEPENDENCY.match(str(error))
    return advice.for_missing(optional[1]) if optional else ""


def _frame_behind(error: BaseException) -> Any:
    """Returns the DataFrame that the outermost library call was given."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if str(frame.f_globals.get("__name__")).startswith(("pandas", "seaborn", "plotly", "patsy", "statsmodels")):
            for value in list(frame.f_locals.values()):
                if package_of(type(value)) == "pandas":
                    table = value if library_class(value, "pandas", "DataFrame") else vars(value).get("obj")
                    if library_class(table, "pandas", "DataFrame"):
                        return table
    return None


def _receivers(error: BaseException) -> list[Any]:
    return [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
