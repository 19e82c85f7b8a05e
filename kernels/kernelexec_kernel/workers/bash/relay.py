"""Carries each cell's output from named pipes, which a running bash can open, to the front's pipes."""

from __future__ import annotations

import contextlib
import os
import re
import select
import sys
import time
from collections.abc import Iterator, Sequence

from kernelexec_kernel.wire import READ_BYTES

# After a cell, a writer such as the `tee` in `exec > >(tee log)` gets this long to finish. A job costs that much.
_LINGER_SECONDS = 0.05
_MOST_DRAINING_READS = 16  # Enough for the largest pipe, and a flooding job cannot prolong it.


class Relay:
    def __init__(self, folder: str, script: str) -> None:
        self._folder = folder
        self._routes: dict[int, int] = {}
        # bash starts a message with the path of the file that it is running.
        self._own_paths = re.compile(
            os.fsencode(rf"{re.escape(folder)}/(?=cell \d+: )|{re.escape(script)}: line \d+: ")
        )

    @contextlib.contextmanager
    def pipes(self) -> Iterator[list[str]]:
        """The paths for a cell's stdout and stderr. A job that keeps them goes on writing to this cell's pipes."""
        paths, ends = [], []
        try:
            for standard, name in enumerate(("stdout", "stderr"), 1):
                path, reader, writer = _make_pipe(f"{self._folder}/{name}")
                self._routes[reader] = os.dup(standard)
                paths.append(path)
                ends.append((reader, writer))  # Without our writer, it could seem finished before bash opens it.
            yield paths
        finally:
            for reader, writer in ends:
                os.close(writer)
                for _ in range(_MOST_DRAINING_READS):
                    if not self._copy(reader):
                        break
            deadline = time.monotonic() + _LINGER_SECONDS
            while any(reader in self._routes for reader, _ in ends) and (left := deadline - time.monotonic()) > 0:
                self.wait([], left)

    def wait(self, descriptors: Sequence[int], seconds: float | None = None) -> list[int]:
        """Copies output until something happens, and returns those of `descriptors` that can be read."""
        poll = select.poll()
        for descriptor in (*descriptors, *self._routes):
            poll.register(descriptor, select.POLLIN)
        ready = [descriptor for descriptor, _ in poll.poll(None if seconds is None else seconds * 1000)]
        for reader in self._routes.keys() & ready:
            self._copy(reader)
        return [descriptor for descriptor in descriptors if descriptor in ready]

    def _copy(self, reader: int) -> bool:
        try:
            data = os.read(reader, READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            os.close(self._routes.pop(reader))
            os.close(reader)
            return False
        rest = self._own_paths.sub(b"", data)
        while rest:
            rest = rest[os.write(self._routes[reader], rest) :]
        return True


def _make_pipe(path: str) -> tuple[str, int, int]:
    """Returns a path at which bash can open a new pipe, and both of the pipe's ends."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    try:
        os.mkfifo(path, 0o600)
    except OSError as error:  # Many FUSE file systems have no named pipes.
        if sys.platform != "linux":
            raise OSError(f"bash needs named pipes ({error}). Set TMPDIR to a folder on a local disk") from error
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        return f"/proc/{os.getpid()}/fd/{writer}", reader, writer
    return path, os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)
