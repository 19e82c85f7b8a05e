"""Edits a file of values as a tree. Changes to single bytes would hardly ever hand a builder a new argument."""

import io
from collections.abc import Sequence
from random import Random
from typing import Any

from fuzz import mutation
from kernelexec_kernel.values import dump
from kernelexec_kernel.values.kinds import Node, Raw
from kernelexec_kernel.values.layout import SHARED
from kernelexec_kernel.values.reading import Reader

_PACKED_KINDS = ("scalars", "records")


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    dump(value, file)
    return file.getvalue()


def mutate(data: bytes, chance: Random, donors: Sequence[bytes]) -> bytes | None:
    def pick(old: Any) -> object:
        if isinstance(old, Raw) and (content := bytearray(old.pieces[0])):
            content[chance.randrange(len(content))] = chance.choice((0, 1, 127, 128, 255))
            return Raw([bytes(content)])
        donated = [holder[key] for holder, key in _slots(_read(chance.choice(donors)))]
        parts = [*donated, *mutation.NUMBERS, *mutation.TEXTS]
        alike = [part for part in parts if type(part) is type(old)]
        return chance.choice(alike if alike and chance.random() < 0.8 else parts)

    try:
        root = _read(data)
        mutation.edit(_slots(root), chance, pick)
        return dumps(_freeze(root[0]))
    except Exception:  # The input was no tree, or the change cannot be written.
        return None


class _Tuple(list[Any]):
    """A tuple that can be edited."""


class _Unbuilt(Reader):
    """Reads nodes as they were written, without calling their builders."""

    def take(self, size: int, *, raw: bool = False) -> Any:
        content = super().take(size)
        return Raw([content]) if raw else content

    def node(self, depth: int, mode: int) -> Any:
        start, kind = self.position, self.text()
        if kind in _PACKED_KINDS:
            self.position = start
            return super().node(depth, mode)
        return Node(kind, *(self.read(depth + 1, mode) for _ in range(self.number())))


def _read(data: bytes) -> list[Any]:
    return [_thaw(_Unbuilt(io.BytesIO(data), allow_pickle=False).read(0, SHARED))]


def _thaw(value: Any) -> Any:
    if type(value) is Node:
        node: Any = Node(value.kind)
        node.args = list(map(_thaw, value.args))
        return node
    if type(value) in (list, tuple):
        return (list if type(value) is list else _Tuple)(map(_thaw, value))
    return value


def _freeze(value: Any) -> Any:
    if type(value) is Node:
        return Node(value.kind, *map(_freeze, value.args))
    if isinstance(value, list):
        return (list if type(value) is list else tuple)(map(_freeze, value))
    return value


def _slots(value: Any) -> list[mutation.Slot]:
    holder = value.args if type(value) is Node else value if isinstance(value, list) else []
    return [slot for key, part in enumerate(holder) for slot in ((holder, key), *_slots(part))]
