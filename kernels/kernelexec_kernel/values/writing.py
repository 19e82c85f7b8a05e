"""From a value to a file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, BinaryIO

from . import kinds, standard
from .kinds import MAX_DEPTH, EncodeError, Node, Options, Raw, ShapeError
from .layout import (
    ARGUMENT,
    BIG_INT,
    BYTES,
    CONTAINER_TAGS,
    FLOAT,
    INT,
    ITEMS,
    MAX_KEY_INT_BYTES,
    PACKED,
    PICKLE,
    RAW,
    REFERENCE,
    SHARED,
    SIGNATURE,
    SIZE,
    STR,
    TAGGED_FLOAT,
    TAGGED_INT,
    UNSHARED,
)

MAX_REPEATED_KEY_BYTES = 1 << 20


def dump(value: object, file: BinaryIO, *, allow_pickle: bool = False) -> None:
    """Writes `value` to a seekable file. With `allow_pickle`, what has no data-only form goes by cloudpickle."""
    start = file.tell()
    writer = Writer(file, Options(allow_pickle))
    try:
        writer.write(value, 0, SHARED)
    except (ShapeError, RecursionError) as error:
        if not allow_pickle:
            raise error if isinstance(error, ShapeError) else EncodeError("the value is nested too deeply") from None
        file.seek(start)
        file.truncate()
        writer = Writer(file, Options(allow_pickle))
        writer.blob(PICKLE, [writer.pickles.dumps(value)])
    writer.emit(writer.tree + SIZE.pack(len(writer.tree)))


def encode_scalar(value: Any) -> bytes | None:
    """Returns the bytes of a value that is too small to be worth sharing."""
    cls = type(value)
    if cls is str and len(value) < 64:
        text: bytes = value.encode("utf-8", "surrogatepass")
        return b"s%c%b" % (len(text), text)
    if cls is int and value.bit_length() < 64:
        return TAGGED_INT.pack(INT, value)
    if cls is float:
        return TAGGED_FLOAT.pack(FLOAT, value)
    if cls is bool:
        return b"T" if value else b"F"
    return b"N" if value is None else None


def encode_blob(value: Any) -> tuple[int, Any] | None:
    """Returns the tag and the pieces of a value that is one run of bytes."""
    cls = type(value)
    if cls is str:
        return STR, [value.encode("utf-8", "surrogatepass")]
    if cls is bytes:
        return BYTES, [value]
    if cls is int:
        return BIG_INT, [value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]
    return (RAW, value.pieces) if cls is Raw else None


class Writer:
    def __init__(self, file: BinaryIO, options: Options) -> None:
        self.file, self.options = file, options
        self.tree = bytearray()
        self.pickles = kinds.Pickles()
        # By id: number, height and the value itself, which keeps the id taken. None while it is being written.
        self.seen: dict[int, tuple[int, int, object] | None] = {}
        self.large_keys: dict[int, object] = {}
        self.count = self.deepest = 0
        self.emit(SIGNATURE)

    def emit(self, data: Any) -> int:
        view = memoryview(data)
        done = 0
        while done < len(view):  # An unbuffered file may take only a part.
            done += self.file.write(view[done:])
        return done

    def blob(self, tag: int, pieces: Any) -> None:
        self.tree += TAGGED_INT.pack(tag, sum(map(self.emit, pieces)))

    def write(self, value: Any, depth: int, mode: int) -> None:
        scalar = encode_scalar(value)
        if scalar:
            self.tree += scalar
            return
        key = id(value)
        if mode == SHARED and key in self.seen:
            entry = self.seen[key]
            if entry is None:
                raise ShapeError(f"cannot send a {type(value).__name__} that contains itself (a cycle)")
            self.reach(depth + entry[1])
            self.tree += TAGGED_INT.pack(REFERENCE, entry[0])
        elif mode == SHARED:
            self.seen[key] = None
            outer, self.deepest = self.deepest, 0
            self.compound(value, depth, mode)
            self.seen[key] = (self.count, self.deepest - depth, value)
            self.count += 1
            self.reach(outer)
        else:
            if key in self.large_keys:
                raise ShapeError("cannot send keys that repeat a part larger than 1 MB")
            start = len(self.tree)
            self.compound(value, depth, mode)
            if len(self.tree) - start > MAX_REPEATED_KEY_BYTES and isinstance(value, (tuple, frozenset)):
                self.large_keys[key] = value

    def reach(self, depth: int) -> None:
        if depth > self.deepest:
            self.deepest = depth
            if depth > MAX_DEPTH:
                raise ShapeError(f"cannot send a value nested more than {MAX_DEPTH} levels deep")

    def compound(self, value: Any, depth: int, mode: int) -> None:
        self.reach(depth)
        cls = type(value)
        inner = UNSHARED if mode == UNSHARED else SHARED
        if cls in CONTAINER_TAGS:
            self.tree.append(CONTAINER_TAGS[cls])
            if cls is list or cls is tuple:
                self.items(value, depth + 1, inner)
            else:
                keys = list(value)
                self.items(keys, depth + 1, UNSHARED)
                if cls is dict:
                    self.items(list(value.values()), depth + 1, inner, keys)
        elif cls is Node:
            self.tree += b"n%c%b" % (len(value.kind), value.kind.encode()) + SIZE.pack(len(value.args))
            inner = ARGUMENT if mode != UNSHARED and kinds.find_builder(value.kind).opaque else UNSHARED
            try:
                for argument in value.args:
                    self.write(argument, depth + 1, inner)
            except EncodeError as error:
                error.where = value.where + error.where
                raise
        elif blob := encode_blob(value):
            if cls is int and mode == UNSHARED and len(blob[1][0]) > MAX_KEY_INT_BYTES:
                raise ShapeError("cannot send a key, range or Fraction with an integer of more than 65,536 bits")
            self.blob(*blob)
        else:
            try:
                reduced = kinds.reduce(value, self.options)
            except kinds.Unsupported as reason:
                if not self.options.allow_pickle:
                    raise kinds.refusal(value, str(reason) or "it has no data-only form") from None
                self.blob(PICKLE, [self.pickles.dumps(value)])
            else:
                self.compound(reduced, depth, mode)

    def items(self, items: Sequence[Any], depth: int, mode: int, keys: Sequence[Any] | None = None) -> None:
        if packed := standard.pack(items, self.options):
            self.tree.append(PACKED)
            self.compound(packed, depth, UNSHARED)
            return
        self.tree += TAGGED_INT.pack(ITEMS, len(items))
        for position, item in enumerate(items):
            try:
                self.write(item, depth, mode)
            except EncodeError as error:
                error.where = kinds.step(keys[position] if keys else position) + error.where
                raise
