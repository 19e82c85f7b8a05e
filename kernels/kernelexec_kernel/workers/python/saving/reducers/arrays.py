"""Arrays, frames and buffers. Their bytes go to the file with no copy, and what shared memory before still does."""

from __future__ import annotations

import array
import copyreg
import mmap
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from kernelexec_kernel.workers.folders import portable
from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Saver, Table, type_key
from kernelexec_kernel.workers.python.saving.statefile import CHUNK_BYTES

_PLAIN_ARRAYS = ("numpy.ndarray", "numpy.matrix", "numpy.recarray", "numpy.memmap")
_A_COPY = "holds a copy of an array that shared its memory with another object or a file"


def _array(saver: Saver, value: Any) -> Any:
    root, owner = _root(value)
    numpy = sys.modules["numpy"]
    if value.dtype.hasobject and value.dtype != object:  # Variable-width strings, or records with objects in them.
        if root is not value:
            saver.note(_A_COPY)
        return NotImplemented
    layout = (type(value), value.dtype, value.shape, value.strides, value.flags.writeable)
    if value.nbytes and type(owner) in (bytearray, bytes, array.array):
        return rebuild.view, (owner, _address(value) - _address(numpy.frombuffer(owner, "B")), *layout)
    if root is not value and value.nbytes:
        if type_key(type(root)) in _PLAIN_ARRAYS and rebuild.in_memory_order(root).flags.c_contiguous:
            return rebuild.view, (root, _address(value) - _address(root), *layout)
        saver.note(_A_COPY)
    elif isinstance(owner, mmap.mmap) and value.nbytes:
        mode, path = getattr(value, "mode", None), os.fspath(getattr(value, "filename", None) or "")
        if mode in ("r", "r+", "w+") and os.path.isfile(path):
            order = "C" if value.flags.c_contiguous else "F"
            return rebuild.mapped_array, (portable(path), mode, value.dtype, value.offset, value.shape, order)
        if mode != "c":  # Changes to a copy-on-write mapping never reached the file anyway.
            saver.note(_A_COPY)
    elif type_key(type(owner)) == "torch.Tensor":
        saver.note(_A_COPY)
    return _own_array(saver, value)


def _own_array(saver: Saver, value: Any) -> Any:
    plain = sys.modules["numpy"].asarray(value)
    axes = rebuild.memory_axes(plain)
    ordered = plain.transpose(axes)
    shape = (type(value), value.dtype, value.shape, axes)
    if value.dtype.hasobject:
        state = (ordered.reshape(-1).tolist(), value.flags.writeable)
        return rebuild.array, (*shape, b"", True), state, None, None, rebuild.objects_setstate
    return rebuild.array, (*shape, saver.file.add_blob(_pieces(ordered), value.nbytes), value.flags.writeable)


def _pieces(ordered: Any) -> Iterator[Any]:
    if ordered.nbytes and ordered.flags.c_contiguous:
        yield ordered.reshape(-1).view("B")
    elif ordered.nbytes:
        step = max(1, CHUNK_BYTES // ordered.itemsize)
        yield from (ordered.flat[start : start + step].view("B") for start in range(0, ordered.size, step))


def _root(value: Any) -> tuple[Any, Any]:
    """Returns the last array in a view's chain of bases, and the object that lends that array its memory, if any."""
    root, ndarray = value, sys.modules["numpy"].ndarray
    while True:
        base = root.base
        if type(base) is memoryview:
            base = base.obj
        elif type_key(type(base)) == "numpy.DummyArray":  # It comes from `as_strided`.
            base = base.base
        if not isinstance(base, ndarray):
            return root, base
        root = base


def _address(value: Any) -> int:
    return int(value.__array_interface__["data"][0])


def _masked_array(saver: Saver, value: Any) -> Any:
    return rebuild.masked_array, (value.data, sys.modules["numpy.ma"].getmask(value), value._fill_value, value.hardmask)


def _frame(saver: Saver, frame: Any) -> Any:
    """Reduces a frame. Under copy-on-write, pandas has to learn again which frames share their columns with others."""
    make, arguments, *state = frame.__reduce_ex__(5)
    if not state:
        return NotImplemented
    try:
        shared = [at for at, block in enumerate(frame._mgr.blocks) if block.refs.has_reference()]
    except AttributeError:
        shared = None  # This release keeps that elsewhere, so the frame is given columns of its own.
    return make, arguments, (state[0], shared), None, None, rebuild.frame_setstate


def _arrow_column(saver: Saver, column: Any) -> Any:
    """pandas would join the chunks, which copies them."""
    chunks = getattr(vars(column).get("_pa_array"), "chunks", None)
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return (new, (type(column),), {**vars(column), "_pa_array": chunks}) if chunks else NotImplemented


def _arrow_buffer(saver: Saver, buffer: Any) -> Any:
    first = saver.seen.setdefault(("buffer", buffer.address, buffer.size), buffer)
    if first is not buffer:
        return rebuild.same, (first,)
    return rebuild.arrow_buffer, (saver.file.add_blob([buffer], buffer.size),)


def _polars_series(saver: Saver, series: Any) -> Any:
    """Polars' own pickling waits for its thread pool, which a forked process does not have."""
    polars = sys.modules["polars"]
    if series.dtype == polars.Object:
        return polars.Series, (series.name, series.to_list(), polars.Object)
    return rebuild.polars_series, (series.name, [chunk.to_arrow() for chunk in series.get_chunks()], series.dtype)


def _typed_array(saver: Saver, value: Any) -> Any:
    return rebuild.typed_array, (value.typecode, saver.file.add_blob([value], len(value) * value.itemsize))


def _self_contained(saver: Saver, value: Any) -> Any:
    """Pickles apart a value that copies its state, which the shared memo would otherwise keep beside it."""
    try:
        content = pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError, TypeError):  # A cell has hung something of its own on it.
        return NotImplemented
    return rebuild.unpickled, (saver.file.add_blob([content], len(content)),)


EXACT: Table = {
    **dict.fromkeys(_PLAIN_ARRAYS, _array),
    "numpy.MaskedArray": _masked_array,
    "array.array": _typed_array,
    "polars.Series": _polars_series,
    "polars.DataFrame": lambda saver, frame: (type(frame), (frame.get_columns(),)),
    **dict.fromkeys(("sklearn.Tree", "xgboost.Booster", "lightgbm.Booster"), _self_contained),
}
INHERITED: Table = {
    "pandas.NDFrame": _frame,
    "pandas.ArrowExtensionArray": _arrow_column,
    "pyarrow.Buffer": _arrow_buffer,
    "PIL.Image": _self_contained,
}
