"""Estimates how much memory values hold. It runs none of the user's code, and looks at only a sample of many items."""

from __future__ import annotations

import itertools
from typing import Any

from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.introspection import attributes, base_among, for_type
from kernelexec_kernel.workers.python.summaries import CONTAINERS

_SAMPLE = 30
_MOST_LOOKED_AT = 3000
_DEEPEST = 6


def weigh(value: Any) -> int:
    """Returns roughly the bytes that a value holds, or 0 if that cannot be told."""
    try:
        return int(_weigh(value, {}, _DEEPEST))
    except Exception:
        return 0


def _weigh(value: Any, seen: dict[int, Any], depth: int) -> float:
    if id(value) in seen or len(seen) > _MOST_LOOKED_AT or not depth:
        return 0
    seen[id(value)] = value
    if read := for_type(library.known.weights, type(value)):
        return read(value)
    if base := base_among(value, (str, bytes, bytearray, int, float)):
        return int(base.__sizeof__(value))
    if not (base := base_among(value, CONTAINERS)):
        return sum(_weigh(each, seen, depth - 1) for each in attributes(value).values())
    length, items = base.__len__(value), dict.items(value) if base is dict else base.__iter__(value)
    sample = list(itertools.islice(items, _SAMPLE))
    # An item that is there many times is held once.
    distinct = len(set(map(id, sample)))
    scale = length / distinct if distinct == len(sample) > 0 else 1
    return float(base.__sizeof__(value) + scale * sum(_weigh(each, seen, depth - 1) for each in sample))
