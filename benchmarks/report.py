"""Figures as a Markdown table, each with its ratio to the first column."""

from collections.abc import Mapping

Figures = dict[str, float]
"""A measure's name, with its unit in brackets, to its value."""


def print_table(title: str, columns: Mapping[str, Figures]) -> None:
    baseline = next(iter(columns.values()))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for measure in dict.fromkeys(measure for figures in columns.values() for measure in figures):
        cells = (
            _cell(figures.get(measure), None if figures is baseline else baseline.get(measure))
            for figures in columns.values()
        )
        print(f"| {measure} | {' | '.join(cells)} |", flush=True)


def _cell(value: float | None, baseline: float | None) -> str:
    if value is None:
        return ""
    figure = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{figure} ({value / baseline:.2g}x)" if baseline else figure
