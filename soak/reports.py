"""Reads in a result's notices what they admit to having lost."""

import re
from dataclasses import dataclass
from typing import Literal

FAMILIES = ("python", "javascript", "bash", "sql")
FILES = ("text", "mapped", "database")
"""Cells write a file in each of these ways."""
ROLLED_BACK = "rolled back to before this cell"


@dataclass(frozen=True)
class Loss:
    subject: str
    """A family of languages, or one of `FILES`."""
    back_to: int | Literal["nothing", "anything"]
    """The cell after which it was as it is now."""


def losses(notices: list[str]) -> list[Loss]:
    return [loss for notice in notices for loss in _read(notice)]


def _read(notice: str) -> list[Loss]:
    cell = re.search(r"as they were (?:saved )?after cell (\d+)", notice)
    if named := re.search(r"a fresh (\w+) kernel|Its (\w+) variables came back", notice):
        return [Loss(named[1] or named[2], int(cell[1]) if cell else "nothing")]
    if cell:
        return [Loss("python", int(cell[1]))]
    if named := re.search(r"[Tt]he state of (\w+(?:, \w+)*)", notice):
        return [Loss(each, "nothing") for each in named[1].split(", ")]
    if "The session was restarted" in notice:
        return [Loss(each, "nothing") for each in FAMILIES]
    return [Loss(each, "anything") for each in FILES] if "Could not restore" in notice else []
