"""Digests of content. Each part is hashed alone, so sharing and the order of sets and dicts leave no trace."""

from __future__ import annotations

import copyreg
import io
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from . import kinds, standard
from .kinds import MAX_DEPTH, EncodeError, Node, Options, Pickles, ShapeError
from .layout import CONTAINER_TAGS
from .writing import encode_blob, encode_scalar

CANONICAL = Options(allow_pickle=True, canonical=True)


def digest(value: object) -> str:
    """Returns a digest that is the same for equal values of the same types.

    Raises `EncodeError` if it cannot be sent.
    """
    try:
        content = Digester().token(value, 0)
    except (ShapeError, RecursionError):
        content = Pickles().dumps(value)
    return sha256(content).hexdigest()


class Digester:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[bytes, object] | None] = {}

    def token(self, value: Any, depth: int) -> bytes:
        if scalar := encode_scalar(value):
            return b"nan" if value != value else scalar
        if id(value) not in self.seen and depth <= MAX_DEPTH:
            self.seen[id(value)] = None
            tag, pieces = encode_blob(value) or self.parts(value, depth + 1)
            hashed = sha256(bytes([tag]))
            for piece in pieces:
                hashed.update(piece)
            self.seen[id(value)] = (b"#" + hashed.digest(), value)
        entry = self.seen.get(id(value))
        if entry is None:
            raise ShapeError("the value has a cycle or is nested too deeply")
        return entry[0]

    def tokens(self, items: Sequence[Any], depth: int, keys: Sequence[Any] = ()) -> list[bytes]:
        tokens: list[bytes] = []
        try:
            for item in items:
                tokens.append(self.token(item, depth))
        except EncodeError as error:
            error.where = kinds.step(keys[len(tokens)] if keys else len(tokens)) + error.where
            raise
        return tokens

    def parts(self, value: Any, depth: int) -> tuple[int, list[bytes]]:
        cls = type(value)
        if cls is list or cls is tuple:
            packed = standard.pack(value, CANONICAL)
            return CONTAINER_TAGS[cls], [b"*", self.token(packed, depth)] if packed else self.tokens(value, depth)
        if cls in CONTAINER_TAGS:
            keys = list(value)
            tokens = self.tokens(keys, depth)
            if cls is dict:
                tokens = list(map(bytes.__add__, tokens, self.tokens(list(value.values()), depth, keys)))
            return CONTAINER_TAGS[cls], sorted(tokens)
        try:
            node = value if cls is Node else kinds.reduce(value, CANONICAL)
        except kinds.Unsupported:
            return self.object_parts(value, depth)
        assert isinstance(node, Node)
        try:
            return 0, [self.token(part, depth) for part in (node.kind, *node.args)]
        except EncodeError as error:
            error.where = node.where + error.where
            raise

    def object_parts(self, value: Any, depth: int) -> tuple[int, list[bytes]]:
        """Digests what pickle would store, since the bytes of a pickle depend on sharing and on order."""
        try:
            by_state = not isinstance(value, (type, io.IOBase)) and type(value) not in copyreg.dispatch_table
            recipe = value.__reduce_ex__(4) if by_state else None
            if isinstance(recipe, tuple):
                parts = [list(part) if part is not None and i in (3, 4) else part for i, part in enumerate(recipe)]
                # By name, since the pickle of a class from a script or a function differs in each process.
                cls = type(value)
                name = Node("class", cls.__module__, cls.__qualname__)
                parts[0] = name if parts[0] is cls else parts[0]
                parts[1] = tuple(name if argument is cls else argument for argument in parts[1])
                if isinstance(value, (set, frozenset)) and recipe[1] == (list(value),):
                    parts[1] = set(value)
                return 1, self.tokens(parts, depth)
        except (ShapeError, RecursionError):
            raise
        except Exception:
            pass  # cloudpickle knows more types, and otherwise gives the reason.
        return 2, [Pickles().dumps(value)]
