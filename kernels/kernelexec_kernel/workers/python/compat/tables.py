"""Makes pandas and Polars print every column of a table, and records a shorter form of each table for the model.

What the cell prints stays aligned, for people. The host swaps in the short form when it writes the model's text.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
from collections.abc import Callable
from typing import Any

from kernelexec_kernel.workers.python.compat import patching, short_forms

MAX_RECORDED_TABLES, MAX_RECORDED_CHARACTERS = 100, 200_000
# One table's share of a result: as the model reads it, and with its padding.
_ROOM, _PADDED_ROOM = 12_000, 40_000
_MOST_COLUMNS = 400
_MOST_LABELLED_ROWS = 200
# What to give up, in turn, until a table fits: rows, then the ends of long texts, and last of all columns.
_SMALLER: tuple[dict[str, int], ...] = (
    {},
    {"max_rows": 20},
    {"max_colwidth": 1000},
    {"max_rows": 10, "max_colwidth": 300},
    {"max_rows": 6, "max_colwidth": 100},
    {"max_rows": 2, "min_rows": 2, "max_colwidth": 50},
    {"max_columns": 100},
    {"max_columns": 20},
)
_POLARS_SETTINGS = {"POLARS_FMT_MAX_COLS": "100", "POLARS_FMT_STR_LEN": "300", "POLARS_TABLE_WIDTH": "-1"}

_short_forms: dict[str, str] = {}
_recorded = 0


def install() -> None:
    patching.after_import("pandas", _record_frames, _record_series, _record_info, _record_markdown, _show_whole_tables)
    patching.after_import("polars", _adapt_polars)


def take_short_forms() -> list[tuple[str, str]]:
    """Returns each table that was turned into text since the last call, with its short form."""
    global _short_forms, _recorded
    taken, _short_forms, _recorded = _short_forms, {}, 0
    return list(taken.items())[-MAX_RECORDED_TABLES:]


def record(text: str, short: str | None) -> None:
    """Notes that `short` says the same as the table `text`."""
    global _recorded
    if not short or short != short.strip("\n"):  # An empty row at either end would pass for a blank line.
        return
    if text in _short_forms:
        if _short_forms[text] != short:  # Padding has made two tables look the same.
            _short_forms[text] = text
    elif len(short) < len(text) and _recorded + len(text) <= MAX_RECORDED_CHARACTERS:
        _short_forms[text] = short
        _recorded += len(text)


def _forget(text: str) -> None:
    global _recorded
    if _short_forms.pop(text, None) is not None:
        _recorded -= len(text)


def _record_results(owner: Any, method: str, shorten: Callable[[str, Any], str | None]) -> None:
    """Records the text that a method returns. `shorten` gets that text and the method's object."""

    def note(text: object, self: Any, *_: Any, **__: Any) -> None:
        if isinstance(text, str) and len(text) <= MAX_RECORDED_CHARACTERS:
            record(text, shorten(text, self))

    patching.observe(owner, method, note)


def _record_series(pandas: Any) -> None:
    def keep_cells(cells: list[str], self: Any) -> None:
        self.kernelexec_cells = list(cells)

    formatter = pandas.io.formats.format.SeriesFormatter
    patching.observe(formatter, "_get_formatted_values", keep_cells)
    _record_results(formatter, "to_string", lambda _, self: short_forms.of_series(self, self.kernelexec_cells))


def _record_markdown(pandas: Any) -> None:
    _record_results(pandas.DataFrame, "to_markdown", lambda text, frame: short_forms.of_markdown(text, len(frame)))


def _record_frames(pandas: Any) -> None:
    def keep_columns(columns: list[list[str]], self: Any) -> None:
        self.kernelexec_columns = list(map(list, columns))

    formatter = importlib.import_module("pandas.io.formats.string").StringFormatter
    patching.observe(pandas.io.formats.format.DataFrameFormatter, "get_strcols", keep_columns)
    _record_results(formatter, "to_string", lambda _, self: short_forms.of_frame(self.fmt, self.fmt.kernelexec_columns))


def _record_info(pandas: Any) -> None:
    def note(_: None, self: Any) -> None:
        rows = [[number.strip(), *cells] for number, *cells in (self.headers, *self.strrows)]
        # The lines also have a rule under the headings.
        record("\n".join(self._lines[-len(rows) - 1 :]), short_forms.join(rows))

    patching.observe(pandas.io.formats.info._TableBuilderVerboseMixin, "add_body_lines", note)


def _show_whole_tables(pandas: Any) -> None:
    frame_repr, series_repr = pandas.DataFrame.__repr__, pandas.Series.__repr__
    registered = pandas._config.config._registered_options

    def render(to_text: Callable[[Any], str], table: Any, options: dict[str, Any]) -> str:
        """Renders a table with our display options, apart from those that the code has set."""
        names = {f"display.{name}": value for name, value in options.items()}
        ours = [(name, value) for name, value in names.items() if pandas.get_option(name) == registered[name].defval]
        with pandas.option_context(*itertools.chain(*ours)) if ours else contextlib.nullcontext():
            return to_text(table)

    def fit(to_text: Callable[[Any], str], table: Any, options: dict[str, Any]) -> str:
        for smaller in _SMALLER:
            options.update(smaller)
            text = render(to_text, table, options)
            if len(text) <= _PADDED_ROOM and len(_short_forms.get(text, text)) <= _ROOM:
                break
            _forget(text)
        return text

    @functools.wraps(frame_repr)
    def show_frame(frame: Any) -> str:
        return fit(frame_repr, frame, {"max_columns": _MOST_COLUMNS, "max_colwidth": None, "expand_frame_repr": False})

    @functools.wraps(series_repr)
    def show_series(series: Any) -> str:
        # With text for labels it is most likely a figure for each column, such as `dtypes` or `isna().sum()`.
        is_labelled = len(series) <= _MOST_LABELLED_ROWS and series.index.inferred_type == "string"
        return fit(series_repr, series, {"max_colwidth": None, **({"max_rows": len(series)} if is_labelled else {})})

    pandas.DataFrame.__repr__, pandas.Series.__repr__ = show_frame, show_series


def _adapt_polars(polars: Any) -> None:
    if hasattr(polars, "DataFrame"):
        for name, value in _POLARS_SETTINGS.items():
            os.environ.setdefault(name, value)
        _record_results(polars.DataFrame, "__str__", lambda text, frame: short_forms.of_polars(text, len(frame)))
