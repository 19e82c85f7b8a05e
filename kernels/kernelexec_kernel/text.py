"""Output as a reader sees it: free of terminal noise, and bounded.

Cleaned text holds no carriage return, except as its first character, where it means "replace the current line".
"""

from __future__ import annotations

import re

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])?|\x07")
_UNFINISHED_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|\][^\x07\x1b\n]*\x1b?|[ -/]*)\Z")
_LONGEST_ESCAPE = 2048
_LONGEST_EDITED_LINE = 1024
_OMISSION = "\n[... {:,} characters omitted ...]\n"


class TerminalCleaner:
    """Drops escape codes and collapses redrawn lines, in text that may be split anywhere."""

    def __init__(self) -> None:
        self._held = ""
        self._line = ""
        """This is the end of the unfinished line, which a backspace in later text may edit."""

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if "\x1b" in text or "\x07" in text:
            unfinished = _UNFINISHED_ESCAPE.search(text, max(0, len(text) - _LONGEST_ESCAPE))
            if unfinished:
                text, self._held = text[: unfinished.start()], unfinished.group()
            text = _ESCAPE.sub("", text)
        cleaned = self._edit(text) if "\x08" in text else _collapse_redraws(text)
        if text.rstrip("\x08").endswith("\r"):
            # What it means depends on what follows: a line ending, or a redraw.
            self._held = "\r" + self._held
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
    """Returns text without terminal noise."""
    return TerminalCleaner().feed(text).lstrip("\r")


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
        head, tail = head[:room], tail[max(0, len(tail) - room) :]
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
