"""What exit handlers print after the last result, which the engine gives to a logger."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from kernelexec.models import TextEvent


class _Forwarder(logging.Handler):
    def __init__(self, show: Callable[[TextEvent], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(BrokenPipeError):  # The session still has to close.
            stream = getattr(record, "stream", None)
            self._show(TextEvent(type="stdout" if stream == "stdout" else "stderr", text=record.getMessage()))


@contextlib.contextmanager
def forwarded_to(show: Callable[[TextEvent], None]) -> Iterator[None]:
    logger, handler = logging.getLogger("kernelexec.exit"), _Forwarder(show)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
