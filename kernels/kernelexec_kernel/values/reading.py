"""From a file, which need not be trusted, to a value."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, BinaryIO

from . import kinds
from .kinds import MAX_DEPTH, DecodeError, Part, require
from .layout import (
    ARGUMENT,
    BIG_INT,
    BYTES,
    CONTAINER_TAGS,
    DICT,
    FALSE,
    FLOAT,
    INT,
    ITEMS,
    LIST,
    MAX_KEY_INT_BYTES,
    NODE,
    NONE,
    PACKED,
    PICKLE,
    RAW,
    REFERENCE,
    SHARED,
    SHORT_STR,
    SIGNATURE,
    SIZE,
    STR,
    TAGGED_FLOAT,
    TAGGED_INT,
    TRUE,
    TUPLE,
    UNSHARED,
)

CONTAINER_TYPES = {tag: cls for cls, tag in CONTAINER_TAGS.items()}


def load(file: BinaryIO, *, allow_pickle: bool = False) -> object:
    """Reads the value in a seekable file. Without `allow_pickle` the file need not be trusted."""
    try:
        reader = Reader(file, allow_pickle)
        value = reader.read(0, SHARED)
        require(reader.position == len(reader.tree) and not reader.unread, "the file goes on after the value")
        require(not reader.loose_parts, "the file holds a part of a value on its own")
    except DecodeError:
        raise
    except Exception as error:
        raise _malformed("the file", error) from error
    return value


def _malformed(what: str, error: Exception) -> DecodeError:
    return DecodeError(f"cannot load {what}: {type(error).__name__}: {error!s:.300}")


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
        self.position = self.deepest = self.loose_parts = 0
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
            wanted = types[position] if position < len(types) else rest
            if not isinstance(args[-1], wanted):
                raise DecodeError(f"cannot load {kind} from {type(args[-1]).__name__}")
            self.loose_parts -= wanted is not object and isinstance(args[-1], Part)
        try:
            value = build(*args)
        except DecodeError:
            raise
        except Exception as error:
            raise _malformed(kind, error) from error
        self.loose_parts += isinstance(value, Part)
        return value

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
