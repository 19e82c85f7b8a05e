"""Dates whose day and month may have changed places."""

from __future__ import annotations

import re
from typing import Any

import pandas as pd

from kernelexec_kernel.libraries import damage
from kernelexec_kernel.workers.python import findings
from kernelexec_kernel.workers.python.findings import example

_YEAR_LAST = re.compile(r"\s*(\d\d?)([/.-])(\d\d?)\2(?:\d\d){1,2}(?!\d)")
_YEAR_FIRST = re.compile(r"\s*\d{4}([/.-])(\d\d?)\1(\d\d?)(?!\d)")
_SAMPLE = 1000
_MOST_READ_WHOLE = 200_000


def as_series(values: Any, name: object = None) -> Any:
    if isinstance(values, pd.Series):
        return values
    # With no type, pandas would spend time on turning an array of objects into one of text.
    return pd.Series(values, name=name, dtype=object if getattr(values, "dtype", None) == "O" else None, copy=False)


def check(source: Any, result: Any, *, is_each_alone: bool) -> None:
    """Checks dates that were read with no word on their order. `is_each_alone` means that no one format was used."""
    if source.dtype.kind not in "OU" or result.dtype.kind != "M":
        return
    if not (is_each_alone and len(source) <= _MOST_READ_WHOLE):
        unsure, day_first, month_first = _sort(source.array[:: len(source) // _SAMPLE + 1].tolist())
        if not (unsure or day_first) or (month_first and not day_first):
            return
        if day_first and not is_each_alone and unsure and not _was_month_first(source, result, unsure[0]):
            return
    counts = source.value_counts(sort=False)
    counts = counts[counts.to_numpy() > 0]
    unsure, day_first, month_first = _sort(counts.index.tolist())
    if not unsure or (month_first and not day_first) or not (read := _was_month_first(source, result, unsure[0])):
        return
    count = int(counts[counts.index.isin(unsure)].sum())
    doubt = f"but {example(day_first[0])} has the day first" if day_first else "and none shows that this is right"
    text = f"{count:,} of {len(source):,} dates were read month first, such as {example(unsure[0])} as {read}, {doubt}."
    _add(source, f"{text} Pass dayfirst= or format=.", count)


def check_year_first(source: Any, result: Any) -> None:
    """Checks dates that were read with `dayfirst=True`, which pandas applies to 2025-02-01 too."""
    if source.dtype.kind not in "OU" or result.dtype.kind != "M":
        return
    step = len(source) // _SAMPLE + 1
    for text, date in zip(source.array[::step].tolist(), _dates(result)[::step]):
        found = _YEAR_FIRST.match(text) if isinstance(text, str) else None
        if found and found[2] != found[3] and (date.day, date.month) == (int(found[2]), int(found[3])):
            dates = _dates(result)
            count = int((dates.notna() & (dates.day != dates.month) & source.str.match(_YEAR_FIRST.pattern)).sum())
            swap = f"{count:,} of {len(source):,} dates, such as {example(text)} as {date:%-d %B}"
            _add(source, f"dayfirst=True read the day before the month in {swap}. Pass format=.", count)
            return


def _sort(values: list[Any]) -> tuple[list[str], list[str], list[str]]:
    """Returns the texts that can be read either way, those that start with a day, and those that start with a month."""
    unsure, day_first, month_first = [], [], []
    for text in values:
        if isinstance(text, str) and (found := _YEAR_LAST.match(text)):
            first, second = int(found[1]), int(found[3])
            if 0 < first <= 12 and 0 < second <= 12 and first != second:
                unsure.append(text)
            elif second <= 12 < first <= 31:
                day_first.append(text)
            elif first <= 12 < second <= 31:
                month_first.append(text)
    return unsure, day_first, month_first


def _was_month_first(source: Any, result: Any, text: str) -> str:
    """Returns the date that a text became, in words, if its first number was taken for the month."""
    head = source.iloc[: _SAMPLE * 10]
    is_text = head.isin([text]) if head.isin([text]).any() else source.isin([text])
    date = _dates(result)[is_text.argmax()]
    return f"{date:%-d %B}" if date.month == int(re.findall(r"\d+", text)[0]) else ""


def _dates(result: Any) -> Any:
    return pd.DatetimeIndex(result, copy=False)


def _add(source: Any, text: str, count: int) -> None:
    about = damage.about(source.name)
    findings.add("ambiguous_dates", about + text, count, about or "dates")
