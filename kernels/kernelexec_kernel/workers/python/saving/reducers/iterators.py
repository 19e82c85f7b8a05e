"""The iterators of `itertools`, which pickle refuses since Python 3.14.

They show their state in no other way, so it is read from CPython's structures. Each comes back through its
constructor, so a saved one loads in any Python.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import math
import pickle
from collections.abc import Callable
from typing import Any

from kernelexec_kernel.workers.python.saving import rebuild
from kernelexec_kernel.workers.python.saving.reducers import Reducer, Reducers, Saver

_NULL: Any = object()
_NUMBERS = {"n": ctypes.c_ssize_t, "i": ctypes.c_int}
_TEE_BLOCK = 57


def _fields(value: Any, layout: str, start: int = object.__basicsize__) -> list[Any]:
    """Reads a field for each letter: `o` for an object, which may be `_NULL`, `n` for a word, and `i` for an int.

    No pointer is followed. It has to be that of an object which the garbage collector knows this one to hold.
    """
    held = {0: _NULL, **{id(each): each for each in gc.get_referents(value)}}
    fields = []
    for place, letter in enumerate(layout):
        address = id(value) + start + place * ctypes.sizeof(ctypes.c_ssize_t)
        number = _NUMBERS.get(letter, ctypes.c_size_t).from_address(address).value
        if letter == "o" and number not in held:
            raise _unknown(value)
        fields.append(held[number] if letter == "o" else number)
    return fields


def _unknown(value: Any) -> Exception:
    return pickle.PicklingError(f"itertools.{type(value).__name__} cannot be saved in this release of Python")


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_ssize_t * count).from_address(address)) if count else []


def _reducer(layout: str, reduce: Callable[..., Any]) -> Reducer:
    """Returns a reducer that calls `reduce` with the iterator and its fields."""

    def reducer(saver: Saver, value: Any) -> Any:
        if "__reduce__" in vars(type(value)):
            return NotImplemented
        if type(value).__basicsize__ != object.__basicsize__ + len(layout) * ctypes.sizeof(ctypes.c_ssize_t):
            raise _unknown(value)
        return reduce(value, *_fields(value, layout))

    return reducer


def _after(steps: int, kind: Any, *arguments: Any) -> Any:
    return rebuild.advanced, (kind, arguments, steps)


def _as_made(value: Any, *arguments: Any) -> Any:
    return type(value), arguments


def _accumulate(_: Any, total: Any, source: Any, function: Any, initial: Any, module: int) -> Any:
    function = None if function is _NULL else function
    if total is _NULL:
        return functools.partial(itertools.accumulate, initial=initial), (source, function)
    return _after(1, itertools.accumulate, rebuild.Ahead([total], source), function)


def _chain(_: Any, sources: Any, active: Any) -> Any:
    if sources is _NULL:
        return itertools.chain, ()
    return itertools.chain.from_iterable, (sources if active is _NULL else rebuild.Ahead([active], sources),)


def _count(_: Any, small: int, other: Any, step: Any) -> Any:
    return itertools.count, (small if other is _NULL else other, step)


def _cycle(_: Any, source: Any, seen: list[Any], index: int) -> Any:
    if source is _NULL:
        return _after(2 * len(seen) + index, itertools.cycle, seen)
    return _after(len(seen), itertools.cycle, rebuild.Ahead(seen, source))


def _islice(_: Any, source: Any, following: int, stop: int, step: int, taken: int) -> Any:
    if source is _NULL:
        return itertools.islice, ((), 0)
    return itertools.islice, (source, following - taken, None if stop < 0 else max(0, stop - taken), step)


def _zip_longest(_: Any, count: int, active: int, sources: Any, last: Any, fill: Any) -> Any:
    # The tuple has a hole for each source that has ended, so it must not be indexed.
    left = [() if each is _NULL else each for each in _fields(sources, "o" * count, tuple.__basicsize__)]
    return functools.partial(itertools.zip_longest, fillvalue=fill), tuple(left if active else ())


def _product(_: Any, pools: Any, indices: int, last: Any, has_ended: int) -> Any:
    if has_ended:
        return itertools.product, ((),)
    steps = 0 if last is _NULL else 1 + _number(_words(indices, len(pools)), list(map(len, pools)))
    return _after(steps, itertools.product, *pools)


def _permutations(_: Any, pool: Any, indices: int, cycles: int, last: Any, size: int, has_ended: int) -> Any:
    if has_ended:
        return itertools.permutations, ((), 1)
    bases = [len(pool) - place for place in range(size)]
    digits = [base - left for base, left in zip(bases, _words(cycles, size))]
    return _after(0 if last is _NULL else 1 + _number(digits, bases), itertools.permutations, pool, size)


def _combinations(value: Any, pool: Any, indices: int, last: Any, size: int, has_ended: int) -> Any:
    if has_ended or last is _NULL:
        return type(value), ((), 1) if has_ended else (pool, size)
    chosen, count = _words(indices, size), len(pool)
    if type(value) is itertools.combinations_with_replacement and size:  # These match those of a larger pool.
        chosen, count = [index + place for place, index in enumerate(chosen)], count + size - 1
    to_come = sum(math.comb(count - 1 - index, size - place) for place, index in enumerate(chosen))
    return _after(math.comb(count, size) - to_come, type(value), pool, size)


def _number(digits: list[int], bases: list[int]) -> int:
    return sum(digit * math.prod(bases[place + 1 :]) for place, digit in enumerate(digits))


def _groupby(_: Any, source: Any, key: Any, group_key: Any, next_key: Any, item: Any, group: int, module: int) -> Any:
    if group_key is _NULL:
        return itertools.groupby, (source, key)
    return rebuild.groups, (source, key, group_key, [] if item is _NULL else [(next_key, item)])


def _group(value: Any, parent: Any, key: Any) -> Any:
    is_current = _fields(parent, "nnnnnn")[-1] == id(value)
    return (type(value), (parent, key)) if is_current else (iter, ((),))


def _tee(value: Any, block: Any, index: int, references: int, module: int) -> Any:
    """Reduces one of several iterators over a list of blocks. The last block stands for the source that they share."""
    ahead = []
    while True:
        source, filled, following = _fields(block, "oio")
        ahead += _fields(block, "oio" + "o" * filled)[3:]
        if following is not _NULL:
            block = following
        elif type(source) is rebuild.Ahead:  # It was loaded, and reads from a tee of its own.
            further, block = _tee(source.source, *_fields(source.source, "oinn"))[1]
            return rebuild.tee, ([*ahead[index:], *source.items, *further], block)
        else:
            return rebuild.tee, (ahead[index:], block)


_KINDS: dict[str, tuple[str, Callable[..., Any]]] = {
    "accumulate": ("oooon", _accumulate),
    "chain": ("oo", _chain),
    "combinations": ("ononi", _combinations),
    "combinations_with_replacement": ("ononi", _combinations),
    "compress": ("oo", _as_made),
    "count": ("noo", _count),
    "cycle": ("oon", _cycle),
    "dropwhile": ("ooi", lambda it, test, source, is_past: _as_made(it, ().__contains__ if is_past else test, source)),
    "filterfalse": ("oo", _as_made),
    "groupby": ("ooooonn", _groupby),
    "_grouper": ("oo", _group),
    "islice": ("onnnn", _islice),
    "permutations": ("onnoni", _permutations),
    "product": ("onoi", _product),
    "repeat": ("on", lambda it, item, left: _as_made(it, item) if left < 0 else _as_made(it, item, left)),
    "starmap": ("oo", _as_made),
    "takewhile": ("ooi", lambda it, test, source, has_ended: _as_made(it, test, () if has_ended else source)),
    "_tee": ("oinn", _tee),
    "_tee_dataobject": ("oin" + "n" * _TEE_BLOCK, lambda it, source, *_: (itertools.tee, (source, 1))),
    "zip_longest": ("nnooo", _zip_longest),
}
EXACT: Reducers = {f"itertools.{name}": _reducer(*how) for name, how in _KINDS.items()}
