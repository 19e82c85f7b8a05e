"""A table's form for the model: a line for each row, and a tab between cells.

What a cell prints stays aligned, for people. The host swaps in the short form when it writes the model's text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from kernelexec_kernel.workers.python.compat import patching

MAX_RECORDED_TABLES, MAX_RECORDED_CHARACTERS = 100, 200_000

# A cell with a space at either end, also inside quotes of its own. So one pair of quotes can always be taken off again.
_SPACED = re.compile(r"(?<![^\t\n])(?='*[^\S\t\n]|[^\t\n]*[^\S\t\n]'*(?![^\t\n]))[^\t\n]+")

_short_forms: dict[str, str] = {}
_recorded = 0


def take() -> list[tuple[str, str]]:
    """Returns each table that was turned into text since the last call, with its short form."""
    global _short_forms, _recorded
    taken, _short_forms, _recorded = _short_forms, {}, 0
    return list(taken.items())[-MAX_RECORDED_TABLES:]


def record(text: str, short: str | None) -> None:
    """Notes that `short` says the same as the table `text`."""
    global _recorded
    if not short or short != short.strip("\n"):  # An empty row at either end would pass for a blank line.
        return
    if text in _short_forms:
        if _short_forms[text] != short:  # Padding has made two tables look the same.
            _short_forms[text] = text
    elif (len(short) < len(text) or _SPACED.search(short)) and _recorded + len(text) <= MAX_RECORDED_CHARACTERS:
        _short_forms[text] = short
        _recorded += len(text)


def forget(text: str) -> None:
    global _recorded
    if _short_forms.pop(text, None) is not None:
        _recorded -= len(text)


def record_results(owner: Any, method: str, shorten: Callable[[str, Any], str | None]) -> None:
    """Records the text that a method returns.

    `shorten` gets that text and the method's object, and returns None if it cannot be sure where the cells are.
    """

    def note(text: object, self: Any, *_: Any, **__: Any) -> None:
        if isinstance(text, str) and len(text) <= MAX_RECORDED_CHARACTERS:
            record(text, shorten(text, self))

    patching.observe(owner, method, note)


def as_read(text: str) -> str:
    """Returns a table as the model will read it."""
    return _short_forms.get(text, text)


def join(rows: Iterable[Iterable[str]]) -> str:
    """Puts quotes around a cell that begins or ends with a space, which would not be seen."""
    return _SPACED.sub(r"'\g<0>'", "\n".join("\t".join(map(escaped, row)) for row in rows))


def escaped(text: str) -> str:
    # This is several times as fast as `translate`.
    return text.replace("\t", "\\t").replace("\n", "\\n").replace("\r", "\\r")
