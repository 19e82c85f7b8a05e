"""Output as a reader sees it: free of terminal noise, and bounded.

Cleaned text holds no carriage return, except as its first character, where it means "replace the current line".
"""

from __future__ import annotations

import re
import unicodedata

from kernelexec_kernel.carriage_returns import ERASED, CarriageReturns

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])?|\x07")
_UNFINISHED_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|\][^\x07\x1b\n]*\x1b?|[ -/]*)\Z")
_ERASE_LINE = re.compile(r"\x1b\[[012]?K")
_LONGEST_ESCAPE = 2048
_LONGEST_EDITED_LINE = 1024
_OMISSION = "\n[... {:,} characters omitted ...]\n"


class TerminalCleaner:
    """Drops escape codes and collapses redrawn lines, in text that may be split anywhere."""

    def __init__(self) -> None:
        self._held = ""
        self._line = ""
        """This is the end of the unfinished line, which a backspace in later text may edit."""
        self._returns = CarriageReturns()
        self._held_return = ""

    @property
    def has_guessed(self) -> bool:
        """Says whether lines that could have been data were collapsed."""
        return self._returns.has_guessed

    def take_guess(self) -> bool:
        """Returns `has_guessed`, and clears it."""
        has_guessed, self._returns.has_guessed = self._returns.has_guessed, False
        return has_guessed

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if "\x1b" in text or "\x07" in text:
            unfinished = _UNFINISHED_ESCAPE.search(text, max(0, len(text) - _LONGEST_ESCAPE))
            if unfinished:
                text, self._held = text[: unfinished.start()], unfinished.group()
            text = _ESCAPE.sub(lambda code: ERASED if _ERASE_LINE.match(code[0]) else "", text)
        text, self._held_return = self._held_return + self._returns.feed(text).replace(ERASED, ""), ""
        cleaned = self._edit(text) if "\x08" in text else _collapse_redraws(text)
        if text.rstrip("\x08").endswith("\r"):
            # What it means depends on what follows: a line ending, or a redraw.
            self._held_return = "\r"
        recent = self._line + cleaned[-_LONGEST_EDITED_LINE:]
        self._line = recent[max(recent.rfind("\n"), recent.rfind("\r")) + 1 :][-_LONGEST_EDITED_LINE:]
        return cleaned

    def _edit(self, text: str) -> str:
        """Applies backspaces. One that reaches into earlier text redraws the line."""
        known = self._line if len(self._line) < _LONGEST_EDITED_LINE else ""
        kept, line_start, untouched = list(known), 0, len(known)
        returned = redrawn = False
        for character in text:
            if character == "\r":
                returned = True
            elif character == "\x08":
                if not returned and len(kept) > line_start:
                    kept.pop()
                    redrawn |= len(kept) < untouched
            else:
                if character == "\n":
                    line_start = len(kept) + 1
                elif returned:
                    del kept[line_start:]
                    redrawn |= not line_start
                kept.append(character)
                returned = False
        return "\r" + "".join(kept) if redrawn else "".join(kept[untouched:])


def _collapse_redraws(text: str) -> str:
    if "\r" not in text:
        return text
    lines = [line.rstrip("\r") for line in text.split("\n")]
    replaces_line = "\r" in lines[0]
    return "\r" * replaces_line + "\n".join(line.rpartition("\r")[2] for line in lines)


def clean(text: str) -> str:
    """Returns a whole text without terminal noise. Lines that could be data are kept."""
    cleaner = TerminalCleaner()
    cleaned = cleaner.feed(text + "\n")
    if cleaner.has_guessed:
        cleaned = TerminalCleaner().feed(re.sub(r"\r\n?", "\n", text + "\n"))
    return cleaned.lstrip("\r").removesuffix("\n")


def quote(name: str) -> str:
    """Returns a name as a literal. One that would be typed back as other characters has escapes."""
    return repr(name) if unicodedata.is_normalized("NFC", name) else ascii(name)


def ends(head: str, tail: str) -> tuple[str, str]:
    """Trims the two sides of a cut to whole lines, unless those are long. Part of a row reads as other values."""
    end, start = head.rfind("\n", len(head) // 2), tail.find("\n", 0, len(tail) // 2)
    return head if end < 0 else head[:end], tail[start + 1 :]


def shorten(text: str, limit: int) -> str:
    """Returns `text` in at most `limit` characters, with its middle cut out."""
    return BoundedText(limit, text).render()


class BoundedText:
    """Collects cleaned text. Past `limit` characters it keeps the head and the tail, and counts the rest."""

    def __init__(self, limit: int, text: str = "") -> None:
        self._limit = limit
        self._head = ""
        self._omitted = 0
        self._pieces: list[str] = []
        self._size = 0
        self._replaces_line = False
        self.add(text)

    def __bool__(self) -> bool:
        return bool(self._size or self._omitted or self._replaces_line)

    @property
    def truncated(self) -> bool:
        return self._omitted > 0 or self._size > self._limit

    def add(self, text: str) -> None:
        if text.startswith("\r"):
            self._drop_current_line()
            text = text[1:]
        if text:
            self._pieces.append(text)
            self._size += len(text)
            # Cutting only now and then keeps the cost linear.
            if self._size > 2 * self._limit:
                self._cut(self._limit // 2)

    def add_lines(self, text: str) -> None:
        """Adds `text` on lines of its own."""
        if text:
            mid_line = bool(self._pieces) and self._pieces[-1][-1:] not in ("", "\n")
            self.add("\n" * mid_line + text + "\n" * (not text.endswith("\n")))

    def extend(self, head: str, omitted: int, tail: str) -> None:
        """Adds the `parts()` of another."""
        self.add(head)
        if omitted:
            self._cut(0)
            self._omitted += omitted
        self.add(tail)

    def parts(self) -> tuple[str, int, str]:
        """Returns the head, how many characters were omitted after it, and the tail."""
        prefix = "\r" * self._replaces_line
        if not self.truncated:
            return prefix + "".join(self._pieces), 0, ""
        self._cut(self._limit // 2)
        return prefix + self._head, self._omitted, "".join(self._pieces)

    def render(self) -> str:
        head, omitted, tail = self.parts()
        head = head[self._replaces_line :]
        if not omitted:
            return head
        total = len(head) + omitted + len(tail)
        room = (self._limit - len(omission(total))) // 2
        if room < 0:
            return (head + "…" + tail)[: self._limit]
        head, tail = ends(head[:room], tail[max(0, len(tail) - room) :])
        return head + omission(total - len(head) - len(tail)) + tail

    def _cut(self, tail_size: int) -> None:
        text = "".join(self._pieces)
        if not self._omitted:
            self._head, text = text[: self._limit // 2], text[self._limit // 2 :]
        tail = text[max(0, len(text) - tail_size) :]
        self._omitted += len(text) - len(tail)
        self._pieces, self._size = [tail], len(tail)

    def _drop_current_line(self) -> None:
        while self._pieces:
            earlier, newline, line = self._pieces.pop().rpartition("\n")
            self._size -= len(line)
            if newline:
                self._pieces.append(earlier + newline)
                return
        if not self._omitted:
            self._replaces_line = True


def omission(characters: int) -> str:
    """Returns the line that stands in for text that was cut."""
    return _OMISSION.format(characters)
