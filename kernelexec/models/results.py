"""The outcome of a cell, and descriptions of a session's contents."""

import base64
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from kernelexec.models.files import FileChange

Status = Literal["ok", "error", "timeout", "interrupted", "out_of_memory", "crashed"]
State = Literal["kept", "rolled_back", "lost"]


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Image(Model):
    """A chart or a displayed picture."""

    mime_type: str
    data: str = Field(repr=False)
    """Base64."""
    width: int
    height: int

    def to_bytes(self) -> bytes:
        return base64.b64decode(self.data)


class Display(Model):
    """One rich output, with every representation that the kernel gave."""

    data: dict[str, Any]
    """MIME type to content, as in Jupyter: binary formats are base64."""
    metadata: dict[str, Any] = Field(default_factory=dict)
    is_result: bool = False
    """Whether this is the value of the cell's last expression."""
    display_id: str | None = None


class ErrorInfo(Model):
    """Why a cell failed."""

    name: str
    value: str
    traceback: str


class VariableInfo(Model):
    name: str
    type: str
    summary: str


class SessionInfo(Model):
    session_id: str
    status: Literal["busy", "idle", "stopped", "saved"]
    """A stopped session has no kernel now. A saved one is in the `state_dir`, and not open in this manager."""
    execution_count: int
    last_used: datetime


class ExecutionResult(Model):
    """Everything that a cell did. A cell that failed is a result too."""

    output: str = ""
    """What a reader sees: stdout, text displays and the last expression's value, in order."""
    errors: str = ""
    """stderr, then the traceback or the engine's reason."""
    stdout: str = ""
    stderr: str = ""
    status: Status = "ok"
    exit_code: int = 0
    state: State = "kept"
    """Whether the session's variables are as the cell left them, as before it, or gone."""
    error: ErrorInfo | None = None
    images: list[Image] = Field(default_factory=list)
    displays: list[Display] = Field(default_factory=list)
    files: list[FileChange] = Field(default_factory=list)
    background_output: str = ""
    """Text from threads and processes that an earlier cell started."""
    truncated: bool = False
    notices: list[str] = Field(default_factory=list)
    """Short sentences from the engine, meant for the model."""
    execution_time: float = 0.0
    execution_count: int = 0
    session_id: str = ""

    def to_dict(self) -> dict[str, Any]:
        """A plain dict that `json.dumps` accepts."""
        return self.model_dump()

    @classmethod
    def from_dict(cls, result: Mapping[str, Any]) -> Self:
        return cls.model_validate(result)
