"""`sys.stdin`, `sys.stdout` and `sys.stderr` for cells."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from typing import Any, NoReturn

from kernelexec_kernel.workers.python import attribution
from kernelexec_kernel.workers.python.link import link

_BACKGROUND_CHUNK = 2**20


class _DescriptorWriter(io.FileIO):
    """An unbuffered stream, with which Python, C and child processes stay in order and a crash loses nothing."""

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if link.connected and not attribution.in_running_cell():
            for start in range(0, len(view), _BACKGROUND_CHUNK):
                text = str(view[start : start + _BACKGROUND_CHUNK], "utf-8", "replace")
                link.send({"type": "stream", "name": "background", "text": text})
            return len(view)
        written = 0
        while written < len(view):
            written += os.write(self.fileno(), view[written:])
        return written

    def close(self) -> None:
        """Leaves the stream open for later cells. A discarded wrapper around `sys.stdout.buffer` would close it."""


class _Output(io.TextIOWrapper):
    def close(self) -> None:
        """Leaves the stream open for later cells."""

    def detach(self) -> Any:
        return self.buffer


class _NoInput(io.TextIOWrapper):
    def read(self, size: int | None = -1) -> NoReturn:
        raise EOFError("there is no standard input here, so put the value in the code")

    readline = read

    def close(self) -> None:
        """Leaves the stream open for later cells."""


def flush() -> None:
    """Flushes the streams, for a cell that has put a buffer of its own in front of them."""
    for name in ("stdout", "stderr"):
        with contextlib.suppress(Exception):
            getattr(sys, name).flush()


class StandardStreams:
    def __init__(self) -> None:
        self._streams: dict[str, io.TextIOWrapper] = {
            "stdin": _NoInput(io.FileIO(0, closefd=False), "utf-8"),
            "stdout": _Output(_DescriptorWriter(1, "w", closefd=False), "utf-8", "replace", write_through=True),
            "stderr": _Output(_DescriptorWriter(2, "w", closefd=False), "utf-8", "replace", write_through=True),
        }
        for name, stream in self._streams.items():
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)

    def restore(self) -> None:
        """Undoes a cell's redirection, which would otherwise silence every later cell."""
        flush()
        for name, stream in self._streams.items():
            setattr(sys, name, stream)
            if stream.writable():
                with contextlib.suppress(OSError):
                    if (stream.encoding, stream.errors, stream.write_through) != ("utf-8", "replace", True):
                        stream.reconfigure(encoding="utf-8", errors="replace", write_through=True)
                    os.set_blocking(stream.fileno(), True)
