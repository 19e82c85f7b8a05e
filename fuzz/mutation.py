"""Changes that keep an input well formed, and so reach the checks behind the parser."""

import copy
import json
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

Slot = tuple[Any, Any]
"""A list or a dict, and a position or a key in it."""

NUMBERS = (0, 1, -1, 2, 7, 255, 2**31 - 1, 2**31, 2**63 - 1, 2**63, -(2**63), 10**400, 0.5, 1e308, float("inf"))
TEXTS = ("", "x" * 300, "\ud800", "\0", "\r", "\n", "\x1b[", "..", "/", "é")
_AWKWARD: Sequence[object] = (None, True, [], {}, [[]], *NUMBERS, *TEXTS, float("nan"))


def edit(slots: Sequence[Slot], chance: Random, pick: Callable[[Any], object]) -> None:
    """Drops, repeats or replaces one part. `pick` is given the old part, and supplies another."""
    holder, key = chance.choice(slots)
    action = chance.random()
    if action < 0.1:
        del holder[key]
    elif action < 0.2 and isinstance(holder, list):
        holder.insert(key, copy.deepcopy(holder[key]))
    elif action < 0.4:
        other, other_key = chance.choice(slots)
        holder[key] = copy.deepcopy(other[other_key])
    else:
        holder[key] = copy.deepcopy(pick(holder[key]))


def json_lines(data: bytes, chance: Random) -> bytes | None:
    try:
        documents = [json.loads(line) for line in data.splitlines()]
        if documents:
            edit(_slots(documents), chance, lambda _: chance.choice(_AWKWARD))
        return to_lines(*documents)
    except (ValueError, RecursionError):
        return None


def to_lines(*documents: object) -> bytes:
    return "".join(json.dumps(document) + "\n" for document in documents).encode()


def splicing(*words: str) -> Callable[[bytes, Random], bytes]:
    """Inserts a grammar's words, which coverage cannot lead to when a regular expression does the reading."""

    def mutate(data: bytes, chance: Random) -> bytes:
        at = chance.randint(0, len(data))
        inserted = "".join(chance.choices(words, k=chance.randint(1, 3))).encode()
        return data[:at] + inserted + data[at + chance.choice((0, 0, 1, 4)) :]

    return mutate


def _slots(holder: Any) -> list[Slot]:
    keys = holder if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ()
    return [slot for key in keys for slot in ((holder, key), *_slots(holder[key]))]
