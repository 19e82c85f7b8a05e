"""Well-formed pictures and messages, from which several targets make their seeds."""

import base64
import io
from typing import Any

import PIL.Image

from kernelexec_kernel.wire import Message


def picture(kind: str, mode: str = "RGB", **options: Any) -> bytes:
    content = io.BytesIO()
    PIL.Image.new(mode, (5, 3)).save(content, kind, **options)
    return content.getvalue()


PNG = base64.b64encode(picture("PNG")).decode()
_BOX = {"label": "b", "min": 0, "first_quartile": 1, "median": 2, "third_quartile": 3, "max": 4, "outliers": [9]}
CHART = {
    "type": "subplots",
    "title": "Sales",
    "subplots": [
        {
            "type": "line",
            "x_axis": {"label": "Time (s)", "scale": "log", "ticks": [1.0]},
            "series": [{"type": "line", "x": list(range(26)), "y": [None, *range(25)], "length": 26}],
            "bars": [{"label": "a", "value": 1.5}],
            "slices": [{"angle": 90, "radius": 1}],
            "boxes": [_BOX],
        }
    ],
}
ERROR = {"name": "KeyboardInterrupt", "value": "", "traceback": "Traceback\n\x1b[31mKeyboardInterrupt\x1b[0m"}
CHANGE = {"name": "x", "change": "created", "type": "int", "summary": "1"}


def _stream(name: str, text: str, omitted: int = 0, tail: str = "") -> Message:
    return {"type": "stream", "name": name, "text": text, "omitted": omitted, "tail": tail}


CONVERSATIONS: list[list[Message]] = [
    [{"type": "spawned", "pid": 7}, {"type": "failed", "reason": 'a "quoted" \\ reason \ud83d é'}],
    [_stream("stdout", "one\n10%"), _stream("stdout", "\rdone", 900, "end"), _stream("stderr", "!"), {"type": "reply"}],
    [
        {"type": "display", "data": {"text/plain": "<a.B object>", "application/json": [1.5]}, "display_id": "d"},
        {"type": "display", "data": {"text/markdown": "*new*"}, "display_id": "d", "update": True, "dropped": ["x"]},
        {"type": "clear", "wait": True},
        {"type": "display", "data": {"text/plain": "2"}, "is_result": True, "truncated": False},
        {"type": "reply", "started": True, "changed": [CHANGE], "notices": ["Mind this."]},
    ],
    [
        {"type": "display", "data": {"image/png": PNG}, "metadata": {"kernelexec": {"chart": CHART, "notices": ["n"]}}},
        {"type": "reply", "chart_files": ["a.png"]},
    ],
    [{"type": "call", "number": 1, "tool": "t", "file": "f"}, {"type": "reply", "exit_code": 3, "error": ERROR}],
    [{"type": "missed", "snapshot": 2}, {"type": "reply", "died": 139}],
    [{"type": "reply", "refusal": "No."}],
]
