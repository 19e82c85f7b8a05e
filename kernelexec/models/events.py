"""What `Session.stream` yields while a cell runs. The last event is always the result."""

from typing import Literal

from kernelexec.models.base import Model
from kernelexec.models.displays import Display
from kernelexec.models.results import ExecutionResult


class TextEvent(Model):
    """Printed text. A leading carriage return redraws the current line, as on a terminal."""

    type: Literal["stdout", "stderr"]
    """The stream that it was printed to."""
    text: str
    """The text, which need not be whole lines."""


class DisplayEvent(Model):
    """The cell has shown a rich output, such as a chart or a table."""

    type: Literal["display"] = "display"
    """Which kind of event this is."""
    display: Display
    """What was shown."""
    update: bool = False
    """Whether it replaces the earlier display with the same `display_id`."""


class ClearEvent(Model):
    """The cell called `clear_output`."""

    type: Literal["clear"] = "clear"
    """Which kind of event this is."""
    wait: bool = False
    """Whether the old output stays until there is new output."""


class ResultEvent(Model):
    """The cell has ended. This is always the last event."""

    type: Literal["result"] = "result"
    """Which kind of event this is."""
    result: ExecutionResult
    """All that the cell did."""


Event = TextEvent | DisplayEvent | ClearEvent | ResultEvent
