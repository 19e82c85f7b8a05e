"""Finds the numbers that came from `id()`, or from the `hash()` of a plain object. Neither holds after a load."""

from __future__ import annotations

import gc
import itertools
import re
from collections.abc import Iterator
from typing import Any

from kernelexec_kernel.workers.python.introspection import base_among
from kernelexec_kernel.workers.python.saving import process
from kernelexec_kernel.workers.python.summaries import CONTAINERS

_LOWEST, _HIGHEST = 2**28, 2**48
_HASH_SHIFT = 4  # A plain object's hash is its address without the bits that are always 0.
_USES_ONE = r"(?<![\w.])(?:id|hash)\(|[(=](?:id|hash)[,)]"
_MOST_ITEMS = 50
_DEEPEST = 2


def stale_holders(variables: dict[str, Any]) -> list[str]:
    """Returns a notice that names the variables which hold such a number, if there are any."""
    if not re.search(_USES_ONE, process.code_run_here()):
        return []
    numbers = {name: set(_numbers_in(value, _DEEPEST)) for name, value in variables.items()}
    wanted = set().union(*numbers.values())
    # The collector lists only containers, and what they refer to is the rest.
    objects = gc.get_objects() if wanted else []
    live = wanted.intersection(
        map(id, itertools.chain(objects, itertools.chain.from_iterable(map(gc.get_referents, objects))))
    )
    names = ", ".join(f"`{name}`" for name, each in numbers.items() if not live.isdisjoint(each))
    return [f"Objects get new ids, so the results of id() or hash() in {names} no longer match them."] if names else []


def _numbers_in(value: Any, depth: int) -> Iterator[int]:
    """Yields the addresses that the integers at the start of a value could stand for."""
    if type(value) is int:
        if _LOWEST < value < _HIGHEST:
            yield from (value, value << _HASH_SHIFT)
    elif depth and (base := base_among(value, CONTAINERS)):
        parts: list[Any] = [dict.keys(value), dict.values(value)] if base is dict else [base.__iter__(value)]
        for each in list(itertools.chain(*(itertools.islice(part, _MOST_ITEMS) for part in parts))):
            yield from _numbers_in(each, depth - 1)
