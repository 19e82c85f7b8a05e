"""NumPy arrays and scalars. Only dtypes that hold no pointers are ever laid over bytes from the file."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from .kinds import Node, Options, Raw, Unsupported, builder, require, step

MISSING_STRING = (str, float, type(None))
PLAIN_DTYPE = re.compile(r"\|O|[<>|][biufcSUV][1-9]\d{0,9}|[<>][mM]8(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?")


def reduce(value: Any, options: Options) -> Node:
    cls = type(value)
    if isinstance(value, np.dtype):
        return _describe(value)
    if cls in (np.str_, np.bytes_):  # An array would drop trailing NULs.
        return Node("numpy.text", str.__str__(value) if cls is np.str_ else bytes(memoryview(value)))
    if isinstance(value, np.generic):
        return Node("numpy.scalar", np.asarray(value))
    if not isinstance(value, np.ndarray):
        raise Unsupported
    if cls is not np.ndarray:
        if value is np.ma.masked:
            return Node("numpy.masked_constant")
        if options.allow_pickle and cls is not np.ma.MaskedArray:
            raise Unsupported
        if isinstance(value, np.ma.MaskedArray):
            fill = np.asarray(value.fill_value, object if value.dtype == object else None)
            if value.dtype.kind in "SU" and fill.itemsize < value.itemsize:
                fill = fill.astype(value.dtype)
            return Node("numpy.masked", np.asarray(value.data), np.ma.getmaskarray(value), fill, bool(value.hardmask))
        value = np.asarray(value)
    dtype = value.dtype
    if dtype.kind == "O":
        return Node("numpy.objects", value.shape, value.ravel().tolist())
    if dtype.kind == "T":
        missing = [dtype.na_object] if hasattr(dtype, "na_object") else []
        if not all(isinstance(item, MISSING_STRING) for item in missing):
            raise Unsupported(f"dtype {dtype} has no data-only form")
        return Node("numpy.strings", value.astype(object), dtype.coerce, *missing)
    # The padding between fields is arbitrary, so a digest takes them one by one.
    if dtype.names and (dtype.hasobject or options.canonical):
        fields = (Node("numpy.field", value[name], where=step(name)) for name in dtype.names)
        return Node("numpy.fields", _describe(dtype), value.shape, *fields)
    return stack([value], dtype, value.shape, options)


def stack(arrays: Iterable[Any], dtype: Any, shape: tuple[int, ...], options: Options) -> Node:
    """Returns one array whose memory is that of `arrays`, one after the other."""
    pieces = (_canonical(array) if options.canonical else array for array in arrays)
    raw = Raw(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data for piece in pieces)
    return Node("numpy.array", _describe(dtype), shape, raw)


def _canonical(array: Any) -> Any:
    """Clears the bits that differ between equal floats: a NaN's sign and the padding of a long double."""
    if array.dtype.char in "gG":
        return array.astype("S100")
    array = np.ascontiguousarray(array)
    if array.dtype.kind == "f" and (missing := np.isnan(array)).any():
        return np.where(missing, np.array(np.nan, array.dtype), array).astype(array.dtype, copy=False)
    return array


def _describe(dtype: Any) -> Node:
    if dtype.subdtype:
        return Node("numpy.subarray", _describe(dtype.base), dtype.shape)
    if dtype.names and dtype.itemsize:
        fields = [(name, _describe(dtype[name]), *dtype.fields[name][1:]) for name in dtype.names]
        return Node("numpy.struct", dtype.itemsize, dtype.isalignedstruct, *fields)
    if not PLAIN_DTYPE.fullmatch(dtype.str) or dtype.isbuiltin == 2:
        raise Unsupported(f"dtype {dtype} has no data-only form")
    return Node("numpy.dtype", dtype.str)


def _shape(shape: tuple[Any, ...]) -> tuple[int, ...]:
    require(len(shape) <= 64 and all(type(size) is int and 0 <= size < 2**63 for size in shape), "bad array shape")
    return shape


@builder("numpy.dtype", str)
def _dtype(text: str) -> Any:
    require(PLAIN_DTYPE.fullmatch(text), f"bad dtype {text!r:.80}")
    dtype = np.dtype(text)
    require(dtype.itemsize > 0, "bad dtype size")
    return dtype


@builder("numpy.subarray", np.dtype, tuple)
def _subarray(base: Any, shape: tuple[int, ...]) -> Any:
    require(math.prod(_shape(shape)) * base.itemsize < 2**31, "bad dtype size")
    return np.dtype((base, shape))


@builder("numpy.struct", int, bool, rest=tuple)
def _struct(itemsize: int, aligned: bool, *fields: tuple[Any, ...]) -> Any:
    require(fields and 0 < itemsize < 2**31, "bad dtype size")
    for name, dtype, offset, *_ in fields:
        require(type(name) is str and isinstance(dtype, np.dtype) and type(offset) is int, "bad dtype field")
    end = 0
    for _, dtype, offset, *_ in sorted(fields, key=lambda field: (field[2], field[1].itemsize)):
        require(end <= offset <= itemsize - dtype.itemsize, "a dtype's fields overlap")
        end = offset + dtype.itemsize
    # NumPy compares each field that holds objects with all the others.
    require(len(fields) <= 4096 or not any(field[1].hasobject for field in fields), "a dtype has over 4,096 fields")
    names, formats, offsets, titles = zip(*((*field, None)[:4] for field in fields))
    layout: Any = {"names": names, "formats": formats, "offsets": offsets, "titles": titles, "itemsize": itemsize}
    return np.dtype(layout, align=aligned)


@builder("numpy.array", np.dtype, tuple, np.ndarray)
def _array(dtype: Any, shape: tuple[int, ...], data: Any) -> Any:
    require(not dtype.hasobject and not dtype.subdtype, "an array of objects cannot be made from bytes")
    size = math.prod(_shape(shape)) * dtype.itemsize
    require(data.dtype == np.uint8 and data.shape == (size,), "an array's shape does not match its data")
    array: Any = np.ndarray(shape, dtype, data)
    if size:
        _check_text(array)
    return array


def _check_text(array: Any) -> None:
    for name in array.dtype.names or ():
        _check_text(array[name])
    if array.dtype.kind == "U" and array.size:
        points = np.ascontiguousarray(array).reshape(-1).view(array.dtype.str[0] + "u4")
        require(points.max() <= 0x10FFFF, "an array holds text that is not Unicode")


@builder("numpy.objects", tuple, list, opaque=True)
def objects(shape: tuple[int, ...], items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(_shape(shape))


@builder("numpy.strings", np.ndarray, bool, rest=MISSING_STRING)
def _strings(items: Any, coerce: bool, *missing: object) -> Any:
    others = {type(item) for item in items.flat} if items.dtype == object else {object}
    require(others <= {str, *map(type, missing)}, "an array of strings holds other objects")
    options = {"na_object": missing[0]} if missing else {}
    return items.astype(np.dtypes.StringDType(coerce=coerce, **options))


@builder("numpy.fields", np.dtype, tuple, rest=np.ndarray, opaque=True)
def _fields(dtype: Any, shape: tuple[int, ...], *fields: Any) -> Any:
    require(len(fields) == len(dtype.names), "an array's fields do not match its dtype")
    size = math.prod(_shape(shape)) * dtype.itemsize
    require(size <= 64 * sum(field.nbytes for field in fields), "an array is nearly all padding")
    array = np.zeros(shape, dtype)
    for name, field in zip(dtype.names, fields):
        require((field.dtype, field.shape) == (array[name].dtype, array[name].shape), "a field has the wrong shape")
        if field.size:
            array[name] = field
    return array


@builder("numpy.masked", np.ndarray, np.ndarray, np.ndarray, bool, opaque=True)
def _masked(data: Any, mask: Any, fill: Any, hard: bool) -> Any:
    require(fill.shape == (), "a fill value is not a scalar")
    require((mask.shape, mask.dtype) == (data.shape, np.ma.make_mask_descr(data.dtype)), "bad mask")
    # A fill value has its array's dtype unless it is the default, which may not fit.
    return np.ma.MaskedArray(data, mask, fill_value=fill if fill.dtype == data.dtype else None, hard_mask=hard)


builder("numpy.field", np.ndarray, opaque=True)(lambda array: array)
builder("numpy.scalar", np.ndarray)(lambda array: array.reshape(())[()])
builder("numpy.text", (str, bytes))(lambda text: np.str_(text) if isinstance(text, str) else np.bytes_(text))
builder("numpy.masked_constant")(lambda: np.ma.masked)
