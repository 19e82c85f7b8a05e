"""Reads in a result's notices what they admit to having lost."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kernelexec import ExecutionResult
from kernelexec.models.notices import Kind, Notice, notices_of

FAMILIES = ("python", "javascript", "bash", "sql")
FILES = ("text", "mapped", "database")
"""Cells write a file in each of these ways."""


@dataclass(frozen=True)
class Loss:
    subject: str
    """A family of languages, or one of `FILES`."""
    back_to: int | Literal["nothing", "anything"]
    """The cell after which it was as it is now."""


def losses(result: ExecutionResult) -> list[Loss]:
    return [loss for notice in notices_of(result) for loss in _read(notice)]


def has_notice(result: ExecutionResult, kind: Kind) -> bool:
    return kind in result.notice_kinds.values()


def _read(notice: Notice) -> list[Loss]:
    """Goes by a notice's kind, and takes from its text the languages and the cell that it names."""
    if notice.kind in ("lost", "not_saved"):
        cells = re.findall(r"\bcell (\d+)", notice.text)
        named = [each for each in FAMILIES if re.search(rf"\b{each}\b", notice.text)]
        if cells:
            return [Loss(each, int(cells[-1])) for each in named or ["python"]]
        return _gone(named) if notice.kind == "lost" else []
    if notice.kind == "restarted":
        return _gone(FAMILIES)
    # Harmless notices have this kind too.
    if notice.kind == "files" and "Could not restore" in notice.text:
        return [Loss(each, "anything") for each in FILES]
    return []


def _gone(families: Sequence[str]) -> list[Loss]:
    return [Loss(each, "nothing") for each in families]
