"""Figures as Markdown tables."""

import os
import platform
from collections.abc import Iterable, Mapping, Sequence

Figures = dict[str, float]
"""A measure's name, with its unit in brackets, to its value."""


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}"


def by_column(rows: Mapping[str, Mapping[str, float]]) -> dict[str, Figures]:
    columns: dict[str, Figures] = {}
    for measure, row in rows.items():
        for name, value in row.items():
            columns.setdefault(name, {})[measure] = value
    return columns


def print_table(title: str, columns: Mapping[str, Figures]) -> None:
    """Each figure is followed by its ratio to the first column."""
    first, *others = columns.values()
    measures = dict.fromkeys(measure for figures in columns.values() for measure in figures)
    rows = (
        [measure, _cell(first.get(measure), None), *(_cell(each.get(measure), first.get(measure)) for each in others)]
        for measure in measures
    )
    print_rows([title, *columns], rows)


def print_rows(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(value: float | None, baseline: float | None) -> str:
    if value is None:
        return ""
    return f"{rounded(value)} ({value / baseline:.2g}x)" if baseline else rounded(value)
