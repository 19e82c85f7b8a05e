"""A server's audit events, as a file of JSON lines."""

import json
import os
from pathlib import Path

from kernelexec.errors import OptionError
from kernelexec.models import AuditEvent, SessionAuditEvent
from kernelexec.servers.tokens import without_scope


class AuditLog:
    """Appends each event to a file. That is opened for each line, so it can be rotated by renaming."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._append("")
        except OSError as error:
            raise OptionError(f"The audit log {path} cannot be written: {error.strerror}") from error

    def __call__(self, event: AuditEvent) -> None:
        scope, _, session_id = event.session_id.partition(":")
        fields = event.model_dump() | {"time": event.time.isoformat(), "session_id": session_id, "client": scope}
        if isinstance(event, SessionAuditEvent):
            fields["detail"] = without_scope(scope, event.detail)
        self._append(json.dumps(fields) + "\n")

    def _append(self, text: str) -> None:
        with open(os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w", encoding="ascii") as file:
            file.write(text)
