"""Seeds: a context's variables, sent only when they are new to a session or have changed."""

from collections import defaultdict
from collections.abc import Mapping

from kernelexec.errors import VariableError
from kernelexec.packing import check_name
from kernelexec_kernel import values

Digests = dict[str, str | None]


class Seed:
    """A context's variable, which is sent only when it is new to a session or has changed."""

    def __init__(self, name: str, value: object, *, forced: bool = False) -> None:
        self.name = check_name(name)
        self.value = value
        self.forced = forced
        """If this is true, the seed is sent even to a session that was last seeded with the same value."""
        self.digest: str | None = None

    def compute_digest(self) -> str:
        if self.digest is None:
            try:
                self.digest = values.digest(self.value)
            except values.EncodeError as error:
                raise VariableError(f"The value of {self.name!r} cannot be sent: {error}") from error
        return self.digest


class SessionSeeds:
    """A session's latest seeds, and which of them each language has been given."""

    def __init__(self) -> None:
        self._latest: dict[str, Seed] = {}
        self.sent: defaultdict[str, Digests] = defaultdict(dict)

    def offer(self, seeds: Mapping[str, Seed]) -> None:
        for name, seed in seeds.items():
            if seed.forced and self._latest.get(name) is not seed:
                for digests in self.sent.values():
                    digests.pop(name, None)
            self._latest[name] = seed

    def inherit(self, other: "SessionSeeds") -> None:
        self._latest = dict(other._latest)

    def withdraw(self, seed: Seed) -> None:
        """Forgets a seed that the kernel refused, so that it does not fail calls that did not bring it."""
        del self._latest[seed.name]

    def unsent(self, language: str) -> list[Seed]:
        sent = self.sent[language]
        return [seed for name, seed in self._latest.items() if seed.forced or sent.get(name) != seed.digest]

    def mark_sent(self, language: str, seed: Seed) -> None:
        self.sent[language][seed.name] = seed.digest
        seed.forced = False
