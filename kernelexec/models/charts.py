"""A chart as data, for a model that cannot see images."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, FiniteFloat, model_validator

from kernelexec.models.base import Model

MAX_SUMMARY = 2000
_LISTED = 12

Value: TypeAlias = FiniteFloat | str | None
Values = Annotated[list[Value], Field(fail_fast=True)]


class Axis(Model):
    """One axis of a chart."""

    label: str | None = None
    """The axis's title."""
    unit: str | None = None
    """What the label ends with in brackets, as in `Time (s)`."""
    scale: str = "linear"
    """`datetime`, `categorical`, or Matplotlib's name, such as `linear` or `log`."""
    ticks: list[FiniteFloat | str] = Field(default_factory=list, fail_fast=True)
    """The values at which it has ticks."""
    tick_labels: list[str] = Field(default_factory=list, fail_fast=True)
    """The text at the ticks."""


class Series(Model):
    """A line or a set of points."""

    type: Literal["line", "scatter"]
    """Whether the points are joined."""
    label: str | None = None
    """Its name in the legend."""
    x: Values = Field(min_length=1)
    """Each point's x: a number, a category, a date in ISO 8601, a period or a duration, or None if it is missing."""
    y: Values
    """Each point's y, likewise."""
    length: int
    """How many points were plotted. `x` and `y` hold fewer if the series was thinned."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.x) != len(self.y):
            raise ValueError("x and y differ in length")
        return self

    @property
    def points(self) -> list[tuple[Value, Value]]:
        """Returns the pairs of x and y."""
        return list(zip(self.x, self.y, strict=True))


class Bar(Model):
    """One bar of a bar chart, or one bin of a histogram."""

    label: str
    """Its category, or its bin as text."""
    group: str | None = None
    """The name of its set of bars in the legend."""
    value: FiniteFloat | None
    """The bar's own length, also when it is stacked."""
    start: Value = None
    """The lower edge of a histogram's bin."""
    end: Value = None
    """The upper edge of a histogram's bin."""


class Slice(Model):
    """One slice of a pie chart."""

    label: str | None = None
    """Its name."""
    value: FiniteFloat | None = None
    """The number that it stands for, where that is known."""
    angle: FiniteFloat
    """Its angle in degrees."""
    radius: FiniteFloat
    """Its outer radius."""


class Box(Model):
    """One box of a box plot."""

    label: str
    """Its category."""
    group: str | None = None
    """The name of its set of boxes."""
    min: FiniteFloat | None
    """The end of the lower whisker."""
    first_quartile: FiniteFloat | None
    """The lower edge of the box."""
    median: FiniteFloat | None
    """The line in the box."""
    third_quartile: FiniteFloat | None
    """The upper edge of the box."""
    max: FiniteFloat | None
    """The end of the upper whisker."""
    outliers: list[FiniteFloat] = Field(default_factory=list, fail_fast=True)
    """The points beyond the whiskers."""


class Chart(Model):
    """A chart as data."""

    type: Literal["line", "scatter", "bar", "histogram", "pie", "box", "subplots", "unknown"]
    """The main content: a bar chart with a line over it has both `bars` and `series`."""
    title: str | None = None
    """The chart's title."""
    x_axis: Axis | None = None
    """The horizontal axis, if there is one."""
    y_axis: Axis | None = None
    """The vertical axis, if there is one."""
    horizontal: bool = False
    """Whether bars and boxes have their labels on the y axis."""
    series: list[Series] = Field(default_factory=list, fail_fast=True)
    """The lines and sets of points."""
    bars: list[Bar] = Field(default_factory=list, fail_fast=True)
    """The bars, or a histogram's bins."""
    slices: list[Slice] = Field(default_factory=list, fail_fast=True)
    """A pie's slices."""
    boxes: list[Box] = Field(default_factory=list, fail_fast=True)
    """A box plot's boxes."""
    subplots: list["Chart"] = Field(default_factory=list, fail_fast=True)
    """The charts of a figure that has several."""
    truncated: bool = False
    """Whether data was thinned or left out."""

    def summary(self) -> str:
        """Returns the chart in at most 2,000 characters."""
        return self._summary(MAX_SUMMARY)

    def _summary(self, room: int) -> str:
        heading = self._heading()
        share = max(120, (room - len(heading)) // max(1, len(self.subplots)) - 3)
        parts = (f"- {each._summary(share)}" for each in self.subplots)
        text = "\n".join([heading, *(f"  {line}" for line in self._contents()), *parts])
        return text if len(text) <= room else text[: room - 3] + "..."

    def _heading(self) -> str:
        kinds = {"subplots": f"figure of {len(self.subplots)} charts", "unknown": "chart", "histogram": "histogram"}
        parts = [kinds.get(self.type, f"{self.type} chart") + (f' "{self.title}"' if self.title else "")]
        for name, axis in (("x", self.x_axis), ("y", self.y_axis)):
            if axis and (axis.label or axis.scale == "log"):
                scale = " (log scale)" if axis.scale == "log" else ""
                parts.append(f"{name}: {axis.label or 'unlabelled'}{scale}")
        return "; ".join(parts) + (" (some data is left out)" if self.truncated else "")

    def _contents(self) -> Iterator[str]:
        groups: dict[str | None, list[tuple[Value, Value]]] = {}
        for bar in self.bars:
            groups.setdefault(bar.group, []).append((bar.label, bar.value))
        for group, pairs in groups.items():
            yield f"{group or 'bars'}: {_listing(pairs)}"
        for series in self.series:
            yield f"{series.label or series.type} ({series.length} points): {_listing(series.points)}"
        if self.slices:
            shares = (
                f"{each.label or 'unlabelled'}: {_show(each.value)} ({each.angle / 360:.1%})" for each in self.slices
            )
            yield ", ".join(shares)
        for box in self.boxes:
            name = f"{box.label}, {box.group}" if box.group not in (None, box.label) else box.label
            yield (
                f"{name}: median {_show(box.median)}, quartiles {_show(box.first_quartile)} to "
                f"{_show(box.third_quartile)}, whiskers {_show(box.min)} to {_show(box.max)}"
                + (f", outliers from {_show(min(box.outliers))} to {_show(max(box.outliers))}" if box.outliers else "")
            )


def _listing(pairs: Sequence[tuple[Value, Value]]) -> str:
    """Lists all of a few pairs, or the extremes and an even sample of many."""
    if len(pairs) <= 2 * _LISTED:
        return ", ".join(f"{_show(x)}: {_show(y)}" for x, y in pairs)
    sample = "sample " + _listing([pairs[step * (len(pairs) - 1) // (_LISTED - 1)] for step in range(_LISTED)])
    numeric = sorted(((y, x) for x, y in pairs if isinstance(y, float)), key=lambda pair: pair[0])
    if not numeric:
        return sample
    (low, low_at), (high, high_at) = numeric[0], numeric[-1]
    return f"lowest {_show(low)} at {_show(low_at)}, highest {_show(high)} at {_show(high_at)}; {sample}"


def _show(value: Value) -> str:
    if isinstance(value, float):
        if float(short := f"{value:.12g}") == value:  # Such as a sum of money, whose last digits count.
            return short
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    return "missing" if value is None else value
