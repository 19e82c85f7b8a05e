"""Open files, paths, and what writes to files. A file is opened again at the same position."""

from __future__ import annotations

import gc
import io
import os
import pickle
import stat
from collections.abc import Callable
from typing import Any

from kernelexec_kernel.platforms import system
from kernelexec_kernel.workers.folders import portable
from kernelexec_kernel.workers.python import forking
from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Reducer, Reducers, Saver
from kernelexec_kernel.workers.python.saving.statefile import CHUNK_BYTES

_DIALECT = (
    "delimiter",
    "quotechar",
    "escapechar",
    "doublequote",
    "skipinitialspace",
    "lineterminator",
    "quoting",
    "strict",
)


def _unless_closed(reduce: Callable[[Saver, Any], Any]) -> Reducer:
    def reducer(saver: Saver, file: Any) -> Any:
        if not file.closed:
            return reduce(saver, file)
        known = {name: getattr(file, name) for name in ("name", "mode") if hasattr(file, name)}
        return rebuild.closed_file, (), known, None, None, rebuild.setstate

    return reducer


def _raw_file(saver: Saver, file: Any) -> Any:
    number = file.fileno()
    status = os.fstat(number)
    if not stat.S_ISREG(status.st_mode):
        raise pickle.PicklingError("an open pipe, socket or device cannot be saved")
    if not status.st_nlink:
        pieces = (os.pread(number, CHUNK_BYTES, start) for start in range(0, status.st_size, CHUNK_BYTES))
        return rebuild.nameless_file, (saver.file.add_blob(pieces, status.st_size), file.tell())
    path = system.path_of(file)
    name = portable(file.name) if isinstance(file.name, str) else file.name
    return rebuild.raw_file, (portable(path), name, file.mode, file.tell())


def _buffered_file(saver: Saver, file: Any) -> Any:
    return rebuild.buffered_file, (type(file), file.raw, _position(file))


def _position(file: Any) -> int:
    """Returns `file.tell()`, without waiting for a lock that a thread which was left behind by a fork may hold."""
    if forking.is_unfit() and not file.readable():
        return os.lseek(file.fileno(), 0, os.SEEK_CUR)  # All that the last cell wrote has been flushed.
    return int(file.tell())


def _text_file(saver: Saver, file: Any) -> Any:
    try:
        position = _position(file)
    except OSError:
        raise pickle.PicklingError("it is a pipe, or a file that is partway through an iteration") from None
    options = (file.encoding, file.errors, _newline(file), file.line_buffering, file.write_through)
    return rebuild.text_file, (file.buffer, options, position), vars(file), None, None, rebuild.setstate


def _newline(file: Any) -> str | None:
    """Finds a file's `newline` argument, which no attribute has. It lies between the encoding and the error handler."""
    parts = gc.get_referents(file)
    texts = [each for each in parts if type(each) is str][1:-1]
    if any(type(each) is tuple for each in parts):  # The file has read ahead, and holds that text too.
        del texts[-1:]
    return texts[0] if texts and texts[0] in ("", "\n", "\r", "\r\n") else None


def _other_file(saver: Saver, file: Any) -> Any:
    if isinstance(file, (io.StringIO, io.BytesIO)):
        return NotImplemented
    raise pickle.PicklingError(f"an open {type(file).__name__} cannot be saved")


def _bytes_in_memory(saver: Saver, file: Any) -> Any:
    with file.getbuffer() as content:
        blob = saver.file.add_blob([content], len(content))
    return rebuild.bytes_in_memory, (blob, file.tell()), vars(file), None, None, rebuild.setstate


def _named_temporary_file(saver: Saver, wrapper: Any) -> Any:
    return rebuild.named_temporary_file, (wrapper.file, portable(wrapper.name), wrapper._closer.delete)


def _temporary_directory(saver: Saver, directory: Any) -> Any:
    return rebuild.temporary_directory, (portable(directory.name),)


def _path(saver: Saver, path: Any) -> Any:
    text = str(path)
    return (rebuild.path, (type(path), portable(text))) if portable(text) != text else NotImplemented


def _csv_writer(saver: Saver, writer: Any) -> Any:
    write: Any = next(filter(callable, gc.get_referents(writer)))
    return rebuild.csv_writer, (write.__self__, dialect_options(writer.dialect))


def dialect_options(dialect: Any) -> dict[str, Any]:
    """Returns the keyword arguments that make a CSV dialect."""
    return {name: getattr(dialect, name) for name in _DIALECT}


def _log_handler(saver: Saver, handler: Any) -> Any:
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    if "baseFilename" in state:
        state["baseFilename"] = portable(state["baseFilename"])
    return rebuild.log_handler, (type(handler),), state, None, None, rebuild.log_handler_setstate


def _process_connection(saver: Saver, connection: Any) -> Any:
    raise pickle.PicklingError("a connection to another process cannot be saved")


EXACT: Reducers = {
    "multiprocessing.Connection": _process_connection,
    "_io.FileIO": _unless_closed(_raw_file),
    **{f"_io.Buffered{kind}": _unless_closed(_buffered_file) for kind in ("Reader", "Writer", "Random")},
    "_io.TextIOWrapper": _unless_closed(_text_file),
    "_io.BytesIO": _unless_closed(_bytes_in_memory),
    "tempfile._TemporaryFileWrapper": _named_temporary_file,
    "tempfile.TemporaryDirectory": _temporary_directory,
    "pathlib.PosixPath": _path,
    "_csv.writer": _csv_writer,
}
INHERITED: Reducers = {
    "_io._IOBase": _unless_closed(_other_file),
    "logging.Handler": _log_handler,
}
