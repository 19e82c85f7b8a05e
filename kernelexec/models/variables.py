"""Descriptions of a session's variables."""

from typing import Literal

from kernelexec.models.base import Model


class VariableInfo(Model):
    name: str
    type: str
    summary: str


class VariableChange(VariableInfo):
    """A variable that a cell created, modified or deleted."""

    change: Literal["created", "modified", "deleted"]
