"""Turns a gateway's connections into audit events, in bounded memory however fast code makes them."""

import asyncio
from collections import Counter
from collections.abc import Callable

from kernelexec import background
from kernelexec.models import AuditEvent, NetworkAuditEvent

MAX_WAITING = 1000

Emit = Callable[[AuditEvent], asyncio.Future[None] | None]


class ConnectionAudit:
    """One session's events that have yet to be delivered."""

    def __init__(self, session_id: str, emit: Emit) -> None:
        self._session_id = session_id
        self._emit = emit
        self._waiting = 0
        self._summed: Counter[bool] = Counter()

    def note(self, host: str, port: int | None, refusal: str | None) -> None:
        """Takes a connection, from any thread."""
        background.get_loop().call_soon_threadsafe(self._note, host, port, refusal)

    def _note(self, host: str, port: int | None, refusal: str | None) -> None:
        if self._waiting < MAX_WAITING:
            self._send(host=host, port=port, allowed=refusal is None, reason=refusal)
        else:
            self._summed[refusal is None] += 1

    def _send(self, **fields: object) -> None:
        if delivery := self._emit(NetworkAuditEvent.model_validate({"session_id": self._session_id, **fields})):
            self._waiting += 1
            delivery.add_done_callback(self._on_delivered)

    def _on_delivered(self, _: object) -> None:
        self._waiting -= 1
        while self._summed and self._waiting < MAX_WAITING // 2:
            allowed, count = self._summed.popitem()
            self._send(host="*", port=None, allowed=allowed, count=count)
