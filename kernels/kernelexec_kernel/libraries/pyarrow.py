"""Arrow."""

from __future__ import annotations

import os
import weakref
from typing import Any

from kernelexec_kernel.workers.python import open_files
from kernelexec_kernel.workers.python.compat import patching
from kernelexec_kernel.workers.python.fingerprints import Fingerprint
from kernelexec_kernel.workers.python.introspection import package_of
from kernelexec_kernel.workers.python.library import Library, Table, Vector
from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Saver
from kernelexec_kernel.workers.python.saving.statefile import Blob
from kernelexec_kernel.workers.python.tracing.reach import Reach

_sinks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""This has each open IPC writer's file object, or the status of the file that it opened by a path."""


def _watch_writers(ipc: Any) -> None:
    """Records the open writers, which tell neither where they write nor whether they have been closed."""
    for kind in (ipc.RecordBatchFileWriter, ipc.RecordBatchStreamWriter):
        patching.observe(kind, "__init__", _note_sink)
        patching.observe(kind, "close", lambda result, writer: _sinks.pop(writer))


def _note_sink(result: object, writer: object, sink: Any, *_: Any, **__: Any) -> None:
    _sinks[writer] = os.stat(os.path.expanduser(sink)) if isinstance(sink, (str, os.PathLike)) else sink


def _is_unfinished(writer: Any) -> bool:
    """Leaves out one whose file has been written anew since. To finish it would ruin that."""
    sink = _sinks[writer]
    if isinstance(sink, os.stat_result):
        numbers = [number for number, inode in open_files.writable_descriptors() if inode == sink.st_ino]
    else:
        sink.flush()
        try:
            numbers = [sink.fileno()]
        except (AttributeError, OSError):  # It writes to a stream, or to memory.
            return True
    return all(os.lseek(number, 0, os.SEEK_CUR) == os.fstat(number).st_size for number in numbers)


def _outline_table(table: Any, most: int) -> Table:
    schema = table.schema
    return Table(table.num_rows, len(schema), schema.names[:most], (str(field.type) for field in schema))


def _outline_array(values: Any, most: int) -> Vector | None:
    return Vector(len(values), "item", str(values.type)) if package_of(type(values)) == "pyarrow" else None


def digest(fingerprint: Fingerprint, column: Any, whole: bool) -> object:
    """Fingerprints a chunked array."""
    chunks = map(column.chunk, range(min(column.num_chunks, 8)))
    fingerprint.complete &= column.num_chunks <= 8
    views = [memoryview(each) for chunk in chunks for each in chunk.buffers() if each and each.size]
    return tuple(fingerprint.buffer(each if whole else fingerprint.sample(each)) for each in views)


def _reduce_buffer(saver: Saver, buffer: Any) -> Any:
    first = saver.seen.setdefault(("buffer", buffer.address, buffer.size), buffer)
    if first is not buffer:
        return rebuild.same, (first,)
    return arrow_buffer, (saver.file.add_blob([buffer], buffer.size),)


def arrow_buffer(content: Blob) -> Any:
    import pyarrow

    return pyarrow.py_buffer(rebuild.read(content))


LIBRARY = Library(
    weights=dict.fromkeys(("pyarrow.Table", "pyarrow.ChunkedArray", "pyarrow.Array"), lambda it: int(it.nbytes)),
    contents={f"pyarrow.{name}": Reach.nothing for name in ("_Tabular", "ChunkedArray", "Array", "Schema", "DataType")},
    patches={"pyarrow.ipc": [_watch_writers]},
    outlines={
        "pyarrow.Table": _outline_table,
        "pyarrow.RecordBatch": _outline_table,
        "pyarrow.Array": _outline_array,
        "pyarrow.ChunkedArray": _outline_array,
    },
    inherited_reducers={"pyarrow.Buffer": _reduce_buffer},
    writers={
        "pyarrow.ParquetWriter": lambda writer: writer.is_open,
        "pyarrow.ORCWriter": lambda writer: writer.is_open,
        "pyarrow._RecordBatchStreamWriter": _is_unfinished,  # It is the base of the file writer too.
    },
)
