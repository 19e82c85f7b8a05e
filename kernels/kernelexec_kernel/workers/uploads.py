"""Says what it takes to read some files, and is then ended. No language's worker pays for its imports or its faults."""

from __future__ import annotations

import contextlib
import mmap
import os
import resource
import signal
import sys
import time

from kernelexec_kernel.documents import tables
from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.wire import Channel, Message

# These are processor seconds, so that a busy machine says as much as an idle one.
_SECONDS_FOR_EACH, _SECONDS_FOR_ALL = 1.0, 2.0
_MOST_BYTES = 64 * 2**20
_LONGEST_TEXT = 1000


class _OutOfTime(BaseException):
    """Passes through the libraries' own handlers."""


def main(channel: Channel, settings: Message, argument: str) -> None:
    sys.path[:] = filter(None, sys.path)  # An upload may be named csv.py.
    for name in ("numpy", "PIL"):  # openpyxl would import them, and has no need of them here.
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    if pages := proc.read("self/statm").split():
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_AS, (int(pages[0]) * mmap.PAGESIZE + _MOST_BYTES,) * 2)
    signal.signal(signal.SIGPROF, _stop)
    channel.send({"type": "ready"})
    paths, texts = channel.receive()["paths"], []
    with contextlib.suppress(KeyboardInterrupt):
        channel.send({"type": "started"})
        deadline = time.process_time() + _SECONDS_FOR_ALL
        for path in paths:
            if (seconds := min(deadline - time.process_time(), _SECONDS_FOR_EACH)) > 0:
                texts.append(_describe(os.path.join(settings["workspace"], path), seconds))
    channel.send({"type": "reply", "texts": texts})
    channel.receive()


def _describe(path: str, seconds: float) -> str:
    facts = []
    with contextlib.suppress(Exception, _OutOfTime):  # A damaged file is for the cell to report.
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            for fact in tables.describe(path):
                facts.append(fact)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return ", ".join(facts)[:_LONGEST_TEXT]


def _stop(*_: object) -> None:
    raise _OutOfTime
