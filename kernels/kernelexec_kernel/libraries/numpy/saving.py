"""Saves arrays. Their bytes go to the file with no copy, and what shared memory before still does."""

from __future__ import annotations

import mmap
import os
import sys
from array import ArrayType
from collections.abc import Iterator
from typing import Any

from kernelexec_kernel.workers.folders import located, portable
from kernelexec_kernel.workers.python.introspection import type_key
from kernelexec_kernel.workers.python.saving import statefile
from kernelexec_kernel.workers.python.saving.reducers import Reducers, Saver
from kernelexec_kernel.workers.python.saving.statefile import CHUNK_BYTES, Blob

_PLAIN_ARRAYS = ("numpy.ndarray", "numpy.matrix", "numpy.recarray", "numpy.memmap")
_A_COPY = "holds a copy of an array that shared its memory with another object or a file"


def _reduce(saver: Saver, value: Any) -> Any:
    root, owner = _root(value)
    numpy = sys.modules["numpy"]
    if value.dtype.hasobject and value.dtype != object:  # Variable-width strings, or records with objects in them.
        if root is not value:
            saver.note(_A_COPY)
        return NotImplemented
    layout = (type(value), value.dtype, value.shape, value.strides, value.flags.writeable)
    if value.nbytes and type(owner) in (bytearray, bytes, ArrayType):
        return view, (owner, _address(value) - _address(numpy.frombuffer(owner, "B")), *layout)
    if root is not value and value.nbytes:
        if type_key(type(root)) in _PLAIN_ARRAYS and _in_memory_order(root).flags.c_contiguous:
            return view, (root, _address(value) - _address(root), *layout)
        saver.note(_A_COPY)
    elif isinstance(owner, mmap.mmap) and value.nbytes:
        mode, path = getattr(value, "mode", None), os.fspath(getattr(value, "filename", None) or "")
        if mode in ("r", "r+", "w+") and os.path.isfile(path):
            order = "C" if value.flags.c_contiguous else "F"
            return mapped_array, (portable(path), mode, value.dtype, value.offset, value.shape, order)
        if mode != "c":  # Changes to a copy-on-write mapping never reached the file anyway.
            saver.note(_A_COPY)
    elif type_key(type(owner)) == "torch.Tensor":
        saver.note(_A_COPY)
    return _own_array(saver, value)


def _own_array(saver: Saver, value: Any) -> Any:
    plain = sys.modules["numpy"].asarray(value)
    axes = _memory_axes(plain)
    ordered = plain.transpose(axes)
    shape = (type(value), value.dtype, value.shape, axes)
    if value.dtype.hasobject:
        state = (ordered.reshape(-1).tolist(), value.flags.writeable)
        return array, (*shape, b"", True), state, None, None, objects_setstate
    return array, (*shape, saver.file.add_blob(_pieces(ordered), value.nbytes), value.flags.writeable)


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


def _reduce_masked(saver: Saver, value: Any) -> Any:
    return masked_array, (value.data, sys.modules["numpy.ma"].getmask(value), value._fill_value, value.hardmask)


def array(kind: Any, dtype: Any, shape: tuple[int, ...], axes: list[int], content: Blob, writeable: bool) -> Any:
    """Rebuilds an array. `axes` are in the order that they have in memory."""
    import numpy

    if axes in (sorted(axes), sorted(axes, reverse=True)):
        result = numpy.zeros(shape, dtype, "C" if axes == sorted(axes) else "F")
    else:
        result = numpy.zeros([shape[axis] for axis in axes], dtype).transpose(numpy.argsort(axes))
    if content:
        statefile.current().fill(result.transpose(axes).reshape(-1).view("B"), content)
    result.flags.writeable = writeable
    return result if kind is numpy.ndarray else result.view(kind)


def objects_setstate(target: Any, state: Any) -> None:
    """Fills an array of objects in place, since a view of it may exist by now."""
    import numpy

    items, writeable = state
    _in_memory_order(target).reshape(-1)[:] = numpy.fromiter(items, object, len(items))
    target.flags.writeable = writeable


def view(root: Any, offset: int, kind: Any, dtype: Any, shape: Any, strides: Any, writeable: bool) -> Any:
    import numpy

    memory = _in_memory_order(root).reshape(-1) if isinstance(root, numpy.ndarray) else root
    if dtype.hasobject:
        result = numpy.lib.stride_tricks.as_strided(memory[offset // dtype.itemsize :], shape, strides)
    else:
        memory = memory.view("B") if isinstance(root, numpy.ndarray) else numpy.frombuffer(root, "B")
        result = numpy.ndarray(shape, dtype, memory, offset, strides)
    if kind is not numpy.ndarray:
        result = result.view(kind)
        if kind is type(root):
            result.__array_finalize__(root)  # By this a view of a mapped file learns which file it is.
    if not writeable:
        result.flags.writeable = False
    return result


def _memory_axes(value: Any) -> list[int]:
    """Returns an array's axes from the longest stride to the shortest."""
    axes = list(range(value.ndim))
    if value.flags.c_contiguous or value.flags.f_contiguous:
        return axes if value.flags.c_contiguous else axes[::-1]
    return sorted(axes, key=lambda axis: -abs(value.strides[axis]))


def _in_memory_order(value: Any) -> Any:
    """Returns a plain view of an array that is C-contiguous if the array has no gaps."""
    return sys.modules["numpy"].asarray(value).transpose(_memory_axes(value))


def mapped_array(path: str, mode: str, dtype: Any, offset: int, shape: Any, order: Any) -> Any:
    import numpy

    result = numpy.memmap(located(path), dtype, "r" if mode == "r" else "r+", offset, shape, order)
    result.mode = mode
    return result


def masked_array(data: Any, mask: Any, fill_value: Any, is_hard: bool) -> Any:
    import numpy

    return numpy.ma.MaskedArray(
        data, mask if mask.shape or mask else numpy.ma.nomask, fill_value=fill_value, hard_mask=is_hard
    )


REDUCERS: Reducers = {**dict.fromkeys(_PLAIN_ARRAYS, _reduce), "numpy.MaskedArray": _reduce_masked}
