"""Writes a namespace, leaving out the variables that cannot be pickled."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import pickle
import resource
import signal
import sys
import tempfile
import threading
import time
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python.saving import apart, layout, process

STALL_SECONDS = 15.0
_INTERPRETER_NAMES = {"__name__", "__doc__", "__package__", "__loader__", "__spec__", "__builtin__", "__builtins__"}


class _Abandoned(BaseException):
    """Not an `Exception`, which the variable's own code might swallow."""


class _Sink:
    """Without a file it only measures. It keeps the file's errors apart from a variable's own."""

    def __init__(self, file: Any = None) -> None:
        self._file = file
        self._limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        self.checksum = self.variable_size = 0
        self.progress = time.monotonic()
        self.failure: OSError | None = None

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.variable_size += len(view)
        if 0 <= self._limit < self.variable_size:
            raise _Abandoned(f"it is larger than the file size limit of {self._limit:,} bytes")
        while view:
            self.progress = time.monotonic()
            if self._file is None:
                return
            try:
                written = self._file.write(view[: 1 << 22])
            except OSError as error:
                self.failure = error
                raise
            self.checksum = zlib.crc32(view[:written], self.checksum)
            view = view[written:]


class _Watch:
    """Tells the host which variable is being pickled, and gives up on one that stalls."""

    def __init__(self, marker: Any) -> None:
        self._marker = marker.fileno()
        self._watched: _Sink | None = None

    def mark(self, name: str) -> None:
        os.ftruncate(self._marker, os.pwrite(self._marker, name.encode(errors="replace"), 0))

    @contextlib.contextmanager
    def ticking(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(signal.SIGALRM, self._tick)
        timer = signal.setitimer(signal.ITIMER_REAL, STALL_SECONDS / 15, STALL_SECONDS / 15)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)

    def _tick(self, number: int, frame: Any) -> None:
        if self._watched and time.monotonic() - self._watched.progress > STALL_SECONDS:
            raise _Abandoned(f"saving it made no progress for {STALL_SECONDS:g} s")

    def dump(self, pickler: Any, sink: _Sink, name: str, value: Any) -> str | None:
        """Returns why the variable cannot be saved, if it cannot."""
        self.mark(name)
        sink.variable_size, sink.progress = 0, time.monotonic()
        try:
            try:
                self._watched = sink
                pickler.dump(value)
            finally:
                self._watched = None
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if sink.failure:
                raise sink.failure from None
            return layout.explain(error)
        return None


def save(shell: Any, request: Message) -> Message:
    path, skip = request["path"], set(request.get("skip", ()))
    unsaved: dict[str, str] = {}
    try:
        with open(path + ".at", "wb") as marker, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            values = {**_variables(shell), **_settings(unsaved)}
            unsaved.update({name: apart.FATAL for name in values if name in skip})
            write = functools.partial(_write_what_can_be, path, shell.user_ns, values, unsaved, _Watch(marker))
            if request.get("apart") and apart.is_possible():
                reply = apart.run(write, path, unsaved, STALL_SECONDS + 5)
            else:
                reply = write()
        os.unlink(path + ".at")
    except OSError as error:
        return {"refusal": f"the session's state could not be written: {error}"}
    return reply


def _write_what_can_be(
    path: str, namespace: Any, values: dict[str, Any], unsaved: dict[str, str], watch: _Watch
) -> Message:
    try:
        with watch.ticking():
            while not _write(path, namespace, values, unsaved, watch):
                pass
    except ImportError as error:
        return {"refusal": f"saving a session needs cloudpickle (pip install cloudpickle): {error}"}
    except (OSError, _Abandoned) as error:
        return {"refusal": f"the session's state could not be written: {error}"}
    return layout.report(unsaved)


def _write(path: str, namespace: Any, values: dict[str, Any], unsaved: dict[str, str], watch: _Watch) -> bool:
    """Either writes the whole file, or adds to `unsaved` all that stands in the way."""
    from kernelexec_kernel.workers.python.saving.pickling import Pickler

    names = [name for name in values if name not in unsaved]
    with open(path, "wb", buffering=0) as file:
        output = sink = _Sink(file)
        sink.write(layout.HEADER + layout.PREAMBLE)
        pickler = Pickler(sink, namespace)
        for name in names:
            reason = watch.dump(pickler, sink, name, values[name])
            if reason:
                # The memo now lists objects that were not written, so the rest is only probed.
                unsaved[name], sink = reason, _Sink()
                pickler = Pickler(sink, namespace)
        if sink is not output:
            return False
        watch.mark("")
        described = process.describe(values.values())
        index = json.dumps({"python": layout.PYTHON, "names": names, "unsaved": unsaved, "process": described}).encode()
        sink.variable_size = 0
        sink.write(index + len(index).to_bytes(8, "big"))
        sink.write(sink.checksum.to_bytes(4, "big"))
    return True


def _variables(shell: Any) -> dict[str, Any]:
    hidden, absent = shell.user_ns_hidden, object()
    return {
        name: value
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str)
        and name not in _INTERPRETER_NAMES
        and hidden.get(name, absent) is not value
        and not _is_closed_file(value)
    }


def _is_closed_file(value: Any) -> bool:
    try:
        return issubclass(type(value), (io.IOBase, tempfile._TemporaryFileWrapper)) and bool(value.closed)
    except Exception:
        return False


def _settings(unsaved: dict[str, str]) -> dict[str, Any]:
    found = {}
    for name, (module, read, _) in process.SETTINGS.items():
        try:
            if module in sys.modules and (state := read(sys.modules[module])):
                found[name] = state
        except Exception as error:
            unsaved[name] = layout.explain(error)
    return found
