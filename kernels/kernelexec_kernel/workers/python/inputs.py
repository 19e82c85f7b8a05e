"""What `%history` and `In` read."""

from __future__ import annotations

import fnmatch
from typing import Any

from IPython.core.history import HistoryManager


class Inputs(HistoryManager):
    """Keeps each cell under its own number, and answers from memory what IPython would ask of its database.

    The place of a cell that was taken back, or was in another language, stays empty.
    """

    is_replaying = False
    """During a rerun, a cell takes the place of its earlier self and leaves the later ones."""

    def store_inputs(self, line_num: int, source: str, source_raw: str | None = None) -> None:
        lists = self.input_hist_parsed, self.input_hist_raw
        later: list[list[str]] = [cells[line_num + 1 :] if self.is_replaying else [] for cells in lists]
        for cells in lists:
            cells[line_num:] = [""] * (line_num - len(cells))
        super().store_inputs(line_num, source, source_raw)
        for cells, rest in zip(lists, later):
            cells += rest

    def get_range(
        self, session: int = 0, start: int = 1, stop: int | None = None, raw: bool = True, output: bool = False
    ) -> list[Any]:
        found = super().get_range(0, start, stop, raw, output) if session in (0, self.session_number) else ()
        return [each for each in found if self.input_hist_raw[each[1]]]

    def get_tail(
        self, n: int | None = 10, raw: bool = True, output: bool = False, include_latest: bool = False
    ) -> list[Any]:
        return _last(self.get_range(stop=None if include_latest else -1, raw=raw, output=output), n)

    def search(
        self,
        pattern: str = "*",
        raw: bool = True,
        search_raw: bool = True,
        output: bool = False,
        n: int | None = None,
        unique: bool = False,
    ) -> list[Any]:
        sources = self.input_hist_raw if search_raw else self.input_hist_parsed
        cells = self.get_range(stop=-1, raw=raw, output=output)  # The running cell would always match.
        found = [each for each in cells if fnmatch.fnmatchcase(sources[each[1]], pattern)]
        return _last(sorted({sources[each[1]]: each for each in found}.values()) if unique else found, n)


def _last(cells: list[Any], count: int | None) -> list[Any]:
    return cells if count is None else cells[max(0, len(cells) - count) :]
