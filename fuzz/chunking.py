"""Cuts an input as a stream might deliver it."""

import zlib
from random import Random
from typing import AnyStr


def pieces(whole: AnyStr) -> list[AnyStr]:
    """The cuts depend on the input alone, so that a finding can be replayed."""
    chance = Random(zlib.crc32(ascii(whole).encode()))
    longest = chance.choice((1, 3, 16, 200)) + len(whole) // 20
    found, start = [], 0
    while start < len(whole):
        size = chance.randint(1, longest)
        found.append(whole[start : start + size])
        start += size
    return found
