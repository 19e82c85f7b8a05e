"""Makes pandas print every column of a table, and records the short form of each for the model."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

from kernelexec_kernel.libraries.pandas import cells
from kernelexec_kernel.workers.python import short_forms
from kernelexec_kernel.workers.python.compat import patching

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


def _record_series(pandas: Any) -> None:
    def keep_cells(padded: list[str], self: Any) -> None:
        self.kernelexec_cells = list(padded)

    formatter = pandas.io.formats.format.SeriesFormatter
    patching.observe(formatter, "_get_formatted_values", keep_cells)
    short_forms.record_results(formatter, "to_string", lambda _, self: cells.of_series(self, self.kernelexec_cells))


def _record_markdown(pandas: Any) -> None:
    short_forms.record_results(pandas.DataFrame, "to_markdown", lambda text, frame: cells.of_markdown(text, len(frame)))


def _record_frames(pandas: Any) -> None:
    def keep_columns(columns: list[list[str]], self: Any) -> None:
        self.kernelexec_columns = list(map(list, columns))

    formatter = importlib.import_module("pandas.io.formats.string").StringFormatter
    patching.observe(pandas.io.formats.format.DataFrameFormatter, "get_strcols", keep_columns)
    short_forms.record_results(
        formatter, "to_string", lambda _, self: cells.of_frame(self.fmt, self.fmt.kernelexec_columns)
    )


def _record_info(pandas: Any) -> None:
    def note(_: None, self: Any) -> None:
        rows = [[number.strip(), *rest] for number, *rest in (self.headers, *self.strrows)]
        # The lines also have a rule under the headings.
        short_forms.record("\n".join(self._lines[-len(rows) - 1 :]), short_forms.join(rows))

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
            if len(text) <= _PADDED_ROOM and len(short_forms.as_read(text)) <= _ROOM:
                break
            short_forms.forget(text)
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


PATCHES: list[patching.Patch] = [_record_frames, _record_series, _record_info, _record_markdown, _show_whole_tables]
