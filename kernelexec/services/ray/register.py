"""The directory's copy of what each host holds. It can be rebuilt at any time by asking the hosts."""

import math
import time
from dataclasses import dataclass, field

from kernelexec.services.ray.messages import HostInfo, Setup, Survey

_REMEMBERED = 100_000
_STALE_SECONDS = 10


@dataclass(eq=False)
class Record:
    """One host."""

    info: HostInfo
    survey: Survey
    tickets: dict[str, int] = field(default_factory=dict)
    one_offs: set[str] = field(default_factory=set)
    arriving: int = 0
    """Sessions that it has been asked to admit."""
    seen: int = 0
    heard_at: float = field(default_factory=time.monotonic)

    @property
    def load(self) -> int:
        return max(0, len(self.tickets) - self.survey.stopped) + self.arriving

    @property
    def is_silent(self) -> bool:
        return time.monotonic() > self.heard_at + _STALE_SECONDS


class Register:
    def __init__(self) -> None:
        self.hosts: dict[str, Record] = {}
        self.homes: dict[str, Record] = {}
        self.buried: dict[str, None] = {}
        self._losses: dict[str, list[str]] = {}
        self._losses_matter_until = -math.inf

    @property
    def is_empty(self) -> bool:
        return not (self.hosts or (self._losses and time.monotonic() < self._losses_matter_until))

    def settle(self, session_id: str, host: Record, ticket: int, *, durable: bool = True) -> None:
        if earlier := self.homes.get(session_id):
            del earlier.tickets[session_id]
        self.homes[session_id], host.tickets[session_id] = host, ticket
        self._losses.pop(session_id, None)
        if not durable:
            host.one_offs.add(session_id)

    def update(self, host: Record, survey: Survey) -> None:
        host.survey, host.heard_at = survey, time.monotonic()
        for departure in survey.departures:
            host.seen = max(host.seen, departure.number)
            if host.tickets.get(departure.session_id) == departure.ticket:
                self._remove(departure.session_id, host, departure.losses)

    def bury(self, host: Record) -> None:
        self.hosts.pop(host.info.name, None)
        self.buried[host.info.name] = None
        _trim(self.buried)
        for session_id in list(host.tickets):
            self._remove(session_id, host, [node_loss(host.info.setup)])

    def losses_of(self, session_id: str) -> list[str]:
        return self._losses.get(session_id, [])

    def _remove(self, session_id: str, host: Record, losses: list[str]) -> None:
        del self.homes[session_id], host.tickets[session_id]
        if losses and session_id not in host.one_offs:
            self._losses[session_id] = losses
            _trim(self._losses)
            until = time.monotonic() + host.info.setup.options["ttl"]
            self._losses_matter_until = max(self._losses_matter_until, until)
        host.one_offs.discard(session_id)


def node_loss(setup: Setup) -> str:
    if setup.options["state_dir"]:
        return "The session's node was lost. The session goes on from its last checkpoint, on another node."
    return "The session's node was lost, and with it the session's variables and files. The session starts afresh."


def _trim(oldest_first: dict[str, None] | dict[str, list[str]]) -> None:
    if len(oldest_first) > _REMEMBERED:
        del oldest_first[next(iter(oldest_first))]
