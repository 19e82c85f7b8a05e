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
from kernelexec_kernel.workers.python.saving.losses import FATAL

_MOST_ATTEMPTS = 10
# Their values may be on a device, or behind threads, that a child does not have.
_NEED_THIS_PROCESS = ("jax", "tensorflow", "torch", "cupy")


def is_possible() -> bool:
    return sys.platform == "linux" and not any(name in sys.modules for name in _NEED_THIS_PROCESS)


def run(write: Callable[[], Message], path: str, unsaved: dict[str, str], patience: float) -> Message:
    """Each variable that ends a child joins `unsaved`, which `write` then leaves out."""
    for _ in range(_MOST_ATTEMPTS):
        answer, was_killed = _answer_of_child(write, path, patience)
        if answer.endswith(b"\n"):
            return dict(json.loads(answer))
        culprit, _ = _progress(path)
        if was_killed:  # That is no fault of the variable's.
            return {"refusal": f"the process that was saving `{culprit}` was killed, most likely for lack of memory"}
        if not culprit or culprit in unsaved:
            break
        unsaved[culprit] = FATAL
    return {"refusal": "the process that was saving the variables crashed or hung"}


def _answer_of_child(write: Callable[[], Message], path: str, patience: float) -> tuple[bytes, bool]:
    """Returns what the child wrote, and whether something else killed it."""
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
                    line = answer.readline()
                    return line, not line and _was_killed(child)
            return b"", False
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _was_killed(child: int) -> bool:
    with contextlib.suppress(ChildProcessError):  # A cell may have children reaped automatically.
        ending = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        return bool(ending and ending.si_code == os.CLD_KILLED and ending.si_status == signal.SIGKILL)
    return False


def _progress(path: str) -> tuple[str, int]:
    """Returns the variable that is being saved, and when the saver last gave a sign of life."""
    with open(path + ".at", encoding="utf-8", errors="replace") as marker:
        return marker.read(), os.fstat(marker.fileno()).st_mtime_ns
