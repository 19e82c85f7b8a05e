"""What a seed decides: every call and every fault, in order. Only their timing differs between runs."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from soak.reports import FILES

T = TypeVar("T")

Body = Literal["plain", "error", "chart", "flood", "late", "hang", "stubborn", "crash", "exit", "hog", "fill"]
Action = Literal[
    "run", "get", "set", "list", "write", "read", "undo", "fork", "checkpoint", "restore", "hibernate", "restart"
]
Stop = Literal["timeout", "interrupt", "cancel", "freeze"]
Victim = Literal["worker", "snapshot", "front", "keeper"]
Upheaval = Literal["kill host", "fill disk", "restart host", "kill template"]

LANGUAGES = ("python", "javascript", "typescript", "bash", "sql")
_CALLS_PER_UPHEAVAL = 500
# This share of Python cells is followed, with no pause, by one that ends the worker while its snapshot is new.
_EXITS_AT_ONCE = 0.1
_UPHEAVALS: tuple[Upheaval, ...] = ("kill host", "fill disk", "restart host", "kill template", "fill disk")
_ACTIONS: dict[Action, float] = {
    "run": 76,
    "get": 6,
    "set": 4,
    "list": 1,
    "write": 2,
    "read": 5,
    "undo": 3,
    "fork": 1,
    "checkpoint": 1.5,
    "restore": 1.5,
    "hibernate": 1.2,
    "restart": 0.2,
}
_ANYWHERE: dict[Body, float] = {"plain": 80, "error": 9, "hang": 3.5}
_PROGRAMS: dict[Body, float] = {**_ANYWHERE, "flood": 0.8, "crash": 1}
_BODIES: dict[str, dict[Body, float]] = {
    "python": {**_PROGRAMS, "chart": 0.8, "late": 2, "stubborn": 0.3, "hog": 0.5, "fill": 0.5},
    "javascript": {**_PROGRAMS, "hog": 0.3},
    "typescript": _PROGRAMS,
    "bash": {**_PROGRAMS, "late": 2, "fill": 0.5},
    "sql": _ANYWHERE,
}
_VICTIMS: dict[Victim, float] = {"worker": 5, "snapshot": 1.5, "front": 2, "keeper": 0.5}


@dataclass(frozen=True)
class Call:
    number: int
    slot: int
    """Which of the sessions it is for."""
    action: Action = "run"
    language: str = "python"
    body: Body = "plain"
    writes: str | None = None
    """This is one of `reports.FILES`."""
    atomic: bool = False
    streams: bool = False
    stop: Stop | None = None
    """What cuts the cell short. To freeze is to time out under a front that has had SIGSTOP."""
    victim: Victim | None = None
    delay: float = 0.0
    """Seconds from the start of the call to its cancellation, or to the kill of its victim."""

    @property
    def family(self) -> str:
        return family_of(self.language)

    def __str__(self) -> str:
        flags = [name for name in ("atomic", "streams") if getattr(self, name)]
        details = (
            [self.body, self.writes and f"writes {self.writes}", *flags, self.stop] if self.action == "run" else []
        )
        words = [self.action, self.language, *details, self.victim and f"kill {self.victim}"]
        return f"#{self.number} {' '.join(filter(None, words))}"


def family_of(language: str) -> str:
    return "javascript" if language == "typescript" else language


def languages_of(slot: int) -> tuple[str, ...]:
    """Most sessions use two languages, and some use all."""
    return ("python", *[LANGUAGES[1:], ("bash",), LANGUAGES[1:3], ("sql",), ("bash",)][slot % 5])


def make(seed: int, calls: int, sessions: int) -> Iterator[Call | Upheaval]:
    dice = random.Random(seed)
    rounds = max(1, calls // (_CALLS_PER_UPHEAVAL * len(_UPHEAVALS)))
    upheavals = [each for _ in range(rounds) for each in dice.sample(_UPHEAVALS, len(_UPHEAVALS))]
    due = {calls * place // (len(upheavals) + 1): each for place, each in enumerate(upheavals, 1)}
    slot, follows_python = 0, False
    for number in range(1, calls + 1):
        action = _pick(dice, _ACTIONS)
        if follows_python and dice.random() < _EXITS_AT_ONCE:
            call = Call(number, slot, body="exit")
        else:
            # Calls come in bursts, and an undo at random would seldom have a cell to take back.
            if not (action == "undo" and follows_python) and dice.random() < 0.7:
                slot = dice.randrange(sessions)
            call = _call(dice, number, slot, action)
        follows_python = (call.action, call.language) == ("run", "python")
        yield call
        if number in due:
            yield due[number]


def _call(dice: random.Random, number: int, slot: int, action: Action) -> Call:
    has_language = action in ("run", "get", "set", "list")
    language = dice.choice(languages_of(slot)) if has_language and dice.random() < 0.7 else "python"
    if (action, language) == ("set", "sql"):  # It takes only frames, which the link to the host cannot carry.
        action = "get"
    # Most calls take a few milliseconds, and those that start a kernel take hundreds.
    call = Call(number, slot, action, language, delay=10 ** dice.uniform(-3.5, -0.5))
    if dice.random() < (0.15 if action in ("undo", "fork", "checkpoint", "restore", "hibernate") else 0.015):
        call = replace(call, victim=_pick(dice, _VICTIMS))
    return _cell(dice, call) if action == "run" else call


def _cell(dice: random.Random, call: Call) -> Call:
    ways = FILES if call.language == "python" else FILES[:1]
    call = replace(
        call,
        body=_pick(dice, _BODIES[call.language]),
        writes=dice.choice(ways) if call.language != "sql" and dice.random() < 0.1 + 0.1 * len(ways) else None,
        streams=dice.random() < 0.2,
    )
    if call.language == "python" and dice.random() < (0.1 if call.body == "plain" else 0.4):
        call = replace(call, atomic=True)
    if call.body in ("hang", "stubborn"):
        # SQL streams no text, which is what shows that a cell has begun.
        once_begun: dict[Stop, float] = {} if call.language == "sql" else {"interrupt": 2, "freeze": 0.15}
        stop: Stop = _pick(dice, {"timeout": 4, "cancel": 3, **once_begun})
        return replace(call, stop=stop)
    return replace(call, stop="cancel") if dice.random() < 0.015 else call


def _pick(dice: random.Random, weights: Mapping[T, float]) -> T:
    return dice.choices(list(weights), list(weights.values()))[0]
