"""Output as a reader sees it: free of terminal noise, and bounded.

Cleaned text holds no carriage return, except as its first character, where it means "replace the current line".
"""

from __future__ import annotations

import re
import unicodedata

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])?|\x07")
_UNFINISHED_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|\][^\x07\x1b\n]*\x1b?|[ -/]*)\Z")
_TOKEN = re.compile(r"[^\r\n\x08]+|\x08+|[\r\n]")
_GAUGE = re.compile(r"\d ?%|(?<![\d/])\d+(?: ?/ ?| of )\d+(?![\d/])")
_TQDM_CLOCK = re.compile(r"\[\d\d?:[\d:]+(?:<[\d:?]+)?, +[\d.?]+ ?\w*/\w")
_LONGEST_ESCAPE = 2048
_LONGEST_EDITED_LINE = 1024
_OMISSION = "\n[... {:,} characters omitted ...]\n"


class TerminalCleaner:
    """Drops escape codes and collapses redrawn lines, in text that may be split anywhere.

    A carriage return redraws a line that begins with one, or with a gauge such as `10%` or `3/8`. Any other ends a
    line of data. Since data can look like that too, whatever is overwritten is reported, but for tqdm's own bar.
    """

    def __init__(self) -> None:
        self.has_guessed = False
        """This says whether text that could have been data was overwritten."""
        self._held = ""
        self._line = ""
        """This is the start of the unfinished line, which later text may edit."""
        self._redraws: bool | None = None
        """This is what a carriage return does until the next line feed. The first one decides."""
        self._returns = 0
        """This counts the carriage returns that no text has followed yet."""

    def take_guess(self) -> bool:
        """Returns `has_guessed`, and clears it."""
        has_guessed, self.has_guessed = self.has_guessed, False
        return has_guessed

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if "\x1b" in text or "\x07" in text:
            unfinished = _UNFINISHED_ESCAPE.search(text, max(0, len(text) - _LONGEST_ESCAPE))
            if unfinished:
                text, self._held = text[: unfinished.start()], unfinished.group()
            text = _ESCAPE.sub("", text)
        text = text.replace("\r\n", "\n")
        if self._returns or "\r" in text or "\x08" in text:
            return self._edit(text)
        _, newline, last = text.rpartition("\n")
        if newline:
            self._line, self._redraws = "", None
        self._line = (self._line + last)[:_LONGEST_EDITED_LINE]
        return text

    def _edit(self, text: str) -> str:
        lines = [""]
        for token in _TOKEN.findall(text):
            shown = self._take(token)
            if shown.startswith("\r"):
                lines[-1] = shown if len(lines) == 1 else shown[1:]
            else:
                more, *later = shown.split("\n")
                lines[-1] += more
                lines += later
        return "\n".join(lines)

    def _take(self, token: str) -> str:
        """Returns the cleaned text for one line break, a run of backspaces, or a run of other characters."""
        if token == "\r":
            return self._return()
        if token[0] == "\x08":
            return self._erase(len(token))
        returns, self._returns = self._returns, 0
        if token == "\n":
            has_ended = returns and not self._redraws
            self._line, self._redraws = "", None
            return "" if has_ended else "\n"
        if returns and self._redraws:
            self._overwrite(token)
            return "\r" + token
        self._line = (self._line + token)[:_LONGEST_EDITED_LINE]
        return "\n" * (returns - 1) + token  # Each further carriage return has ended an empty line.

    def _return(self) -> str:
        self._returns += 1
        if self._redraws is None:
            self._redraws = not self._line.strip() or bool(_GAUGE.search(self._line))
        if _TQDM_CLOCK.search(self._line):
            self._redraws = True
        if self._redraws or self._returns > 1:
            return ""
        self._line = ""
        return "\n"

    def _erase(self, count: int) -> str:
        if self._returns or not 0 < len(self._line) < _LONGEST_EDITED_LINE:
            return ""
        self._overwrite(self._line[:-count])
        return "\r" + self._line

    def _overwrite(self, line: str) -> None:
        if self._line.strip() and not _TQDM_CLOCK.search(self._line):
            self.has_guessed = True
        self._line = line[:_LONGEST_EDITED_LINE]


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
            lines = text.removesuffix("\n") + "\n"
            self.add("\n" + lines if mid_line else lines)

    def extend(self, head: str, omitted: int, tail: str) -> None:
        """Adds the `parts()` of another."""
        self.add(head)
        if omitted:
            self._cut(0)
            self._omitted += omitted
        self.add(tail)

    def parts(self) -> tuple[str, int, str]:
        """Returns the head, how many characters were omitted after it, and the tail."""
        prefix = "\r" if self._replaces_line else ""
        if not self.truncated:
            return prefix + "".join(self._pieces), 0, ""
        self._cut(self._limit // 2)
        return prefix + self._head, self._omitted, "".join(self._pieces)

    def render(self) -> str:
        head, omitted, tail = self.parts()
        head = head.removeprefix("\r")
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
