"""Turns positions on a Matplotlib axis back into the numbers, dates or categories that they stand for."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from matplotlib import dates, ticker

from kernelexec_kernel.workers.python.charts import marks

MAX_TEXT = 200
MAX_TICKS = 50
_UNIT = re.compile(r"[(\[（]([^()\[\]（）]+)[)\]）]\s*$")


def text(value: object) -> str | None:
    return str(value)[:MAX_TEXT] or None


def number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def numbers(values: Any) -> list[float | None]:
    return [each if math.isfinite(each) else None for each in np.asarray(values, float).tolist()]


class Scale:
    def __init__(self, axis: Any) -> None:
        self._axis = axis
        self._ticks = np.asarray(axis.get_majorticklocs(), float)
        self._labels = [str(each)[:MAX_TEXT] for each in axis.get_major_formatter().format_ticks(self._ticks)]
        converter = type(axis.get_converter() if hasattr(axis, "get_converter") else axis.converter).__name__
        self._frequency = None
        if converter == "PeriodConverter":
            self._frequency = getattr(axis, "freq", None) or getattr(axis.axes, "freq", None)
        self._is_time = "Date" in converter or self._frequency is not None
        self._index = marks.read(axis).get("names", ())
        self._names = self._find_names()
        self.is_categorical = bool(self._names) and not self._is_time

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
            "scale": "datetime" if self._is_time else "categorical" if self.is_categorical else self._axis.get_scale(),
            "ticks": (self._times if self._is_time else numbers)(self._ticks[shown]),
            "tick_labels": [re.sub(r"\$\\mathdefault\{(.*)\}\$", r"\1", self._labels[index]) for index in shown],
        }

    def values(self, positions: Any) -> list[Any]:
        if self._is_time:
            return self._times(np.asarray(positions, float))
        plain = numbers(positions)
        return [each if each is None else self._name(each) or each for each in plain] if self._names else plain

    def labels(self, positions: Any) -> list[str]:
        """Returns the labels of bars or boxes, which stand beside their category's tick when they are grouped."""
        places = np.asarray(positions, float)
        if self._names:
            ticks = np.array(sorted(self._names))
            nearest = ticks[np.searchsorted((ticks[1:] + ticks[:-1]) / 2, places)]
            places = np.where(abs(nearest - places) <= 0.5, nearest, places)
        return [
            self._name(place) or (f"{value:.10g}" if isinstance(value, float) else str(value))
            for place, value in zip(places.tolist(), self.values(places))
        ]

    def _name(self, position: float) -> str | None:
        if position.is_integer() and 0 <= position < len(self._index):
            return text(self._index[int(position)])
        return self._names.get(position)

    def _find_names(self) -> dict[float, str]:
        if categories := getattr(self._axis.units, "_mapping", None):
            return {float(position): str(name)[:MAX_TEXT] for name, position in categories.items()}
        is_labelled_by_hand = isinstance(self._axis.get_major_locator(), ticker.FixedLocator) and isinstance(
            self._axis.get_major_formatter(), (ticker.FixedFormatter, ticker.FuncFormatter)
        )
        if not is_labelled_by_hand:
            return {}
        return {tick: label for tick, label in zip(self._ticks.tolist(), self._labels) if label}

    def _times(self, positions: Any) -> list[Any]:
        known = np.isfinite(positions)
        positions = np.where(known, positions, 0)
        if self._frequency is not None:
            import pandas as pd

            periods = pd.arrays.PeriodArray(positions.round().astype("int64"), dtype=pd.PeriodDtype(self._frequency))
            moments = np.asarray(periods.to_timestamp(), "datetime64[ms]")
        else:
            epoch = np.array(dates.get_epoch(), "datetime64[ms]")  # type: ignore[no-untyped-call]
            moments = epoch + (positions * 86_400_000).round().astype("timedelta64[ms]")
        unit: Any = next(unit for unit in ("D", "s", "ms") if (moments.astype(f"M8[{unit}]") == moments).all())
        return [each if ok else None for each, ok in zip(np.datetime_as_string(moments, unit).tolist(), known)]
