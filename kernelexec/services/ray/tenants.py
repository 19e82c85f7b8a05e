"""Which sessions are a host's. This is the truth, of which the directory keeps a copy."""

import itertools
import time
from dataclasses import dataclass

from kernelexec.engine.pool import Pool
from kernelexec.engine.report import Report
from kernelexec.launchers import SandboxLauncher
from kernelexec.options import Options
from kernelexec.services.ray import memory
from kernelexec.services.ray.messages import Departure, NotHere, Survey

_ARRIVAL_SECONDS = 30


class Engine(Pool):
    """A pool whose sessions may have had an earlier life on another node, and may have a later one."""

    def __init__(self, options: Options) -> None:
        super().__init__(SandboxLauncher(), options)
        self.losses: dict[str, list[str]] = {}

    def holds(self, session_id: str) -> bool:
        return session_id in self._entries or session_id in self._deletions

    def take_losses(self, session_id: str) -> list[str]:
        return self._first_report(session_id).notices

    def _first_report(self, session_id: str) -> Report:
        report = super()._first_report(session_id)
        for notice in self.losses.pop(session_id, ()):
            report.lost(notice)
        return report


@dataclass
class Tenant:
    session_id: str
    ticket: int
    expected_until: float | None
    """None once its first call has come."""
    calls: int = 0


class Tenants:
    def __init__(self, engine: Engine, declared_megabytes: float) -> None:
        self._engine = engine
        self._declared_megabytes = declared_megabytes
        self._tenants: dict[str, Tenant] = {}
        self._departures: list[Departure] = []
        self._numbers = itertools.count(1)

    def all(self) -> list[Tenant]:
        return list(self._tenants.values())

    def admit(self, session_id: str, losses: list[str]) -> int:
        if session_id not in self._tenants:
            self._tenants[session_id] = Tenant(session_id, next(self._numbers), time.monotonic() + _ARRIVAL_SECONDS)
        if losses:
            self._engine.losses[session_id] = losses
        return self._tenants[session_id].ticket

    def enter(self, session_id: str, ticket: int) -> Tenant:
        """The session then stays until `leave`."""
        tenant = self._tenants.get(session_id)
        if tenant is None or tenant.ticket != ticket:
            raise NotHere
        tenant.calls, tenant.expected_until = tenant.calls + 1, None
        return tenant

    def leave(self, tenant: Tenant) -> None:
        tenant.calls -= 1
        self._release_if_gone(tenant)

    def survey(self, seen: int) -> Survey:
        """A departure is repeated until the directory says that it has `seen` it."""
        self.sweep()
        self._departures = [each for each in self._departures if each.number > seen]
        busy = starting = stopped = 0
        for tenant in self._tenants.values():
            session = self._engine.find(tenant.session_id)
            is_busy = bool(tenant.calls or tenant.expected_until)
            busy += is_busy
            if not (session and session.runtime.kernel):
                starting, stopped = starting + is_busy, stopped + (not is_busy)
        free = min(
            memory.free_megabytes() - starting * memory.SESSION_MEGABYTES,
            self._declared_megabytes - (len(self._tenants) - stopped) * memory.SESSION_MEGABYTES,
        )
        options = self._engine.options
        room = min(memory.room_in(free, options.max_memory), max(0, options.max_sessions - busy))
        return Survey(free, room, stopped, list(self._departures))

    def sweep(self) -> None:
        for tenant in self.all():
            self._release_if_gone(tenant)

    def _release_if_gone(self, tenant: Tenant) -> None:
        session_id = tenant.session_id
        if not (tenant.calls or self._engine.holds(session_id) or time.monotonic() < (tenant.expected_until or 0)):
            del self._tenants[session_id]
            losses = self._engine.take_losses(session_id)
            self._departures.append(Departure(next(self._numbers), session_id, tenant.ticket, losses))
