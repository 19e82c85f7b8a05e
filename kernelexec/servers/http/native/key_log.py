"""The record of idempotency keys on disk: a file to append to, and the one before it."""

import json
import logging
import time
from pathlib import Path

logger = logging.getLogger("kernelexec")


class KeyLog:
    """A line is `[time, key, fingerprint]`, and a null fingerprint frees the key.

    It is not synced, which would slow every call: it outlasts the process, though perhaps not the machine.
    """

    def __init__(self, file: Path, max_lines: int) -> None:
        self._file, self._older = file, file.with_suffix(".old")
        self._max_lines = max_lines
        self._lines = 0

    def read(self) -> dict[str, tuple[float, str]]:
        """Each key's time and fingerprint, oldest first."""
        current = _read_lines(self._file)
        self._lines = len(current)
        keys: dict[str, tuple[float, str]] = {}
        for line in (*_read_lines(self._older), *current):
            match _parse(line):
                case [float(moment), str(key), str(fingerprint)]:
                    keys.pop(key, None)
                    keys[key] = moment, fingerprint
                case [_, str(key), None]:
                    keys.pop(key, None)
        return keys

    def add(self, key: str, fingerprint: str | None) -> None:
        try:
            if self._lines >= self._max_lines:
                self._lines = 0
                self._file.replace(self._older)
            if not self._lines:
                self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._file.open("a") as file:
                # The break comes first, so that a line which a full disk cut short does not spoil the next.
                file.write("\n" + json.dumps([time.time(), key, fingerprint]))
            self._lines += 1
        except OSError as error:
            # Refusing the call would also refuse the cell that makes room on the disk.
            logger.warning("An idempotency key will not outlast a restart: %s", error.strerror)


def _read_lines(file: Path) -> list[bytes]:
    try:
        return file.read_bytes().strip().splitlines()
    except FileNotFoundError:
        return []
    except OSError as error:
        logger.warning("Earlier idempotency keys cannot be read: %s", error.strerror)
        return []


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except ValueError:
        return None
