"""A cell's output as it arrives, within bounds that hold whatever the kernel sends."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelexec.kernel import images, messages
from kernelexec.models import ClearEvent, Display, DisplayEvent, Event, Image, TextEvent
from kernelexec.models.notices import Kind, Notice, of_kind
from kernelexec_kernel.text import BoundedText, clean, omission, shorten
from kernelexec_kernel.wire import weight

MAX_DISPLAYS = 200
MAX_DISPLAY_BYTES = 64 * 2**20
# Events wait in memory for a slow reader. Progress bars and animations can produce them without end.
_MAX_EVENT_BYTES = 128 * 2**20
_BYTES_PER_EVENT = 500
_NO_MORE_EVENTS = "\n[This cell has streamed all that it may. Later output is only in its result.]\n"
_PLACEHOLDER = re.compile(r"<[\w.]+ (object|at 0x\w+)( at 0x\w+)?>")


@dataclass
class _KeptDisplay:
    display: Display
    image: Image | None
    text: str
    size: int


class Transcript:
    """Collects one cell's output, and passes it on as events."""

    def __init__(self, max_output: int, on_event: Callable[[Event], None] | None) -> None:
        self.stdout = BoundedText(max_output)
        self.stderr = BoundedText(max_output)
        self.truncated = False
        self.notices: dict[Notice, None] = {}
        self._max_output = max_output
        self._on_event = on_event
        self._event_bytes = 0
        self._pieces: list[BoundedText | _KeptDisplay] = []
        self._display_count = 0
        self._display_bytes = 0
        self._clear_before_next = False

    @property
    def displays(self) -> list[Display]:
        return [piece.display for piece in self._pieces if isinstance(piece, _KeptDisplay)]

    @property
    def images(self) -> list[Image]:
        return [piece.image for piece in self._pieces if isinstance(piece, _KeptDisplay) and piece.image]

    def note(self, kind: Kind, *texts: str) -> None:
        self.notices.update(dict.fromkeys(of_kind(kind, texts)))

    def in_order(self) -> list[str | Display]:
        return [piece.display if isinstance(piece, _KeptDisplay) else piece.render() for piece in self._pieces]

    def output(self) -> BoundedText:
        output = BoundedText(self._max_output)
        for piece in self._pieces:
            if isinstance(piece, _KeptDisplay):
                output.add_lines(piece.text)
            else:
                output.extend(*piece.parts())
        return output

    def receive(self, message: messages.Output) -> None:
        if isinstance(message, messages.Clear):
            self._clear_before_next = message.wait
            if not message.wait:
                self._clear()
            self._emit(ClearEvent(wait=message.wait), 0)
        elif isinstance(message, messages.Stream):
            self._print(message)
        elif isinstance(message, messages.Shown):
            self._show(message)

    def _print(self, message: messages.Stream) -> None:
        parts = (message.text, message.omitted, message.tail)
        if message.name == "stdout":
            self._begin_output()
            self.stdout.extend(*parts)
            self._text_piece().extend(*parts)
        else:
            self.stderr.extend(*parts)
        if message.has_guessed:
            self.note("output", messages.OVERWRITTEN)
        if self._on_event:
            text = message.text + (omission(message.omitted) if message.omitted else "") + message.tail
            self._emit(TextEvent(type="stdout" if message.name == "stdout" else "stderr", text=text), len(text))

    def _show(self, message: messages.Shown) -> None:
        shown = self._prepare(message)
        if message.update and message.display_id is None:
            return
        if message.update:
            for index, piece in enumerate(self._pieces):
                same = isinstance(piece, _KeptDisplay) and piece.display.display_id == message.display_id
                if isinstance(piece, _KeptDisplay) and same and self._reserve(shown.size - piece.size):
                    self._pieces[index] = shown
        else:
            self._begin_output()
            # The last expression's value is worth a place even after a flood of displays.
            if self._display_count < MAX_DISPLAYS + message.is_result and self._reserve(shown.size):
                self._display_count += 1
                self._pieces.append(shown)
            else:
                self._text_piece().add_lines(shown.text)
                self.truncated = True
                limits = f"{MAX_DISPLAYS} displays and {MAX_DISPLAY_BYTES >> 20} MB"
                self.note("output", f"A cell returns at most {limits}; of the rest only the text was kept.")
                return
        self._emit(DisplayEvent(display=shown.display, update=message.update), shown.size)

    def _prepare(self, message: messages.Shown) -> _KeptDisplay:
        data: dict[str, Any] = dict(message.data)
        plain = data.get("text/plain")
        if isinstance(plain, str):
            plain = clean(plain)
            self.truncated |= message.truncated or len(plain) > self._max_output
            data["text/plain"] = shorten(plain, self._max_output)
        if message.dropped:
            self.truncated = True
            self.note("output", "A display was too large or too deeply nested to return in all of its formats.")
        self.note("display", *images.notices(message.metadata))
        image = images.from_display(data, message.metadata)
        metadata = images.without_extras(message.metadata)
        display = Display(data=data, metadata=metadata, is_result=message.is_result, display_id=message.display_id)
        size = sum(len(kind) + weight(value) for kind, value in data.items()) + weight(message.metadata)
        # A value that a library has drawn as a picture keeps its text. A chart's text is only its name or a summary.
        is_value = message.is_result and not str(plain).startswith("<") and "kernelexec" not in message.metadata
        return _KeptDisplay(display, image, readable_text(data) if is_value or not image else "", size)

    def _reserve(self, size: int) -> bool:
        fits = self._display_bytes + size <= MAX_DISPLAY_BYTES
        if fits:
            self._display_bytes += size
        return fits

    def _text_piece(self) -> BoundedText:
        if not self._pieces or isinstance(self._pieces[-1], _KeptDisplay):
            self._pieces.append(BoundedText(self._max_output))
        piece = self._pieces[-1]
        assert isinstance(piece, BoundedText)
        return piece

    def _begin_output(self) -> None:
        if self._clear_before_next:
            self._clear_before_next = False
            self._clear()

    def _clear(self) -> None:
        self._pieces.clear()
        self._display_count = self._display_bytes = 0

    def _emit(self, event: Event, size: int) -> None:
        if not self._on_event or self._event_bytes > _MAX_EVENT_BYTES:
            return
        self._event_bytes += size + _BYTES_PER_EVENT
        self._on_event(
            event if self._event_bytes <= _MAX_EVENT_BYTES else TextEvent(type="stderr", text=_NO_MORE_EVENTS)
        )


def readable_text(data: dict[str, Any]) -> str:
    """Returns the plain text, unless that only names an object whose content is readable in another form."""
    plain = data.get("text/plain")
    if isinstance(plain, str) and not _PLACEHOLDER.fullmatch(plain):
        return plain
    if "application/json" in data:
        return json.dumps(data["application/json"], ensure_ascii=False)
    candidates = (data.get("text/markdown"), data.get("text/latex"), plain)
    return clean(next((text for text in candidates if isinstance(text, str)), ""))
