"""Saves in a child process, so that a variable which crashes the saver cannot end a worker that has no snapshot."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import sys
from collections.abc import Callable

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import forking

FATAL = "saving it crashed or hung the kernel"

_MOST_ATTEMPTS = 10
# Their values may be on a device, or behind threads, that a child does not have.
_NEED_THIS_PROCESS = ("jax", "tensorflow", "torch", "cupy")


def is_possible() -> bool:
    return sys.platform == "linux" and not any(name in sys.modules for name in _NEED_THIS_PROCESS)


def run(write: Callable[[], Message], path: str, unsaved: dict[str, str], patience: float) -> Message:
    """Each variable that ends a child joins `unsaved`, which `write` then leaves out."""
    for _ in range(_MOST_ATTEMPTS):
        with contextlib.suppress(ValueError):
            return dict(json.loads(_answer_of_child(write, path, patience)))
        culprit, _size = _progress(path)
        if not culprit or culprit in unsaved:
            break
        unsaved[culprit] = FATAL
    return {"refusal": "the process that was saving the variables crashed or hung"}


def _answer_of_child(write: Callable[[], Message], path: str, patience: float) -> bytes:
    reader, writer = os.pipe()
    with open(reader, "rb") as answer, open(writer, "wb") as sending:
        child = forking.fork()
        if child == 0:
            try:
                sending.write(json.dumps(write()).encode() + b"\n")
                sending.flush()
            finally:
                os._exit(0)
        try:
            sending.close()
            poller, seen = select.poll(), None
            poller.register(answer, select.POLLIN)
            while seen != (seen := _progress(path)):
                if poller.poll(patience * 1000):
                    return answer.readline()
            return b""
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _progress(path: str) -> tuple[str, int]:
    """The variable that is being saved, and the bytes written so far."""
    with open(path + ".at", encoding="utf-8", errors="replace") as marker:
        return marker.read(), os.path.getsize(path) if os.path.exists(path) else 0
