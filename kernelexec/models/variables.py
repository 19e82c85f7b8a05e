"""Descriptions of a session's variables."""

from typing import Literal

from kernelexec.models.base import Model


class VariableInfo(Model):
    """One of a session's variables."""

    name: str
    """The variable's name."""
    type: str
    """The name of its type."""
    summary: str
    """A short account of its value, which may be empty."""


class VariableChange(VariableInfo):
    """A variable that a cell created, modified or deleted."""

    change: Literal["created", "modified", "deleted"]
    """What the cell did to it."""


class CodeLine(Model):
    """A statement of a cell."""

    cell: int
    code: str
    """This is empty if only the cell is known."""


class Origin(Model):
    """Where a variable's value came from, as far as that is known."""

    name: str
    is_from_host: bool = False
    made: CodeLine | None = None
    changed: CodeLine | None = None
