"""What a session has from its pool."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from kernelexec.backends.turns import Turn
from kernelexec.models import SessionAuditEvent
from kernelexec.models.audit import SessionChange
from kernelexec.network.session_secrets import SessionSecrets
from kernelexec.session.connections import Emit

InTurn = Callable[[Callable[[], Awaitable[None]]], Awaitable[None]]


@dataclass(frozen=True)
class PoolLink:
    """One session's id, turn, audit and secrets."""

    session_id: str
    turn: Turn
    """A running cell shares this."""
    in_turn: InTurn
    """This runs work between the session's calls."""
    emit: Emit
    secrets: SessionSecrets

    def for_guest(self) -> "PoolLink":
        """Returns the link of a temporary session that works for this one. Its own life is of no interest to audit."""
        return replace(self, turn=Turn(), emit=lambda it: None if isinstance(it, SessionAuditEvent) else self.emit(it))

    def emit_change(self, change: SessionChange, detail: str = "") -> None:
        """Audits a change in the session's life."""
        self.emit(SessionAuditEvent(session_id=self.session_id, change=change, detail=detail))
