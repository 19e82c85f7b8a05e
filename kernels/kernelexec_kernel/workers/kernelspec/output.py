"""From a Jupyter kernel's output messages to the front's."""

from __future__ import annotations

import os

from kernelexec_kernel.wire import Channel, Message, weight
from kernelexec_kernel.workers.requests import MAX_DISPLAY_BYTES, fit_display

_CHUNK = 2**20
_DISPLAYS = ("display_data", "update_display_data", "execute_result")


class Output:
    def __init__(self, front: Channel) -> None:
        self._front = front

    def forward(self, kind: str, content: Message) -> None:
        """Passes on a message of the running request."""
        if kind == "stream":
            # Through the pipe that the kernel's children write to, which keeps this text behind theirs.
            _write(2 if content.get("name") == "stderr" else 1, content.get("text", ""))
        elif kind == "clear_output":
            self._send_in_order({"type": "clear", "wait": bool(content.get("wait"))})
        elif kind in _DISPLAYS:
            display_id = (content.get("transient") or {}).get("display_id")
            metadata = content.get("metadata") or {}
            self._send_in_order(
                {
                    "type": "display",
                    **fit_display(content.get("data") or {}, metadata if weight(metadata) <= MAX_DISPLAY_BYTES else {}),
                    "is_result": kind == "execute_result",
                    "update": kind == "update_display_data",
                    "display_id": str(display_id) if display_id else None,
                }
            )

    def forward_background(self, kind: str, content: Message) -> None:
        """Passes on the text of a message that belongs to no running request."""
        text = ""
        if kind == "stream":
            text = content.get("text", "")
        elif kind in _DISPLAYS and "text/plain" in (content.get("data") or {}):
            text = f"{content['data']['text/plain']}\n"
        for start in range(0, len(text), _CHUNK):
            self._front.send({"type": "stream", "name": "background", "text": text[start : start + _CHUNK]})

    def _send_in_order(self, message: Message) -> None:
        """Waits until the front has passed `message` on, so that text written next cannot overtake it."""
        self._front.send({**message, "ack": True})
        self._front.receive()


def _write(descriptor: int, text: str) -> None:
    data = memoryview(text.encode(errors="replace"))
    while data:
        data = data[os.write(descriptor, data[:_CHUNK]) :]
