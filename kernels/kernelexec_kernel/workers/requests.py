"""What every worker does alike when it serves a request."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

from kernelexec_kernel.text import shorten
from kernelexec_kernel.wire import Channel, Message, weight
from kernelexec_kernel.workers import html_text

MAX_DISPLAY_BYTES = 16 * 2**20
_LONGEST_DISPLAYED_TEXT = 2**20
_ONLY_A_NAME = re.compile(r"<[\w.]+ (object|at 0x\w+)( at 0x\w+)?>|")
_NEEDS_A_BROWSER = (
    "A chart or picture in HTML could not be shown, since there is no browser here. Save it as an .html file in the "
    "working directory for the user, or draw it with Matplotlib to see it."
)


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
    """The fields of a reply that failed."""
    error = {"name": name, "value": value, "traceback": traceback or f"{name}: {value}"}
    return {"exit_code": exit_code, "error": error}


def fit_display(data: Message, metadata: Message) -> Message:
    """The fields of a display message, without the largest representations if the whole would be too large."""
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
    text, has_graphics = html_text.read(html)
    notices = {"kernelexec": {"notices": [_NEEDS_A_BROWSER]}} if has_graphics else {}
    return {**data, "text/plain": text}, {**metadata, **notices}
