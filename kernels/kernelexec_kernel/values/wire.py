"""The file: a signature, the large buffers in order of use, the tree of tagged values, and the tree's size."""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO

from . import kinds, standard
from .kinds import MAX_DEPTH, DecodeError, EncodeError, Node, Options, Raw, ShapeError, require

SIGNATURE = b"KXV\x01"
NONE, TRUE, FALSE, INT, FLOAT, SHORT_STR, BIG_INT, STR, BYTES, RAW, REFERENCE, NODE, PICKLE = b"NTFifsISBRrnp"
LIST, TUPLE, SET, FROZENSET, DICT, PACKED, ITEMS = b"ltezd#*"
CONTAINER_TAGS: dict[type, int] = {list: LIST, tuple: TUPLE, set: SET, frozenset: FROZENSET, dict: DICT}
CONTAINER_TYPES = {tag: cls for cls, tag in CONTAINER_TAGS.items()}
TAGGED_INT, TAGGED_FLOAT, SIZE = struct.Struct("<Bq"), struct.Struct("<Bd"), struct.Struct("<Q")
MAX_KEY_INT_BYTES = 65_536 // 8 + 1
MAX_REPEATED_KEY_BYTES = 1 << 20
# Where references to earlier values may stand: here and below, only below, or nowhere.
SHARED, ARGUMENT, UNSHARED = range(3)


def dump(value: object, file: BinaryIO, *, allow_pickle: bool = False) -> None:
    """Write `value` to a seekable file. With `allow_pickle`, what has no data-only form goes by cloudpickle."""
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


def load(file: BinaryIO, *, allow_pickle: bool = False) -> object:
    """Read the value in a seekable file. Without `allow_pickle` the file need not be trusted."""
    try:
        reader = Reader(file, allow_pickle)
        value = reader.read(0, SHARED)
        require(reader.position == len(reader.tree) and not reader.unread, "the file goes on after the value")
    except DecodeError:
        raise
    except Exception as error:
        raise _malformed("the file", error) from error
    return value


def _malformed(what: str, error: Exception) -> DecodeError:
    return DecodeError(f"cannot load {what}: {type(error).__name__}: {error!s:.300}")


def encode_scalar(value: Any) -> bytes | None:
    """The bytes of a value that is too small to be worth sharing."""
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
    """The tag and the pieces of a value that is one run of bytes."""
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


class Reader:
    def __init__(self, file: BinaryIO, allow_pickle: bool) -> None:
        self.file: Any = file
        self.unread = file.seek(0, io.SEEK_END)
        file.seek(0)
        require(self.unread >= 12 and self.take(4) == SIGNATURE, "the file does not start as a file of values does")
        file.seek(-SIZE.size, io.SEEK_END)
        (size,) = SIZE.unpack(self.take(SIZE.size))
        file.seek(len(SIGNATURE) + max(self.unread - size, 0))
        self.tree = self.take(size)
        file.seek(len(SIGNATURE))
        self.position = self.deepest = 0
        self.seen: list[tuple[object, int]] = []
        self.pickled = io.BytesIO()
        self.unpickler = pickle.Unpickler(self.pickled) if allow_pickle else None

    def take(self, size: int, *, raw: bool = False) -> Any:
        require(0 <= size <= self.unread, "the file is cut short")
        self.unread -= size
        if raw:
            import numpy as np

            data = np.empty(size, np.uint8)
            view = data.data
            while view and (count := self.file.readinto(view)):
                view = view[count:]
            require(not view, "the file is cut short")
            return data
        content = self.file.read(size)
        while len(content) < size and (more := self.file.read(size - len(content))):
            content += more
        require(len(content) == size, "the file is cut short")
        return content

    def number(self) -> int:
        self.position += SIZE.size
        return SIZE.unpack_from(self.tree, self.position - SIZE.size)[0]  # type: ignore[no-any-return]

    def text(self) -> str:
        start = self.position + 1
        self.position = start + self.tree[start - 1]
        return str(self.tree[start : self.position], "utf-8", "surrogatepass")

    def read(self, depth: int, mode: int) -> Any:
        tag = self.tree[self.position]
        self.position += 1
        if tag == SHORT_STR:
            return self.text()
        if tag in (INT, FLOAT):
            self.position += 8
            return (TAGGED_INT if tag == INT else TAGGED_FLOAT).unpack_from(self.tree, self.position - 9)[1]
        if tag in (NONE, TRUE, FALSE):
            return None if tag == NONE else tag == TRUE
        if tag == REFERENCE:
            require(mode == SHARED, "a reference stands where none may")
            value, height = self.seen[self.number()]
            # A chain of references can nest deeply enough to overflow the C stack when the value is freed.
            self.reach(depth + height)
            return value
        outer, self.deepest = self.deepest, 0
        self.reach(depth)
        value = self.compound(tag, depth, mode)
        if mode == SHARED:
            self.seen.append((value, self.deepest - depth))
        self.reach(outer)
        return value

    def reach(self, depth: int) -> None:
        if depth > self.deepest:
            self.deepest = depth
            if depth > MAX_DEPTH:
                raise DecodeError(f"the value is nested more than {MAX_DEPTH} levels deep")

    def compound(self, tag: int, depth: int, mode: int) -> Any:
        inner = UNSHARED if mode == UNSHARED else SHARED
        if tag in (LIST, TUPLE):
            items = self.items(depth + 1, inner)
            return items if tag == LIST else tuple(items)
        if tag in CONTAINER_TYPES:
            keys = self.items(depth + 1, UNSHARED)
            kinds.check_hashes(keys)
            if tag != DICT:
                return CONTAINER_TYPES[tag](keys)
            values = self.items(depth + 1, inner, keys)
            require(len(keys) == len(values), "a dict's keys and values differ in number")
            return dict(zip(keys, values))
        if tag == NODE:
            return self.node(depth, mode)
        require(tag in (STR, BYTES, BIG_INT, RAW, PICKLE), "the file holds an unknown tag")
        data = self.take(self.number(), raw=tag == RAW)
        if tag == BIG_INT:
            require(mode != UNSHARED or len(data) <= MAX_KEY_INT_BYTES, "an integer in a key is too large")
            return int.from_bytes(data, "little", signed=True)
        if tag == PICKLE:
            return self.unpickle(data)
        return str(data, "utf-8", "surrogatepass") if tag == STR else data

    def node(self, depth: int, mode: int) -> Any:
        kind = self.text()
        build, types, rest, opaque = kinds.find_builder(kind)
        args = []
        for position in range(self.number()):
            args.append(self.read(depth + 1, ARGUMENT if opaque and mode != UNSHARED else UNSHARED))
            if not isinstance(args[-1], types[position] if position < len(types) else rest):
                raise DecodeError(f"cannot load {kind} from {type(args[-1]).__name__}")
        try:
            return build(*args)
        except DecodeError:
            raise
        except Exception as error:
            raise _malformed(kind, error) from error

    def items(self, depth: int, mode: int, keys: Sequence[Any] = ()) -> list[Any]:
        tag = self.tree[self.position]
        self.position += 1
        if tag == PACKED:
            items = self.read(depth, UNSHARED) if self.tree[self.position] == NODE else None
            if not isinstance(items, list):
                raise DecodeError("packed items are not a list")
            return items
        require(tag == ITEMS, "the file holds an unknown tag")
        items = []
        try:
            for _ in range(self.number()):
                items.append(self.read(depth, mode))
        except DecodeError as error:
            key = keys[len(items)] if len(items) < len(keys) else len(items)
            error.where = kinds.step(key) + error.where
            raise
        return items

    def unpickle(self, data: bytes) -> object:
        if self.unpickler is None:
            raise DecodeError("the file holds a pickled object, and pickles are not allowed")
        self.pickled.__init__(data)  # type: ignore[misc]
        try:
            return self.unpickler.load()
        except Exception as error:
            raise _malformed("a pickled object", error) from error
