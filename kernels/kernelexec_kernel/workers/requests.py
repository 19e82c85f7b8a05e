"""What every worker does alike when it serves a request."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from html.parser import HTMLParser

from kernelexec_kernel import processes
from kernelexec_kernel.text import shorten
from kernelexec_kernel.wire import Channel, Message, weight

MAX_DISPLAY_BYTES = 16 * 2**20
# A longer list would not fit in a message. `javascript/variables.cjs` has the same limits.
_MOST_VARIABLES, _MOST_LISTED_BYTES = 200_000, 48 * 2**20
_LONGEST_DISPLAYED_TEXT = 2**20
_ONLY_A_NAME = re.compile(r"<[\w.]+ (object|at 0x\w+)( at 0x\w+)?>|")
_NEEDS_A_BROWSER = (
    "A chart or picture in HTML could not be shown, since there is no browser here. Save it as an .html file in the "
    "working directory for the user, or draw it with Matplotlib to see it."
)
LONGEST_HTML = 4_000_000
_WIDEST_SPAN = 1000

_BLOCK = re.compile(
    r"article|blockquote|br|caption|d[dlt]|details|div|figcaption|h[1-6r]|li|[ou]l|p|pre|section|table|tr"
)
_UNSEEN = frozenset({"head", "script", "style", "svg", "template", "iframe"})
_GRAPHICS = frozenset({"canvas", "iframe", "img", "svg"})


def take_pipes(channel: Channel) -> None:
    """Makes the pipes that came with a request, if any, this process's stdout and stderr."""
    for standard in range(1, 1 + len(channel.descriptors)):
        pipe = channel.descriptors.popleft()
        if pipe == standard:  # A cell had closed it.
            os.set_inheritable(pipe, True)
        else:
            os.dup2(pipe, standard)
            os.close(pipe)


@contextlib.contextmanager
def environment(overrides: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of one call."""
    before = {name: os.environ[name] for name in overrides if name in os.environ}
    try:
        os.environ.update(overrides)
        yield
    finally:
        for name in overrides:
            os.environ.pop(name, None)
        os.environ.update(before)


def failure(name: str, value: str, traceback: str = "", exit_code: int = 1) -> Message:
    """Returns the fields of a reply that failed."""
    error = {"name": name, "value": value, "traceback": traceback or f"{name}: {value}"}
    return {"exit_code": exit_code, "error": error}


def command_failure(returncode: int) -> Message:
    code = processes.exit_code(returncode)
    return failure("CommandFailed", f"a shell command exited with code {code}", exit_code=code)


def listing(variables: list[Message]) -> Message:
    """Returns the fields of the reply that lists all variables, or a refusal if it cannot."""
    if len(variables) <= _MOST_VARIABLES and weight(variables) <= _MOST_LISTED_BYTES:
        return {"variables": variables}
    limit = f"{_MOST_VARIABLES:,} names and {_MOST_LISTED_BYTES >> 20} MB"
    return {"refusal": f"there are {len(variables):,} variables, and a list is limited to {limit}. Delete some first"}


def fit_display(data: Message, metadata: Message) -> Message:
    """Returns the fields of a display message, without the largest representations if the whole would be too large."""
    data, metadata = _with_readable_text(data, metadata)
    text = data.get("text/plain")
    truncated = isinstance(text, str) and len(text) > _LONGEST_DISPLAYED_TEXT
    kept = {**data, "text/plain": shorten(data["text/plain"], _LONGEST_DISPLAYED_TEXT)} if truncated else dict(data)
    sizes = {mime_type: weight(value) for mime_type, value in kept.items()}
    while sum(sizes.values()) > MAX_DISPLAY_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        del sizes[largest], kept[largest]
    dropped = [mime_type for mime_type in data if mime_type not in kept]
    return {"data": kept, "metadata": metadata, "dropped": dropped, "truncated": truncated}


def _with_readable_text(data: Message, metadata: Message) -> tuple[Message, Message]:
    """Gives a display that is only HTML its text, and a notice if there is more to it than text."""
    html = data.get("text/html")
    others = any(kind.startswith("image/") or kind in ("text/markdown", "application/json") for kind in data)
    if others or not isinstance(html, str) or not _ONLY_A_NAME.fullmatch(str(data.get("text/plain", ""))):
        return data, metadata
    text, has_graphics = _read_html(html)
    notices = {"kernelexec": {"notices": [_NEEDS_A_BROWSER]}} if has_graphics else {}
    return {**data, "text/plain": text}, {**metadata, **notices}


class _HtmlReader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.tags: set[str] = set()
        self._unseen = self._preformatted = self._tabs = 0
        self._in_cell = False
        self._row = self._column = 0
        self._spanned_until: dict[int, int] = {}
        """For each column, this is the first row that a cell from above does not cover."""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.tags.add(tag)
        self._unseen += tag in _UNSEEN
        self._preformatted += tag == "pre"
        self._row += tag == "tr"
        if tag in ("td", "th"):
            self._begin_cell(dict(attrs))
        elif _BLOCK.fullmatch(tag):
            self._break(tag)
            if tag == "li":
                self.parts.append("- ")

    def handle_endtag(self, tag: str) -> None:
        self._unseen -= tag in _UNSEEN and self._unseen > 0
        self._preformatted -= tag == "pre" and self._preformatted > 0
        if _BLOCK.fullmatch(tag):
            self._break(tag)

    def handle_data(self, data: str) -> None:
        if self._in_cell and not self._unseen:
            self.parts.append(re.sub(r"\s+", " ", data))
        elif not self._unseen:
            # No-break spaces outlast the trimming of lines, and so keep an indent.
            self.parts.append(data.replace(" ", "\xa0") if self._preformatted else re.sub(r"\s+", " ", data))

    def _begin_cell(self, attributes: dict[str, str | None]) -> None:
        while self._spanned_until.get(self._column, 0) > self._row:
            self._column += 1
        self.parts.append("\t" * (self._column - self._tabs))
        width, height = min(_span(attributes.get("colspan")), _WIDEST_SPAN), _span(attributes.get("rowspan"))
        if height > 1:
            self._spanned_until.update(dict.fromkeys(range(self._column, self._column + width), self._row + height))
        self._tabs, self._in_cell = self._column, True
        self._column += width

    def _break(self, tag: str) -> None:
        if tag in ("tr", "table"):
            self._tabs = self._column = 0
            self._in_cell = False
        if tag == "table":
            self._spanned_until.clear()
        self.parts.append(" " if self._in_cell else "\n")


def _span(text: str | None) -> int:
    return max(1, int(text)) if text and text.isdecimal() and len(text) < 10 else 1


def _read_html(html: str) -> tuple[str, bool]:
    """Returns the text, with tabs between a table's cells, and whether the page also draws something."""
    reader = _HtmlReader()
    reader.feed(html[:LONGEST_HTML])
    reader.close()
    lines = ("\t".join(cell.strip(" ") for cell in line.split("\t")) for line in "".join(reader.parts).split("\n"))
    text = "\n".join(line.rstrip() for line in lines if line.strip()).replace("\xa0", " ")
    if len(html) > LONGEST_HTML:
        text += f"\n[The HTML after {LONGEST_HTML:,} characters was not read]"
    is_drawn_by_script = "script" in reader.tags and not text
    return text, is_drawn_by_script or not _GRAPHICS.isdisjoint(reader.tags)
