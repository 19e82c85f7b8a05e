"""The findings that several libraries have in common, in the same words."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kernelexec_kernel.workers.python import findings
from kernelexec_kernel.workers.python.findings import example

BLANKS = ("", "nan", "nat", "none", "<na>")
"""These are what missing values look like as text, in lower case. A conversion loses nothing with them."""


def label(names: Iterable[object]) -> str:
    """Returns the names of columns, leaving out what is not one, such as an array that serves as a key."""
    return ", ".join(str(name)[:60] for name in names if isinstance(name, (str, int, tuple)))


def about(name: object) -> str:
    """Returns the start of a finding about a column, which may have no name."""
    return f"{subject}: " if (subject := label([name])) else ""


def values_lost(name: object, count: int, total: int, value: object, *, became: str, why: str = "") -> None:
    text = f"{about(name)}{count:,} of {total:,} values became {became}, such as {example(value)}{why}."
    findings.add("values_lost", text, count, about(name) or "values")


class Join(NamedTuple):
    """A join, seen from the table whose rows it is meant to keep."""

    keys: str
    rows: int
    other_side: str

    def multiplied(self, extra_rows: int, result_rows: int, keys: int, key: tuple[object, ...]) -> None:
        is_plain = result_rows == self.rows + extra_rows
        change = f"{self.rows:,} rows became {result_rows:,}" if is_plain else f"{extra_rows:,} of its rows are repeats"
        repeat = "1 key repeats" if keys == 1 else f"{keys:,} keys repeat"
        text = f"Join on {self.keys}: {change}; {repeat} on the {self.other_side}, such as {_key(key)}."
        findings.add("rows_multiplied", text, extra_rows, self.keys)

    def unmatched(self, count: int, key: tuple[object, ...], *, are_dropped: bool) -> None:
        fate = "were dropped for want of a match" if are_dropped else "found no match"
        text = f"Join on {self.keys}: {count:,} of {self.rows:,} rows {fate}, such as {_key(key)}."
        findings.add("rows_unmatched", text, count, self.keys)


def _key(parts: tuple[object, ...]) -> str:
    return example(parts[0]) if len(parts) == 1 else f"({', '.join(map(example, parts))})"
