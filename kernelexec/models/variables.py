"""Descriptions of a session's variables."""

from typing import Literal

from kernelexec.models.base import Model


class VariableInfo(Model):
    """A variable's name, the name of its type, and a short summary of its value."""

    name: str
    type: str
    summary: str


class VariableChange(VariableInfo):
    """A variable that a cell created, modified or deleted."""

    change: Literal["created", "modified", "deleted"]
