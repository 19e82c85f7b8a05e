"""Records Arrow's open IPC writers, which tell neither where they write nor whether they have been closed."""

from __future__ import annotations

import os
import weakref
from typing import Any

from kernelexec_kernel.workers.python.compat import patching

sinks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""This has each open writer's file object, or the status of the file that it opened by a path."""


def install() -> None:
    patching.after_import("pyarrow.ipc", _watch)


def _watch(ipc: Any) -> None:
    for kind in (ipc.RecordBatchFileWriter, ipc.RecordBatchStreamWriter):
        patching.observe(kind, "__init__", _note)
        patching.observe(kind, "close", lambda result, writer: sinks.pop(writer))


def _note(result: object, writer: object, sink: Any, *_: Any, **__: Any) -> None:
    sinks[writer] = os.stat(os.path.expanduser(sink)) if isinstance(sink, (str, os.PathLike)) else sink
