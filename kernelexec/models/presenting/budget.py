"""Fitting the sections of a text into a number of characters."""

from collections.abc import Sequence
from dataclasses import dataclass

_LEFT_OUT = "[More was cut]"
_SHORTEST_USEFUL = 100
"""With less than this, a section is little but its label and the mark of the cut."""


@dataclass(frozen=True, eq=False)
class Section:
    text: str
    rank: int
    """Lower ranks are given room first."""
    share: float = 0
    """The part of the remaining room that it may take before the rest is shared evenly."""


def cut(text: str, limit: int) -> str:
    """At most `limit` characters: the head and the tail, with a mark between them."""
    if len(text) <= limit:
        return text
    mark = "\n[… {} characters cut …]\n"
    longest_mark = len(mark.format(len(text)))
    if limit < 2 * longest_mark:
        return f"{text[: limit - 1]}…"
    kept = limit - longest_mark
    return text[: kept - kept // 2] + mark.format(len(text) - kept) + text[-(kept // 2) :]


def fit(sections: Sequence[Section], limit: int) -> str:
    """The sections in their order, each starting a line, in at most `limit` characters."""
    sections = [section for section in sections if section.text]
    if sum(len(section.text) + 1 for section in sections) - 1 <= limit:
        return "\n".join(section.text for section in sections)
    ranked = sorted(sections, key=lambda section: section.rank)
    sizes = _allot(ranked, limit)
    ending = []
    spare = limit - len(_LEFT_OUT) - 1
    if len(sizes) < len(ranked) and spare >= _least(ranked[0]):
        sizes, ending = _allot(ranked, spare), [_LEFT_OUT]
    return "\n".join([*(cut(section.text, sizes[section]) for section in sections if section in sizes), *ending])


def _least(section: Section) -> int:
    return min(len(section.text), _SHORTEST_USEFUL)


def _allot(ranked: Sequence[Section], limit: int) -> dict[Section, int]:
    """How many characters each section gets. Those that there is no room for are missing."""
    sizes = {ranked[0]: min(_least(ranked[0]), limit)}
    room = limit - sizes[ranked[0]]

    def grow(section: Section, most: int) -> None:
        nonlocal room
        extra = min(len(section.text) - sizes[section], most)
        sizes[section] += extra
        room -= extra

    for section in ranked:
        if section not in sizes:
            if _least(section) >= room:
                break
            sizes[section] = _least(section)
            room -= sizes[section] + 1
        grow(section, int(room * section.share))
    # Smallest need first, so that what a short section leaves goes to the long ones.
    by_need = sorted(sizes, key=lambda section: len(section.text) - sizes[section])
    for done, section in enumerate(by_need):
        grow(section, room // (len(by_need) - done))
    return sizes
