"""The sessions on one host and its room for more. The directory keeps a copy of this."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from kernelexec.backends.report import Report
from kernelexec.backends.targets import Target
from kernelexec.kernel.limits.budget import MEGABYTE
from kernelexec.models import AuditEvent
from kernelexec.operations import Operation
from kernelexec.operations.sessions import Delete
from kernelexec.options import LEAST_AUTO_MEMORY, Options
from kernelexec.platforms import SandboxLauncher
from kernelexec.remote.ray.messages import HostStatus, NotHere, SessionExit
from kernelexec.session.pool import Pool
from kernelexec.system.machine import free_memory

T = TypeVar("T")

_ARRIVAL_SECONDS = 30
SESSION_MEGABYTES = 32
"""This much memory is set aside for a session that is too new to show in a measurement."""


class HostPool(Pool):
    """A pool whose sessions may have had an earlier life on another node, and may have a later one."""

    def __init__(self, options: Options) -> None:
        super().__init__(SandboxLauncher(), options)
        self.losses: dict[str, list[str]] = {}
        self._untold: dict[str, tuple[list[AuditEvent], asyncio.Future[None]]] = {}

    def take_audit(self, session_id: str) -> list[AuditEvent]:
        """Returns the events of a session's kernel that no driver has been given."""
        if session_id not in self._untold:
            return []
        events, taken = self._untold.pop(session_id)
        taken.set_result(None)
        return events

    def _emit(self, event: AuditEvent) -> asyncio.Future[None]:
        events, taken = self._untold.setdefault(event.session_id, ([], asyncio.Future()))
        events.append(event)
        return taken

    def holds(self, session_id: str) -> bool:
        return session_id in self._entries or session_id in self._deletions or self.jobs.has_any(session_id)

    def is_busy(self, session_id: str) -> bool:
        """Tells whether a session has a call, which for a job no driver need be following."""
        return bool((entry := self._entries.get(session_id)) and entry.callers)

    async def perform(self, target: Target, operation: Operation[T]) -> T:
        if isinstance(operation, Delete):  # A later session with this id has lost nothing.
            self.take_losses(target.session_id)
        return await super().perform(target, operation)

    def take_losses(self, session_id: str) -> list[str]:
        return self._first_report(session_id).texts

    def _first_report(self, session_id: str) -> Report:
        report = super()._first_report(session_id)
        for notice in self.losses.pop(session_id, ()):
            report.lost(notice)
        return report


@dataclass
class HostedSession:
    session_id: str
    ticket: int
    expected_until: float | None
    """This is None once the session's first call has come."""
    calls: int = 0


class HostedSessions:
    def __init__(self, pool: HostPool, declared_megabytes: float, max_memory: float | str | None) -> None:
        self._pool = pool
        self._max_memory = max_memory
        self._declared_megabytes = declared_megabytes
        self._sessions: dict[str, HostedSession] = {}
        self._exits: list[SessionExit] = []
        self._numbers = itertools.count(1)

    def all(self) -> list[HostedSession]:
        return list(self._sessions.values())

    def admit(self, session_id: str, losses: list[str]) -> int:
        if session_id not in self._sessions:
            self._sessions[session_id] = HostedSession(
                session_id, next(self._numbers), time.monotonic() + _ARRIVAL_SECONDS
            )
        if losses:
            self._pool.losses[session_id] = losses
        return self._sessions[session_id].ticket

    def expects(self, session_ids: list[str], tickets: list[int]) -> bool:
        """Tells whether each of the sessions is on this host, with that ticket."""
        return [self._sessions[each].ticket for each in session_ids if each in self._sessions] == tickets

    def enter(self, session_id: str, ticket: int) -> HostedSession:
        """Begins a call, for which the session stays on this host until `leave`.

        Raises `NotHere` for a stale ticket.
        """
        if not self.expects([session_id], [ticket]):
            raise NotHere
        hosted = self._sessions[session_id]
        hosted.calls, hosted.expected_until = hosted.calls + 1, None
        return hosted

    def leave(self, hosted: HostedSession) -> None:
        hosted.calls -= 1
        self._release_if_gone(hosted)

    @contextlib.contextmanager
    def entered(self, session_ids: list[str], tickets: list[int]) -> Iterator[None]:
        """Keeps several sessions on this host during the block."""
        with contextlib.ExitStack() as stack:
            for session_id, ticket in zip(session_ids, tickets, strict=True):
                stack.callback(self.leave, self.enter(session_id, ticket))
            yield

    def status(self, seen: int) -> HostStatus:
        """Returns the host's status. A session's exit is repeated until the directory says that it has `seen` it."""
        self.sweep()
        self._exits = [each for each in self._exits if each.number > seen]
        busy = starting = stopped = 0
        for hosted in self._sessions.values():
            session = self._pool.find(hosted.session_id)
            is_busy = bool(hosted.calls or hosted.expected_until) or self._pool.is_busy(hosted.session_id)
            busy += is_busy
            if not (session and session.runtime.kernel):
                starting, stopped = starting + is_busy, stopped + (not is_busy)
        free = min(
            free_memory() / MEGABYTE - starting * SESSION_MEGABYTES,
            self._declared_megabytes - (len(self._sessions) - stopped) * SESSION_MEGABYTES,
        )
        options = self._pool.options
        room = min(room_in(free, self._max_memory), max(0, options.max_sessions - busy))
        return HostStatus(free, room, stopped, list(self._exits))

    def sweep(self) -> None:
        for hosted in self.all():
            self._release_if_gone(hosted)

    def _release_if_gone(self, hosted: HostedSession) -> None:
        session_id = hosted.session_id
        if not (hosted.calls or self._pool.holds(session_id) or time.monotonic() < (hosted.expected_until or 0)):
            del self._sessions[session_id]
            self._pool.take_audit(session_id)
            losses = self._pool.take_losses(session_id)
            self._exits.append(SessionExit(next(self._numbers), session_id, hosted.ticket, losses))


def reserve_for(max_memory: float | str | None) -> float:
    """Returns the MB that a node keeps free for a session. A whole share of the node would mostly stand idle."""
    return LEAST_AUTO_MEMORY if isinstance(max_memory, str) else max_memory or 0


def room_in(free: float, max_memory: float | str | None) -> int:
    """Returns how many sessions can start, such that the last of them could still use all that is kept for it."""
    return max(0, int((free - reserve_for(max_memory)) // SESSION_MEGABYTES))
