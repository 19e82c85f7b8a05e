"""Saves frames, and lets an `ExcelWriter` go on although its file was written as the session hibernated."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import os
import sys
from typing import Any

from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Saver


def reduce_frame(saver: Saver, frame: Any) -> Any:
    """Reduces a frame. Under copy-on-write, pandas has to learn again which frames share their columns with others."""
    make, arguments, *state = frame.__reduce_ex__(5)
    if not state:
        return NotImplemented
    try:
        shared = [at for at, block in enumerate(frame._mgr.blocks) if block.refs.has_reference()]
    except AttributeError:
        shared = None  # This release keeps that elsewhere, so the frame is given columns of its own.
    return make, arguments, (state[0], shared), None, None, frame_setstate


def reduce_arrow_column(saver: Saver, column: Any) -> Any:
    """pandas would join the chunks, which copies them."""
    chunks = getattr(vars(column).get("_pa_array"), "chunks", None)
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return (new, (type(column),), {**vars(column), "_pa_array": chunks}) if chunks else NotImplemented


def frame_setstate(frame: Any, saved: Any) -> None:
    """Marks the blocks that shared their memory, so that pandas copies each before it first writes there."""
    state, shared = saved
    if hasattr(frame, "__setstate__"):
        frame.__setstate__(state)
    with contextlib.suppress(AttributeError, TypeError, IndexError):
        for at in shared:
            frame._mgr.blocks[at].refs.add_reference(_lasting_block())
        return
    frame._mgr = frame.copy()._mgr


@functools.cache
def _lasting_block() -> Any:
    return sys.modules["pandas"].Series([0])._mgr.blocks[0]


def reduce_excel_writer(saver: Saver, writer: Any) -> Any:
    """Reduces an `ExcelWriter`, whose `__new__` takes a path that pickle does not give it."""
    state = {name: value for name, value in vars(writer).items() if name != "_save"}
    restore = unwritten_workbook_setstate if is_unwritten(writer) else rebuild.plain_setstate
    return rebuild.instance, (type(writer), object), state, None, None, restore


def unwritten_workbook_setstate(writer: Any, state: dict[str, Any]) -> None:
    """Has an unwritten writer take what is in its file for its own."""
    vars(writer).update(state)
    writer._save = _Rewrite(writer)


class _Rewrite:
    """Takes the place of a writer's `_save`, which would leave the end of a longer file behind."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self.version = _version(writer)

    def __call__(self) -> None:
        self._writer._handles.handle.truncate(0)
        type(self._writer)._save(self._writer)


def is_unwritten(writer: Any) -> bool:
    """Tells whether a writer has yet to write its file, and nothing else has written that since it was opened."""
    try:
        version = _version(writer)
    except (AttributeError, OSError, ValueError):  # It is closed, or writes to memory.
        return False
    return not version[0] or version == getattr(writer._save, "version", None)


def _version(writer: Any) -> tuple[int, int]:
    status = os.fstat(writer._handles.handle.fileno())
    return status.st_size, status.st_mtime_ns
