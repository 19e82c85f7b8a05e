"""Ctrl-C while a cell runs."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from kernelexec.api.sessions import Session
from kernelexec.errors import ClosedError

_RETRY_SECONDS = 0.05


@contextlib.contextmanager
def forward_to(session: Session) -> Iterator[threading.Event]:
    """Makes Ctrl-C interrupt the cell, which can then clean up and report. A second one raises as usual.

    Yields an event that tells whether it was pressed, since a cell may catch the interrupt and succeed.
    """
    pressed, finished = threading.Event(), threading.Event()
    previous = signal.getsignal(signal.SIGINT)

    def interrupt() -> None:
        with contextlib.suppress(ClosedError):
            # The cell may not have reached the session yet.
            while not session.interrupt() and not finished.wait(_RETRY_SECONDS):
                pass

    def on_signal(*_: object) -> None:
        signal.signal(signal.SIGINT, previous)
        pressed.set()
        # A handler must not wait for the engine: the code that it suspended may hold one of the engine's locks.
        threading.Thread(target=interrupt, daemon=True).start()

    if previous is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, on_signal)
    try:
        yield pressed
    finally:
        finished.set()
        signal.signal(signal.SIGINT, previous)
