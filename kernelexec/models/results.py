"""The outcome of a cell, and descriptions of a session's contents."""

import base64
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field

from kernelexec.models.base import Model
from kernelexec.models.charts import Chart
from kernelexec.models.files import FileChange
from kernelexec.models.variables import VariableChange
from kernelexec.presenting import messages, people, text
from kernelexec.presenting.content import MAX_IMAGES, for_model
from kernelexec.presenting.text import MAX_CHARS

Status = Literal["ok", "error", "timeout", "interrupted", "out_of_memory", "crashed"]
State = Literal["kept", "rolled_back", "lost"]


class Image(Model):
    """A chart or a displayed picture."""

    mime_type: str
    data: str = Field(repr=False)
    """Base64."""
    width: int
    height: int
    chart: Chart | None = None
    """What a Matplotlib chart shows, as data."""

    def to_bytes(self) -> bytes:
        return base64.b64decode(self.data)

    def __repr__(self) -> str:
        return people.image_repr(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return people.image_html(self)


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
    variables: list[VariableChange] = Field(default_factory=list)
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

    def to_text(self, max_chars: int = MAX_CHARS) -> str:
        """The account that a model reads, in at most `max_chars` characters. The error is the last thing to be cut."""
        return text.to_text(self, max_chars)

    def to_anthropic(
        self, tool_use_id: str, *, max_chars: int = MAX_CHARS, max_images: int = MAX_IMAGES
    ) -> dict[str, Any]:
        """A `tool_result` block, for the content of a user message."""
        content = for_model(self, max_chars=max_chars, max_images=max_images)
        return messages.anthropic(tool_use_id, *content, failed=self.status != "ok")

    def to_openai(self, call_id: str, *, max_chars: int = MAX_CHARS, max_images: int = MAX_IMAGES) -> dict[str, Any]:
        """A `function_call_output` item, for the input of the Responses API."""
        return messages.openai(call_id, *for_model(self, max_chars=max_chars, max_images=max_images))

    def to_openai_chat(
        self, call_id: str, *, max_chars: int = MAX_CHARS, max_images: int = MAX_IMAGES
    ) -> list[dict[str, Any]]:
        """Chat Completions messages: the tool message, then a user message if there are images.

        After parallel calls, send the tool messages of all of them before any of the user messages.
        """
        return messages.openai_chat(call_id, *for_model(self, max_chars=max_chars, max_images=max_images))

    def to_gemini(
        self, name: str, id: str | None = None, *, max_chars: int = MAX_CHARS, max_images: int = MAX_IMAGES
    ) -> dict[str, Any]:
        """A `functionResponse` part, for a user turn. Models before Gemini 3 need `max_images=0`."""
        content = for_model(self, max_chars=max_chars, max_images=max_images)
        return messages.gemini(name, id, *content, failed=self.status != "ok")

    def __repr__(self) -> str:
        return people.result_repr(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return people.result_html(self)
