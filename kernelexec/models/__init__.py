"""What a session returns. Plain data: nothing here knows about kernels."""

from kernelexec.models.charts import Chart
from kernelexec.models.displays import Display, Image
from kernelexec.models.events import ClearEvent, DisplayEvent, Event, ResultEvent, TextEvent
from kernelexec.models.files import FileChange, FileInfo
from kernelexec.models.outcome import ErrorInfo
from kernelexec.models.results import ExecutionResult
from kernelexec.models.sessions import CheckpointInfo, SessionInfo
from kernelexec.models.variables import VariableChange, VariableInfo

__all__ = [
    "Chart",
    "CheckpointInfo",
    "ClearEvent",
    "Display",
    "DisplayEvent",
    "ErrorInfo",
    "Event",
    "ExecutionResult",
    "FileChange",
    "FileInfo",
    "Image",
    "ResultEvent",
    "SessionInfo",
    "TextEvent",
    "VariableChange",
    "VariableInfo",
]
