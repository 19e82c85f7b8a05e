"""Gives ipykernel's `sys.stdout` and `sys.stderr` what scripts expect of them."""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Any

_FLUSH_SECONDS = 0.02


def repair(session: Any) -> None:
    for descriptor, name in enumerate(("stdout", "stderr"), start=1):
        stream = getattr(sys, name)
        stream.buffer = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        stream.fileno = stream.buffer.fileno
        stream.flush_interval = _FLUSH_SECONDS
    stock_pack = session.pack

    def pack(content: Any) -> Any:
        try:
            return stock_pack(content)
        except UnicodeEncodeError:  # One lone surrogate would lose the whole message.
            return json.dumps(content, ensure_ascii=False, default=str).encode(errors="replace")

    session.pack = pack


def flush() -> None:
    """Sends printed text on its way, ahead of what a child process is about to write."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
