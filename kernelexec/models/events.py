"""What `Session.stream` yields while a cell runs. The last event is always the result."""

from typing import Literal

from kernelexec.models.base import Model
from kernelexec.models.displays import Display
from kernelexec.models.results import ExecutionResult


class TextEvent(Model):
    """Printed text. A leading carriage return redraws the current line, as on a terminal."""

    type: Literal["stdout", "stderr"]
    text: str


class DisplayEvent(Model):
    """The cell has shown a rich output, such as a chart or a table."""

    type: Literal["display"] = "display"
    display: Display
    update: bool = False
    """This is true if the display replaces the earlier one with the same `display_id`."""


class ClearEvent(Model):
    """The cell called `clear_output`."""

    type: Literal["clear"] = "clear"
    wait: bool = False
    """If this is true, the old output stays until there is new output."""


class ResultEvent(Model):
    """The cell has ended. This is always the last event."""

    type: Literal["result"] = "result"
    result: ExecutionResult


Event = TextEvent | DisplayEvent | ClearEvent | ResultEvent
