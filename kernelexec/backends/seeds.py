"""Seeds: a context's variables, sent only when they are new to a session or have changed."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelexec.background import offload
from kernelexec.errors import VariableError
from kernelexec.packing import check_name
from kernelexec_kernel import values

Digests = dict[str, str | None]
"""This has the digest that was sent for each name, and under `_initial(name)` that of the seed that it replaced."""


class Seed:
    """A context's variable: an initial one, which the context was built with, or one that was set later."""

    def __init__(self, name: str, value: object, *, forced: bool = False, replaces: str | None = None) -> None:
        self.name = check_name(name)
        self.value = value
        self.forced = forced
        """If this is true, the seed is sent even to a session that was last seeded with the same value."""
        self.replaces = replaces
        """This is the digest of the context's initial seed, which a context that is built again will bring."""
        self.repeated = False
        """This is set once the seed has been offered. It is no news then, and serves only a session that has none."""
        self.digest: str | None = None

    def compute_digest(self) -> str:
        if self.digest is None:
            try:
                self.digest = values.digest(self.value)
            except values.EncodeError as error:
                raise VariableError(f"The value of {self.name!r} cannot be sent: {error}") from error
        return self.digest


@dataclass(frozen=True)
class SeedOffer:
    """Another process's seed: its digest, with its value only if the sender thinks that this one lacks it."""

    digest: str
    forced: bool
    value: Any = None
    """On the way this is in the transport's own form. `OfferedSeeds` needs it as a `Seed`."""
    replaces: str | None = None
    repeated: bool = False


Offers = dict[str, SeedOffer]


class MissingSeedsError(VariableError):
    """The server did nothing, because it was offered seeds whose values it does not have."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(f"Send the request again with the values of these seeds: {', '.join(names):.2000}")
        self.names = names


class OfferedSeeds:
    """The values that other processes last sent as one session's seeds."""

    def __init__(self) -> None:
        self._latest: dict[str, Seed] = {}

    def accept(self, seeds: Mapping[str, Seed | SeedOffer]) -> dict[str, Seed]:
        """Returns the seeds with their values, or raises `MissingSeedsError`.

        Call it in the session's turn, so that no other client's seeds come in between.
        """
        offers = {name: each for name, each in seeds.items() if isinstance(each, SeedOffer)}
        held = {
            name: seed for name, seed in self._latest.items() if name in offers and seed.digest == offers[name].digest
        }
        if missing := [name for name, offer in offers.items() if name not in held and offer.value is None]:
            raise MissingSeedsError(missing)
        for name, offer in offers.items():
            seed = self._latest[name] = copy.copy(held.get(name) or offer.value)
            seed.digest, seed.forced = offer.digest, offer.forced
            seed.replaces, seed.repeated = offer.replaces, offer.repeated
        return {name: each if isinstance(each, Seed) else self._latest[name] for name, each in seeds.items()}


class SessionSeeds:
    """A session's latest seeds, and which of them each language has been given.

    Only `sent` is saved. So a session that has woken takes any seed, and `unsent` sees which ones are old.
    """

    def __init__(self) -> None:
        self._latest: dict[str, Seed] = {}
        self._initial: Digests = {}
        self._only_if_missing: set[str] = set()
        self._times_sent = Counter[str]()
        self.sent: defaultdict[str, Digests] = defaultdict(dict)

    async def offer(self, seeds: Mapping[str, Seed]) -> None:
        if any(seed.digest is None for seed in seeds.values()):
            await offload(lambda: [seed.compute_digest() for seed in seeds.values()])
        for name, seed in seeds.items():
            if seed.repeated:
                self._offer_again(name, seed)
            elif seed.forced:
                self._set(name, seed)
            else:
                self._offer_initial(name, seed)
            seed.repeated = True

    def _offer_again(self, name: str, seed: Seed) -> None:
        if name not in self._latest:
            self._latest[name] = seed
            self._only_if_missing.add(name)
            if seed.replaces:
                self._initial[name] = seed.replaces

    def _set(self, name: str, seed: Seed) -> None:
        for sent in self.sent.values():
            if name in sent:
                sent.setdefault(_initial(name), sent.pop(name))
        if seed.replaces:
            self._initial[name] = seed.replaces
        self._take(name, seed)

    def _offer_initial(self, name: str, seed: Seed) -> None:
        latest, earlier = self._latest.get(name), self._initial.get(name)
        self._initial[name] = seed.digest
        if earlier not in (None, seed.digest):
            for sent in self.sent.values():
                sent.pop(_initial(name), None)
        elif latest and (latest.forced or (earlier and latest.digest != seed.digest)):
            return  # A value has been set since.
        self._take(name, seed)

    def _take(self, name: str, seed: Seed) -> None:
        self._latest[name] = seed
        self._only_if_missing.discard(name)
        if seed.forced:
            del self._times_sent[name]

    def inherit(self, other: "SessionSeeds") -> None:
        self._latest, self._initial = dict(other._latest), dict(other._initial)
        self._only_if_missing = set(other._only_if_missing)

    def withdraw(self, seed: Seed) -> None:
        """Forgets a seed that the kernel refused, so that it does not fail calls that did not bring it."""
        del self._latest[seed.name], self._times_sent[seed.name]
        seed.repeated = False

    def unsent(self, language: str) -> list[Seed]:
        sent = self.sent[language]

        def is_news(name: str, seed: Seed) -> bool:
            return name not in self._only_if_missing and seed.digest not in (sent[name], sent.get(_initial(name)))

        return [seed for name, seed in self._latest.items() if seed.forced or name not in sent or is_news(name, seed)]

    def mark_sent(self, language: str, seed: Seed) -> None:
        sent, key = self.sent[language], _initial(seed.name)
        initial = self._initial.get(seed.name) or sent.get(key) or sent.get(seed.name)
        sent[seed.name] = seed.digest
        sent.pop(key, None)
        if initial not in (None, seed.digest):
            sent[key] = initial
        seed.forced = False
        self._times_sent[seed.name] += 1

    def has_come_back(self, name: str, value: object) -> bool:
        """Tells whether a variable's value is a seed that has been applied again, in place of the cells' work."""
        return self._times_sent[name] > 1 and Seed(name, value).compute_digest() == self._latest[name].digest


def _initial(name: str) -> str:
    return f"initial {name}"  # No variable has a space in its name.
