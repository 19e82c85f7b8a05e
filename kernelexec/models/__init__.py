"""What a session returns. Plain data: nothing here knows about kernels."""

from kernelexec.models.audit import (
    AuditEvent,
    CellAuditEvent,
    CommandAuditEvent,
    FileAuditEvent,
    InstallAuditEvent,
    NetworkAuditEvent,
    SessionAuditEvent,
    ToolAuditEvent,
)
from kernelexec.models.charts import Chart
from kernelexec.models.displays import Display, Image
from kernelexec.models.events import ClearEvent, DisplayEvent, Event, ResultEvent, TextEvent
from kernelexec.models.files import FileChange, FileInfo, FileStatus
from kernelexec.models.lineage import Script, Stale, Verification
from kernelexec.models.outcome import ErrorInfo, Finding
from kernelexec.models.processes import CommandResult, ProcessOutput
from kernelexec.models.results import ExecutionResult
from kernelexec.models.sessions import CheckpointInfo, SessionInfo
from kernelexec.models.tables import TablePage
from kernelexec.models.usage import Usage
from kernelexec.models.variables import VariableChange, VariableInfo

__all__ = [
    "AuditEvent",
    "CellAuditEvent",
    "Chart",
    "CheckpointInfo",
    "ClearEvent",
    "CommandAuditEvent",
    "CommandResult",
    "Display",
    "DisplayEvent",
    "ErrorInfo",
    "Event",
    "ExecutionResult",
    "FileAuditEvent",
    "FileChange",
    "FileInfo",
    "FileStatus",
    "Finding",
    "Image",
    "InstallAuditEvent",
    "NetworkAuditEvent",
    "ProcessOutput",
    "ResultEvent",
    "Script",
    "SessionAuditEvent",
    "SessionInfo",
    "Stale",
    "TablePage",
    "TextEvent",
    "ToolAuditEvent",
    "Usage",
    "VariableChange",
    "VariableInfo",
    "Verification",
]
