"""Keeps the order of sets. It depends on a set's history, which pickle drops, so this copies the table's layout."""

from __future__ import annotations

import array
import ctypes
import gc
import io
import itertools
import operator
import pickle
import sys
import zlib
from functools import partial
from typing import Any

from kernelexec_kernel.workers.python.introspection import package_of
from kernelexec_kernel.workers.python.saving.losses import ChangedError

Layout = tuple[str, int, int, bytes, bytes, list[Any]]
"""This has the interpreter, the table's size, where `pop` goes on, the slots in use, their hashes and elements."""

_INTERPRETER = f"{sys.implementation.cache_tag}{sys.abiflags}"
_DELETED = -1  # The hash in the slot of an element that was removed.
_MOST_SLOTS, _MOST_LAYOUTS = 2**20, 20_000
_SETS = frozenset(map(id, (set, frozenset)))
_PLAIN = ("builtins", "__main__")


class _Header(ctypes.Structure):
    """The fields of CPython's `PySetObject`."""

    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")]


class Setting:
    """Loads as a setting that orders the sets which a pickler has written so far, wherever they are."""

    def __init__(self, pickler: Any) -> None:
        self._pickler = pickler

    def __reduce__(self) -> Any:
        layouts: list[tuple[Any, Layout]] = []
        others = []
        for each in _pickled_sets(self._pickler) if self._pickler.file.may_have_sets else ():
            if len(each) > 1 and len(layouts) < _MOST_LAYOUTS and (layout := layout_of(each)):
                layouts.append((each, layout))
            elif len(each) > 1 and _is_plain(each):
                others.append(each)
        return list, ([partial(restore, layouts, others, _checksum(others))],)


def _pickled_sets(pickler: Any) -> list[Any]:
    """Finds the sets that a second memo adds a reference to. To list a memo would take several times its memory."""
    objects = gc.get_objects()
    sets = list(itertools.compress(objects, map(_SETS.__contains__, map(id, map(type, objects)))))
    before, second = list(map(sys.getrefcount, sets)), pickle.Pickler(io.BytesIO())
    second.memo = pickler.memo
    return list(itertools.compress(sets, list(map(operator.gt, map(sys.getrefcount, sets), before))))


def layout_of(value: Any) -> Layout | None:
    header = _header(value)
    if not header or header.mask >= _MOST_SLOTS:
        return None
    table = array.array("q", ctypes.string_at(header.table, 16 * (header.mask + 1)))
    keys, hashes = table[::2], table[1::2]
    slots = array.array("q", itertools.compress(itertools.count(), keys)).tobytes()
    in_use = array.array("q", itertools.compress(hashes, keys)).tobytes()
    return _INTERPRETER, len(keys), header.finger, slots, in_use, list(value)


def restore(layouts: list[tuple[Any, Layout]], others: list[Any], checksum: int) -> None:
    """Orders the sets that have a layout, and checks the others. Raises `ChangedError` if an order has changed."""
    variables = {id(value): f"`{name}`" for name, value in list(vars(sys.modules["__main__"]).items())}
    changed = []
    for target, layout in layouts:
        arrange(target, layout)
        if (id(target) in variables or _is_plain(target)) and not all(map(_is_same, target, layout[-1])):
            changed.append(target)
    if _checksum(others) != checksum:
        changed += others
    if names := ", ".join(dict.fromkeys(variables.get(id(each), "some inside variables") for each in changed)):
        raise ChangedError(f"These sets have the same members, but may have another order: {names}.")


def _is_same(first: Any, second: Any) -> bool:
    return first is second or bool(first == second) or (first != first and second != second)  # The last is for NaN.


def _is_plain(value: Any) -> bool:
    """Tells a set that a cell may read from one of a library's own objects, whose order nobody sees."""
    kind: Any = type(next(iter(value), None))
    return package_of(kind) in _PLAIN or kind.__hash__ is not object.__hash__


def _checksum(sets: list[Any]) -> int:
    return zlib.crc32(array.array("q", map(hash, itertools.chain.from_iterable(sets))))


def arrange(target: Any, layout: Layout) -> None:
    """Moves a set's elements to the slots that they had, unless their hashes are not what they were."""
    interpreter, size, finger, slots, hashes, order = layout
    if interpreter != _INTERPRETER or type(target) not in (set, frozenset) or not (header := _header(target)):
        return
    places, codes = array.array("q", slots), array.array("q", hashes)
    try:
        own = {each: each for each in target}  # Pickle makes a second object of a number.
        elements = [own[each] for each in order]
        if len(elements) != len(target) or list(map(hash, elements)) != [each for each in codes if each != _DELETED]:
            return
    except Exception:  # An element is not equal to its copy, or cannot be hashed yet.
        return
    table, addresses = array.array("q", bytes(16 * size)), map(id, elements)
    deleted = ctypes.c_ssize_t.in_dll(ctypes.pythonapi, "_PySet_Dummy").value
    for slot, code in zip(places, codes):
        table[2 * slot], table[2 * slot + 1] = deleted if code == _DELETED else next(addresses), code
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
    if len(set(map(id, elements))) != len(target) or not (new := allocate(16 * size)):
        return
    ctypes.memmove(new, table.buffer_info()[0], 16 * size)
    old, header.table, header.mask, header.fill, header.finger = header.table, new, size - 1, len(slots) // 8, finger
    if not 0 <= old - id(target) < set.__basicsize__:  # A small table is a part of the object.
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))(old)


def _header(value: Any) -> _Header | None:
    """Returns None under an interpreter whose sets are built otherwise."""
    if sys.implementation.name != "cpython" or "t" in sys.abiflags or sys.maxsize < 2**32:
        return None
    header = _Header.from_address(id(value) + object.__basicsize__)
    apart = value.__sizeof__() - set.__basicsize__
    return header if header.used == len(value) and 16 * (header.mask + 1) == (apart or 128) else None
