"""The text of an HTML display, for a reader that has no browser."""

from __future__ import annotations

import re
from html.parser import HTMLParser

LONGEST_HTML = 4_000_000

_BLOCK = re.compile(
    r"article|blockquote|br|caption|d[dlt]|details|div|figcaption|h[1-6r]|li|[ou]l|p|pre|section|table|tr"
)
_UNSEEN = frozenset({"head", "script", "style", "svg", "template", "iframe"})
_GRAPHICS = frozenset({"canvas", "iframe", "img", "svg"})


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.tags: set[str] = set()
        self._unseen = self._preformatted = self._cells = 0
        self._in_cell = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.tags.add(tag)
        self._unseen += tag in _UNSEEN
        self._preformatted += tag == "pre"
        if tag in ("td", "th"):
            self.parts.append("\t" * self._cells)
            span = dict(attrs).get("colspan") or ""
            self._cells, self._in_cell = min(int(span), 1000) if span.isdecimal() else 1, True
        elif _BLOCK.fullmatch(tag):
            self._break(tag)
            self.parts.append("- " * (tag == "li"))

    def handle_endtag(self, tag: str) -> None:
        self._unseen -= tag in _UNSEEN and self._unseen > 0
        self._preformatted -= tag == "pre" and self._preformatted > 0
        if _BLOCK.fullmatch(tag):
            self._break(tag)

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            # No-break spaces outlast the trimming of lines, and so keep an indent.
            self.parts.append(data.replace(" ", "\xa0") if self._preformatted else re.sub(r"\s+", " ", data))

    def _break(self, tag: str) -> None:
        if tag in ("tr", "table"):
            self._cells, self._in_cell = 0, False
        self.parts.append(" " if self._in_cell else "\n")


def read(html: str) -> tuple[str, bool]:
    """Returns the text, with tabs between a table's cells, and whether the page also draws something."""
    reader = _Reader()
    reader.feed(html[:LONGEST_HTML])
    reader.close()
    lines = ("\t".join(cell.strip(" ") for cell in line.split("\t")) for line in "".join(reader.parts).split("\n"))
    text = "\n".join(line.rstrip() for line in lines if line.strip()).replace("\xa0", " ")
    if len(html) > LONGEST_HTML:
        text += f"\n[The HTML after {LONGEST_HTML:,} characters was not read]"
    is_drawn_by_script = "script" in reader.tags and not text
    return text, is_drawn_by_script or not _GRAPHICS.isdisjoint(reader.tags)
