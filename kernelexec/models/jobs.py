"""What is known of a cell that was submitted as a job."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from kernelexec.models.base import Binary, Model
from kernelexec.models.events import ClearEvent, DisplayEvent, TextEvent
from kernelexec.models.results import ExecutionResult


class JobInfo(Model):
    id: str
    code: str
    """The beginning of the cell's code."""
    submitted: datetime
    finished: bool


class JobUpdate(Model):
    events: list[Annotated[TextEvent | DisplayEvent | ClearEvent, Field(discriminator="type")]]
    has_more: bool = False
    """Whether more events are ready than fit in one reply."""
    result: ExecutionResult | None = None
    """This is set once the cell has ended, and no more events follow these."""


class ToolCall(Model):
    """A cell calls a function in a client. The arguments are in the data-only form."""

    number: int
    """This counts the cell's calls, from 1."""
    tool: str
    arguments: Binary


class RaisedError(Model):
    """An exception, without its traceback."""

    name: Annotated[str, Field(pattern=r"^[^\x00]{1,200}$")]
    base: Annotated[str, Field(max_length=200)]
    """Its nearest built-in class."""
    message: str


class ToolAnswer(Model):
    """The result of a client's function in the data-only form, or the error that it raised."""

    number: int
    result: Binary = b""
    raised: RaisedError | None = None
