"""Facts about what a cell did to its data without printing it. They go out with the cell's reply, each only once."""

from __future__ import annotations

import sys
import traceback
from typing import Literal

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import tracebacks

Kind = Literal["values_lost", "rows_multiplied", "rows_unmatched", "rows_ungrouped", "ambiguous_dates", "blank_picture"]

_MOST = 12
_MOST_OF_A_LINE = 5
_MOST_REMEMBERED = 10_000
_LONGEST_TEXT = 400
_LONGEST_EXAMPLE = 40

_pending: dict[tuple[Kind, object], dict[str, tuple[str, int]]] = {}
"""By kind and line of code, and then by text, this has each finding's subject and count."""
_said: set[str] = set()


def add(kind: Kind, text: str, count: int, subject: str = "") -> None:
    """Reports a finding. Of those that a loop makes about one `subject`, such as a column, the first is given."""
    text = text[:_LONGEST_TEXT]
    if text not in _said and len(found := _pending.setdefault((kind, _line()), {})) < _MOST_REMEMBERED:
        found[text] = subject or text, int(count)


def take(*, has_failed: bool = False) -> list[Message]:
    """Returns the cell's findings. A failed cell's are given again when its code is put right."""
    taken: dict[str, Message] = {}
    while _pending and len(taken) < _MOST:
        kind, _ = key = next(iter(_pending))
        found = _pending.pop(key)
        firsts: dict[str, tuple[str, int]] = {}
        for text, (subject, count) in found.items():
            if len(firsts) < _MOST_OF_A_LINE:
                firsts.setdefault(subject, (text, count))
        for index, (text, count) in enumerate(firsts.values(), 1):
            more = len(found) - len(firsts) if index == len(firsts) else 0
            rest = f" Likewise {more:,} more time{'s' if more > 1 else ''}." if more else ""
            taken.setdefault(text, {"kind": kind, "text": text + rest, "count": count})
        if not has_failed:
            _said.update(found)
    _pending.clear()
    if len(_said) > _MOST_REMEMBERED:
        _said.clear()
    return list(taken.values())


def example(value: object) -> str:
    """Returns a value as a finding shows it: short, and with text in quotes."""
    text = repr(str(value)) if isinstance(value, str) else str(value)
    return text if len(text) <= _LONGEST_EXAMPLE else text[: _LONGEST_EXAMPLE - 1] + "…"


def _line() -> object:
    frames = traceback.walk_stack(sys._getframe())
    return next(((each.f_code, line) for each, line in frames if tracebacks.is_users(each.f_code.co_filename)), None)
