"""What `kernelexec run` runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceCell:
    code: str
    title: str = ""
    line: int | None = None
    """The line of the script at which the code starts."""


@dataclass(frozen=True)
class Program:
    cells: list[SourceCell]
    language: str
