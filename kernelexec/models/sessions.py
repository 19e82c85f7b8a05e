"""Descriptions of a manager's sessions."""

from datetime import datetime
from typing import Literal

from kernelexec.models.base import Model


class SessionInfo(Model):
    session_id: str
    status: Literal["busy", "idle", "stopped", "saved"]
    """A stopped session has no kernel now. A saved one is in the `state_dir`, and not open in this manager."""
    execution_count: int
    last_used: datetime
