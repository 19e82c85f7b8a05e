"""Turns positions on a Matplotlib axis back into the numbers, dates or categories that they stand for."""

from __future__ import annotations

import datetime
import functools
import math
import re
from typing import Any

import numpy as np
from matplotlib import dates, ticker

from kernelexec_kernel.libraries.matplotlib import marks

MAX_TEXT = 200
MAX_TICKS = 50
_UNIT = re.compile(r"[(\[（]([^()\[\]（）]+)[)\]）]\s*$")


class UnsureError(Exception):
    """What was plotted cannot be told from what was drawn."""


def text(value: object) -> str | None:
    return str(value)[:MAX_TEXT] or None


def number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def numbers(values: Any) -> list[float | None]:
    return [each if math.isfinite(each) else None for each in np.asarray(values, float).tolist()]


def check_exact(given: Any) -> None:
    """Refuses whole numbers that a float would change."""
    if not all(map(marks.is_exact, given)):
        raise UnsureError


def is_time(value: Any) -> bool:
    kinds = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
    return isinstance(value, kinds) or type(value).__name__ == "Period"


def times(values: Any) -> list[Any]:
    """Returns dates in ISO 8601, with no time of day if none has one, and periods and durations as pandas has them."""
    texts = [_time(each) if is_time(each) and each == each else None for each in values]
    if all(each.endswith("T00:00:00") for each in texts if each):
        return [each and each.removesuffix("T00:00:00") for each in texts]
    return texts


def to_label(value: Any) -> str:
    if is_time(value):
        return str(times([value])[0])
    return f"{value:.15g}" if isinstance(value, float) else str(value)[:MAX_TEXT]


def _time(value: Any) -> str:
    if isinstance(value, np.datetime64):
        whole = value.astype("M8[s]")
        return str(whole) if whole == value else str(value).rstrip("0")
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (np.timedelta64, datetime.timedelta)):
        import pandas as pd

        return str(pd.Timedelta(value))
    return str(value).replace(" ", "T")


class Scale:
    def __init__(self, axis: Any) -> None:
        self._axis = axis
        self._ticks = np.asarray(axis.get_majorticklocs(), float)
        self._labels = [str(each)[:MAX_TEXT] for each in axis.get_major_formatter().format_ticks(self._ticks)]
        # Axes that share an axis need not all have been told what is on it.
        name = "x" if axis is axis.axes.xaxis else "y"
        shared = getattr(axis.axes, f"get_shared_{name}_axes")().get_siblings(axis.axes)
        siblings = [getattr(each, f"{name}axis") for each in shared]
        converters = [each.get_converter() if hasattr(each, "get_converter") else each.converter for each in siblings]
        kinds = " ".join(type(each).__name__ for each in converters)
        self.is_periodic = "PeriodConverter" in kinds
        self.is_time = self.is_periodic or "Date" in kinds
        self._frequency = next(filter(None, (getattr(each, "freq", None) for each in siblings)), None)
        self._units = next((each.units for each in (axis, *siblings) if each.units is not None), None)
        self._is_duration = "Timedelta" in type(axis.get_major_formatter()).__name__
        self.has_categories = bool(getattr(self._units, "_mapping", None))
        self._names = self._find_names()
        self.is_categorical = bool(self._names) and not self.is_time

    def describe(self) -> dict[str, Any]:
        low, high = sorted(self._axis.get_view_interval())
        margin = (high - low) * 1e-9
        shown = np.flatnonzero((self._ticks >= low - margin) & (self._ticks <= high + margin))
        shown = shown[:: math.ceil(len(shown) / MAX_TICKS) or 1]
        label = text(self._axis.get_label_text())
        unit = _UNIT.search(label or "")
        return {
            "label": label,
            "unit": unit[1] if unit else None,
            "scale": "datetime" if self.is_time else "categorical" if self.is_categorical else self._axis.get_scale(),
            "ticks": (self._times if self.is_time else numbers)(self._ticks[shown]),
            "tick_labels": [re.sub(r"\$\\mathdefault\{(.*)\}\$", r"\1", self._labels[index]) for index in shown],
        }

    def values(self, positions: Any, given: Any = (), *, is_scattered: bool = False) -> list[Any]:
        """`given` is what the positions were made from, if that is known. Scattered points may be beside their tick."""
        if any(map(is_time, given)):
            return [each if math.isfinite(place) else None for each, place in zip(times(given), positions)]
        if self.is_time:
            return self._times(positions)
        if self._is_duration:
            raise UnsureError
        check_exact(given)
        plain = numbers(self._nearest(positions) if is_scattered and self.has_categories else positions)
        if all(each is None or each in self._names for each in plain):
            return [each if each is None else self._names[each] for each in plain]
        return numbers(positions)

    def names(self, positions: Any) -> list[str | None]:
        """Returns the tick labels of one group's bars or boxes, which stand beside their tick if there are others."""
        nearest = self._nearest(positions)
        is_clear = len(set(nearest.tolist())) == len(set(positions.tolist()))
        return [self._names.get(each) for each in (nearest if is_clear else positions.round(9)).tolist()]

    def _nearest(self, positions: Any) -> Any:
        if not self._names:
            return positions
        ticks = np.array(sorted(self._names))
        nearest = ticks[np.searchsorted((ticks[1:] + ticks[:-1]) / 2, positions)]
        return np.where(abs(nearest - positions) <= 0.5, nearest, positions)

    def _find_names(self) -> dict[float, str]:
        if self.has_categories:
            mapping = getattr(self._units, "_mapping", {})
            return {float(position): str(name)[:MAX_TEXT] for name, position in mapping.items()}
        formatter = self._axis.get_major_formatter()
        # `set_ticklabels` makes one of these two. Any other formatter only rounds or dresses a number.
        is_listed = isinstance(formatter, ticker.FixedFormatter) or (
            isinstance(getattr(formatter, "func", None), functools.partial)
            and formatter.func.func.__name__ == "_format_with_dict"
        )
        if not (is_listed and isinstance(self._axis.get_major_locator(), ticker.FixedLocator)):
            return {}
        return {tick: label for tick, label in zip(self._ticks.tolist(), self._labels) if label}

    def _times(self, positions: Any) -> list[Any]:
        return times([self._moment(each) if math.isfinite(each) else None for each in positions])

    def _moment(self, position: float) -> Any:
        if self.is_periodic:
            import pandas as pd

            return pd.Period(ordinal=round(position), freq=self._frequency)
        zone = self._units if isinstance(self._units, datetime.tzinfo) else None
        moment = dates.num2date(position, zone or datetime.timezone.utc)  # type: ignore[no-untyped-call]
        return moment if zone else moment.replace(tzinfo=None)
