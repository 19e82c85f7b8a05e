"""Keeps the order of sets. It depends on a set's history, which pickle drops, so this copies the table's layout."""

from __future__ import annotations

import array
import collections
import ctypes
import gc
import itertools
import sys
from collections.abc import Iterable
from typing import Any

Layout = tuple[str, int, int, bytes, bytes, list[Any]]
"""This has the interpreter, the table's size, where `pop` goes on, the slots in use, their hashes and elements."""

_INTERPRETER = f"{sys.implementation.cache_tag}{sys.abiflags}"
_DELETED = -1  # The hash in the slot of an element that was removed.
_MOST_CONTAINERS = 20_000
_MOST_ITEMS = 100_000
_MOST_SLOTS = 2**20
_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict)


class _Header(ctypes.Structure):
    """The fields of CPython's `PySetObject`."""

    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")]


def layouts_in(value: object) -> list[tuple[Any, Layout]]:
    """Returns the sets in a variable, its containers and its objects of the cells' classes, with their layouts."""
    pending, seen, found = [value], {id(value)}, []
    for each in pending:
        if type(each) is set or type(each) is frozenset:
            if len(each) > 1 and (header := _header(each)) and header.mask < _MOST_SLOTS:
                table = array.array("q", ctypes.string_at(header.table, 16 * (header.mask + 1)))
                keys, hashes = table[::2], table[1::2]
                slots = array.array("q", itertools.compress(itertools.count(), keys)).tobytes()
                in_use = array.array("q", itertools.compress(hashes, keys)).tobytes()
                found.append((each, (_INTERPRETER, len(keys), header.finger, slots, in_use, list(each))))
        elif len(pending) < _MOST_CONTAINERS:
            parts = filter(gc.is_tracked, itertools.islice(_parts(each), _MOST_ITEMS))
            new = {id(part): part for part in itertools.islice(parts, _MOST_CONTAINERS) if id(part) not in seen}
            seen.update(new)
            pending += new.values()
    return found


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


def _parts(value: Any) -> Iterable[object]:
    """Returns only parts that are sure to be pickled with the value."""
    kind = type(value)
    if kind is list or kind is tuple:
        return list.__iter__(value) if kind is list else tuple.__iter__(value)
    if any(kind is each for each in _MAPPINGS):
        return dict.values(value)
    own = kind.__mro__[:-1]
    has_hooks = any(name in vars(each) for each in own for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
    if own and all(each.__module__ == "__main__" for each in own) and kind.__dictoffset__ and not has_hooks:
        return dict.values(object.__getattribute__(value, "__dict__"))
    return ()
