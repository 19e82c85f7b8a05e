"""Arrow data, as plain buffers under a closed list of types.

Arrow's IPC reader is not used: it would decompress, load extension types and let buffers overlap on the file's word.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pyarrow as pa

from .kinds import Node, NoneType, Options, Raw, Unsupported, builder, require, step
from .standard import named_zone

METADATA = (dict, NoneType)
LISTS = {"list": pa.list_, "large_list": pa.large_list, "fixed_size_list": pa.list_}
# Views may point at the same bytes many times over, so they travel as plain strings.
VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
LARGE = {pa.string().id: pa.large_string(), pa.binary().id: pa.large_binary(), **VIEWS}
DECIMALS = ("decimal32", "decimal64", "decimal128", "decimal256")


def reduce(value: Any, options: Options) -> Node:
    if isinstance(value, pa.Table):
        columns = (column(data, options, step(name)) for name, data in zip(value.column_names, value.columns))
        return Node("pyarrow.table", value.schema.metadata, list(map(_field, value.schema)), *columns)
    if isinstance(value, pa.ChunkedArray):
        return column(value, options)
    if isinstance(value, pa.Array):
        return Node("pyarrow.only_chunk", column(pa.chunked_array([value]), options))
    raise Unsupported


def column(data: Any, options: Options, where: str = "") -> Node:
    description = _describe(data.type)
    parts: list[Any]
    if options.canonical:
        whole = _cast(data, LARGE.get(data.type.id))
        parts = [_content(pa.concat_arrays(whole.chunks) if whole.num_chunks > 1 else whole.chunk(0))] if data else []
    else:
        parts = [layout(chunk) for chunk in _cast(data, VIEWS.get(data.type.id)).chunks]
    return Node("pyarrow.column", description, *parts, where=where)


def _cast(data: Any, kind: Any) -> Any:
    try:
        return data if kind is None else data.cast(kind)
    except pa.ArrowNotImplementedError:  # Older versions cannot cast views.
        return pa.chunked_array([chunk.to_pylist() for chunk in data.chunks], kind)


def _family(arrow_type: Any) -> str:
    return re.split(r"[<\[(]", str(arrow_type), maxsplit=1)[0]


def _field(field: Any) -> Node:
    return Node("pyarrow.field", field.name, _describe(field.type), field.nullable, field.metadata)


def _describe(kind: Any) -> Node:
    family = _family(kind)
    fields = [kind.field(position) for position in range(kind.num_fields)]
    if any(field.type.id in VIEWS for field in fields):
        raise Unsupported(f"Arrow type {kind} has no data-only form")
    if family in LISTS:
        return Node("pyarrow.list", family, _field(kind.value_field), *[kind.list_size] if "fixed" in family else [])
    if family == "struct":
        return Node("pyarrow.struct", *map(_field, fields))
    if family == "map":
        _describe(fields[0].type)
        return Node("pyarrow.map", _field(kind.key_field), _field(kind.item_field), kind.keys_sorted)
    if family == "dictionary" and kind.value_type.id not in VIEWS:
        return Node("pyarrow.dictionary", _describe(kind.index_type), _describe(kind.value_type), kind.ordered)
    if family == "timestamp":
        return Node("pyarrow.timestamp", kind.unit, kind.tz)
    if family in DECIMALS:
        return Node("pyarrow.decimal", family, kind.precision, kind.scale)
    if family == "fixed_size_binary":
        return Node("pyarrow.binary", kind.byte_width)
    try:
        pa.type_for_alias(str(kind))
    except ValueError:
        raise Unsupported(f"Arrow type {kind} has no data-only form") from None
    return Node("pyarrow.type", str(kind))


def _raw(buffer: Any, start: int = 0, stop: int | None = None) -> Raw:
    return Raw([memoryview(buffer).cast("B")[start:stop]] if buffer else [])


def _children(array: Any) -> list[Any]:
    if pa.types.is_struct(array.type):
        return [array.field(position) for position in range(array.type.num_fields)]
    return [array.values] if array.type.num_fields else []


def layout(array: Any) -> tuple[Any, ...]:
    """Returns an array's length, validity bits, other buffers and children.

    The bits are always there, so length has a cost.
    """
    if array.offset or array.get_total_buffer_size() > array.nbytes:
        array = pa.concat_arrays([array])  # A slice must not carry the rest of its parent along.
    if pa.types.is_dictionary(array.type):
        return (*layout(array.indices)[:3], [layout(array.dictionary)])
    valid = np.packbits(array.is_valid().to_numpy(zero_copy_only=False), bitorder="little")
    buffers = array.buffers()[1 : array.type.num_buffers]
    return len(array), Raw([valid.data]), list(map(_raw, buffers)), list(map(layout, _children(array)))


def _content(array: Any) -> list[Any]:
    """Returns what an array means, without its offset or the bytes under its nulls."""
    if pa.types.is_dictionary(array.type):
        return [_content(array.dictionary_decode()), _content(array.dictionary) if array.type.ordered else None]
    valid = array.is_valid().to_numpy(zero_copy_only=False)
    array = array.drop_null() if array.null_count else array
    kind, start, stop = array.type, array.offset, array.offset + len(array)
    if not len(array):
        return [valid]
    if pa.types.is_struct(kind):
        return [valid, *map(_content, array.flatten())]
    if pa.types.is_fixed_size_list(kind):
        return [valid, _content(array.flatten())]
    if kind.num_fields or kind.num_buffers == 3:
        offsets = np.frombuffer(array.buffers()[1], "i8" if "large" in _family(kind) else "i4", stop + 1)[start:]
        first, last = int(offsets[0]), int(offsets[-1])
        items = _content(array.values[first:last]) if kind.num_fields else _raw(array.buffers()[2], first, last)
        return [valid, np.diff(offsets), items]
    if pa.types.is_boolean(kind) or pa.types.is_floating(kind):
        return [valid, array.to_numpy(zero_copy_only=False)]
    return [valid, _raw(array.buffers()[1], start * kind.byte_width, stop * kind.byte_width)]


def _assemble(kind: Any, parts: tuple[Any, ...]) -> Any:
    require(type(parts) is tuple and list(map(type, parts)) == [int, np.ndarray, list, list], "bad Arrow array")
    length, valid, data, children = parts
    require(all(type(item) is np.ndarray and item.dtype == np.uint8 for item in (valid, *data)), "bad Arrow buffer")
    require(0 <= length <= 8 * valid.size, "an Arrow array is longer than its data")
    if pa.types.is_dictionary(kind):
        indices = _assemble(kind.index_type, (length, valid, data, []))
        (dictionary,) = children
        return pa.DictionaryArray.from_arrays(indices, _assemble(kind.value_type, dictionary), ordered=kind.ordered)
    require(kind.id not in VIEWS and len(children) == kind.num_fields, "an Arrow array does not match its type")
    if pa.types.is_null(kind):
        return pa.nulls(length)
    arrays = [_assemble(kind.field(position).type, child) for position, child in enumerate(children)]
    if pa.types.is_map(kind):  # Arrow aborts the process on these, rather than raise.
        require(not arrays[0].null_count and not arrays[0].field(0).null_count, "an Arrow map has a null key")
    if pa.types.is_struct(kind):
        require(all(len(child) == length for child in arrays), "an Arrow struct's fields differ in length")
    buffers = [pa.py_buffer(item) for item in (valid, *data)]
    array = pa.Array.from_buffers(kind, length, buffers, children=arrays or None)
    array.validate(full=True)
    return array


@builder("pyarrow.column", pa.DataType, rest=tuple)
def build_column(kind: Any, *chunks: tuple[Any, ...]) -> Any:
    stored = VIEWS.get(kind.id, kind)
    data = pa.chunked_array([_assemble(stored, chunk) for chunk in chunks], stored)
    return data if stored is kind else _cast(data, kind)


def _metadata(metadata: dict[Any, Any] | None) -> dict[bytes, bytes] | None:
    require(all(type(part) is bytes for item in (metadata or {}).items() for part in item), "bad Arrow metadata")
    return metadata


@builder("pyarrow.table", METADATA, list, rest=pa.ChunkedArray)
def _table(metadata: dict[Any, Any] | None, fields: list[Any], *columns: Any) -> Any:
    require(all(isinstance(field, pa.Field) for field in fields), "bad Arrow schema")
    require([field.type for field in fields] == [data.type for data in columns], "a table does not match its schema")
    return pa.Table.from_arrays(list(columns), schema=pa.schema(fields, _metadata(metadata)))


@builder("pyarrow.field", str, pa.DataType, bool, METADATA)
def _build_field(name: str, kind: Any, nullable: bool, metadata: dict[Any, Any] | None) -> Any:
    return pa.field(name, kind, nullable, _metadata(metadata))


@builder("pyarrow.timestamp", str, (str, NoneType))
def _timestamp(unit: str, zone: str | None) -> Any:
    if zone and zone != "UTC" and not re.fullmatch(r"[+-]\d\d:?\d\d", zone):
        named_zone(zone)
    return pa.timestamp(unit, zone)


@builder("pyarrow.decimal", str, int, int)
def _decimal(family: str, precision: int, scale: int) -> Any:
    require(family in DECIMALS and abs(scale) <= 1000, "bad Arrow decimal type")
    return getattr(pa, family)(precision, scale)


@builder("pyarrow.binary", int)
def _binary(width: int) -> Any:
    require(width >= 0, "bad Arrow binary type")
    return pa.binary(width)


builder("pyarrow.type", str)(pa.type_for_alias)
builder("pyarrow.list", str, pa.Field, int)(lambda family, *args: LISTS[family](*args))
builder("pyarrow.struct", rest=pa.Field)(lambda *fields: pa.struct(fields))
builder("pyarrow.map", pa.Field, pa.Field, bool)(pa.map_)
builder("pyarrow.dictionary", pa.DataType, pa.DataType, bool)(pa.dictionary)
builder("pyarrow.only_chunk", pa.ChunkedArray)(lambda data: data.chunk(0))
