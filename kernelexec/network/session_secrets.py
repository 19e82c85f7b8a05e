"""Which secrets each session of a pool has, and how a new value reaches the forks that inherited the old one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kernelexec.network.secrets import Scrubber, Secret

_REPLACED_SETS = 4


@dataclass
class _Held:
    recent: list[Mapping[str, Secret]]
    """A value that has been replaced may still be valid, and be echoed. The present set comes last."""
    scrubber: Scrubber
    sources: dict[str, list[str]] = field(default_factory=dict)
    """Each inherited secret has the sessions through which it came, the earliest first."""


class SessionSecrets:
    """The secrets that one pool's sessions were given. They are never saved, so they last only here."""

    def __init__(self, shared: Mapping[str, Secret]) -> None:
        """Begins with only the executor's secrets, which every session has."""
        self._shared = shared
        self._shared_scrubber = Scrubber(shared)
        self._held: dict[str, _Held] = {}

    def get(self, session_id: str) -> Mapping[str, Secret] | None:
        """Returns a session's own and inherited secrets, if it has been given any."""
        return self._held[session_id].recent[-1] if session_id in self._held else None

    def scrubber(self, session_id: str) -> Scrubber:
        """Returns the scrubber for the executor's secrets, and for a session's present and recent ones."""
        return self._held[session_id].scrubber if session_id in self._held else self._shared_scrubber

    def heirs(self, session_id: str) -> list[str]:
        """Returns the forks, at any depth, that have a secret from this session."""
        return [heir for heir, held in self._held.items() if any(session_id in each for each in held.sources.values())]

    def replace(self, session_id: str, secrets: Mapping[str, Secret] | None) -> None:
        """Gives a session new secrets, and changes or removes those that its forks have from it. None does nothing."""
        earlier = self.get(session_id)
        if secrets is None or secrets == earlier:
            return
        unchanged = {name for name, secret in (earlier or {}).items() if secrets.get(name) == secret}
        held = self._set(session_id, secrets)
        held.sources = {name: sources for name, sources in held.sources.items() if name in unchanged}
        for heir in self.heirs(session_id):
            values, inherited = dict(self._held[heir].recent[-1]), self._held[heir].sources
            for name, sources in list(inherited.items()):
                if session_id not in sources or name in unchanged:
                    continue
                inherited[name] = sources[sources.index(session_id) :]
                if name in secrets:
                    values[name] = secrets[name]
                else:
                    values.pop(name, None)
            self._set(heir, values)

    def copy(self, source_id: str, fork_id: str) -> None:
        """Has a fork inherit its source's secrets."""
        if held := self._held.get(source_id):
            sources = {name: [*held.sources.get(name, ()), source_id] for name in {*held.recent[-1], *held.sources}}
            self._held[fork_id] = _Held(held.recent, held.scrubber, sources)

    def forget(self, session_id: str) -> None:
        """Drops a session's secrets. Its forks keep theirs, and follow it if it is given new ones."""
        self._held.pop(session_id, None)

    def delete(self, session_id: str) -> None:
        """Does as `forget`, but a later session with this id is a stranger to the forks."""
        self.forget(session_id)
        for heir in self.heirs(session_id):
            held = self._held[heir]
            held.sources = {name: [each for each in ids if each != session_id] for name, ids in held.sources.items()}

    def _set(self, session_id: str, secrets: Mapping[str, Secret]) -> _Held:
        held = self._held.setdefault(session_id, _Held([], self._shared_scrubber))
        earlier = [each for each in held.recent if each and each != secrets]
        held.recent = [*earlier[-_REPLACED_SETS:], secrets]
        held.scrubber = Scrubber(self._shared, *held.recent)
        return held
