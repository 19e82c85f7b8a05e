"""Tells a carriage return that redraws a progress display from one that ends a line of data.

The first two pieces of a line decide for the rest of it, up to the next line feed.
"""

from __future__ import annotations

import re

ERASED = "\x07"
"""This stands for an escape code that erases the line."""

_LONGEST_FRAME = 1024
_BREAK = re.compile(r"[\r\n]")
_NOT_LETTERS = re.compile(r"[\W\d_]+")
_ALPHANUMERIC = re.compile(r"[^\W_]")
_NUMBER = re.compile(r"\d+")
_FIELDS = re.compile(r"[^\s\d][,;]\S|\S[,;][^\s\d]|\t")
_DRAWN = re.compile(r"[▀-▟━╸⠀-⣿]|%\s?[|\[]|[\[|][=#]+[>\s.-]*[\]|]|(?:it|B)/s\b|s/it\b")
_GAUGE = re.compile(r"\d ?%|(?<![\d/])\d+(?: ?/ ?| of )\d+(?![\d/])")
_STATUS = re.compile(
    r"\W*(?:(?:progress|step|epoch|iter|iteration|batch|frame|processed)\b|\w+ing\b.*(?:\.\.\.|…)"
    r"|(?:process|(?:down|up)?load|train|writ|sav|copy|runn|work|wait|fitt|comput|fetch|scann)ing\b)",
    re.IGNORECASE,
)
_COUNTED = re.compile(r"\W*(?:step|epoch|iter|iteration|batch):? +\d", re.IGNORECASE)
_ACTIVITY = re.compile(r"[A-Za-z]{3,}ing ")
_SPINNER = "|/-\\. "
_UNDER_WAY = re.compile(r"\d|\Bing\b")


class CarriageReturns:
    """Turns those that end lines into line feeds, in text that may be split anywhere."""

    def __init__(self) -> None:
        self.has_guessed = False
        """This says whether text that could have been data was left to be overwritten."""
        self._begin_line()

    def _begin_line(self) -> None:
        self._redraws: bool | None = None
        self._first = ""
        self._second: str | None = None
        self._gap = 0
        """This counts the carriage returns between the two."""
        self._began_with_return = self._is_joined = self._after_return = False

    def feed(self, text: str) -> str:
        start, newline, rest = text.partition("\n")
        if not newline:
            return self._feed_line(text)
        middle, newline, end = rest.rpartition("\n")
        settled = self._feed_line(start + "\n")
        middle = (middle + newline).replace("\r\n", "\n")
        if "\r" in middle:
            middle = "".join(self._feed_line(line + "\n") for line in middle.split("\n")[:-1])
        return settled + middle + self._feed_line(end)

    def _feed_line(self, text: str) -> str:
        """Takes text that has a line feed only at its end, if at all."""
        settled, position = [], 0
        while self._redraws is None and (found := _BREAK.search(text, position)):
            settled.append(self._take(text[position : found.start()], is_whole=True))
            if self._redraws is not None or found[0] == "\n":
                position = found.start()
                break
            position = found.end()
            if not self._first:
                self._began_with_return = True
            else:
                self._second = ""
                self._gap += 1
        rest = text[position:]
        if self._redraws is None and rest != "\n":
            settled.append(self._take(rest, is_whole=False))
        else:
            settled.append(self._end_lines(rest) if self._redraws is False else rest)
        if text.endswith("\n"):
            self._begin_line()
        return "".join(settled)

    def _end_lines(self, text: str) -> str:
        if self._after_return:
            text = text.removeprefix("\n")
        if text:
            self._after_return = text.endswith("\r")
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def _take(self, text: str, *, is_whole: bool) -> str:
        """Takes more of the first or the second piece."""
        if self._second is None:
            self._first = (self._first + text)[:_LONGEST_FRAME]
            return text
        first = self._first
        second = self._second = self._second + text
        if not second or not (text or is_whole):
            return ""
        if len(first) >= _LONGEST_FRAME:
            self._redraws = False
            return "\n" * self._gap + second
        redraws, is_sure = self._judge(first, second[:_LONGEST_FRAME])
        if not is_whole and len(second) < _LONGEST_FRAME:
            # More may come, and the line can still be redrawn. Until then, nothing that may be data is hidden.
            self._is_joined = True
            return f"\r{second}" if redraws and is_sure else f"\r{first}␍{second}"
        self.has_guessed |= redraws and not is_sure
        # A bar that follows other text leaves that text, and is itself redrawn.
        self._redraws = redraws or _is_bar(second[:_LONGEST_FRAME])
        if redraws:
            return f"\r{second}"
        rest = "\n" * self._gap + second
        return f"\r{first}{rest}" if self._is_joined else rest

    def _judge(self, first: str, second: str) -> tuple[bool, bool]:
        """Returns whether the second piece replaces the first, and whether that is beyond doubt."""
        if ERASED in first + second or "\x08" in first + second or _DRAWN.search(first) or first.isspace():
            return True, True
        if second.isspace():
            return len(second) >= len(first.rstrip()), len(second) > 1 or not first.strip().isalnum()
        if not _ALPHANUMERIC.search(first):  # A spinner turns. A `{` or a `---` begins a file.
            return not _ALPHANUMERIC.search(second), True
        if _is_display(first) and _is_next_status(first, second):
            return True, True
        if _FIELDS.search(first) and not (self._began_with_return and _NUMBER.search(first)):
            return False, True
        label, next_label = (_letters(_NUMBER.split(each, maxsplit=1)[0]) for each in (first, second))
        if _GAUGE.search(first) and (label == next_label or not label) and not _falls(first, second):
            # A column of shares or of fractions may rise too.
            return True, self._began_with_return or (bool(label) and "%" not in first)
        if first != second and first.strip(_SPINNER) == second.strip(_SPINNER) and _letters(first):
            return True, True
        if activity := _ACTIVITY.match(first):
            is_alike = second.startswith(activity[0])
        elif _letters(first):
            is_alike = _letters(first) == _letters(second) and bool(_NUMBER.search(first))
        else:
            is_alike = first.strip().isdecimal() and second.strip() == str(int(first.strip()) + 1)
        return is_alike or self._began_with_return, is_alike and self._began_with_return


def _is_bar(text: str) -> bool:
    return bool(_DRAWN.search(text) or (_is_display(text) and _GAUGE.search(text)))


def _is_display(text: str) -> bool:
    if _COUNTED.match(text):
        return True
    # "Epoch 1" and "Loading..." are displays. "epoch loss" may head a table, and "Reading,3" is a row.
    return bool(_STATUS.match(text) and _UNDER_WAY.search(text) and not _FIELDS.search(text))


def _is_next_status(first: str, second: str) -> bool:
    """A row such as "Training set 80" begins as a status does, but the next row has other words."""
    return first.rstrip().endswith(("...", "…")) or bool(_GAUGE.search(first)) or _letters(first) == _letters(second)


def _falls(first: str, second: str) -> bool:
    before, after = _NUMBER.search(first), _NUMBER.search(second)
    return bool(before and after and int(after[0]) < int(before[0]))


def _letters(text: str) -> str:
    return _NOT_LETTERS.sub("", text)
