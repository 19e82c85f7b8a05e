"""What a kernel may send, checked before anything else looks at it."""

import functools
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError

from kernelexec.models import ErrorInfo, VariableInfo
from kernelexec_kernel.wire import Message, ProtocolError

Sentence = Annotated[str, Field(max_length=10_000)]


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Spawned(_Message):
    """Sent before any of the session's code has run, which is why `pid` can be believed."""

    type: Literal["spawned"]
    pid: int


class Failed(_Message):
    type: Literal["failed"]
    reason: str


class Stream(_Message):
    type: Literal["stream"]
    name: Literal["stdout", "stderr", "background"]
    text: str
    omitted: Annotated[int, Field(ge=0, lt=2**63)]
    tail: str


class Shown(_Message):
    type: Literal["display"]
    data: dict[str, JsonValue]
    metadata: dict[str, JsonValue] = Field(default_factory=dict)
    is_result: bool = False
    display_id: Sentence | None = None
    update: bool = False
    truncated: bool = False
    dropped: Annotated[list[Sentence], Field(max_length=100)] = Field(default_factory=list)


class Clear(_Message):
    type: Literal["clear"]
    wait: bool = False


class Reply(_Message):
    type: Literal["reply"] = "reply"
    started: bool = False
    """False means that none of the request's code ran."""
    stopped: bool = False
    died: int | None = None
    """The exit code of the worker, if it has ended."""
    refusal: str | None = None
    missing: bool = False
    exit_code: int = 0
    error: ErrorInfo | None = None
    notices: Annotated[list[Sentence], Field(max_length=100)] = Field(default_factory=list)
    chart_files: list[str] = Field(default_factory=list)
    variables: list[VariableInfo] = Field(default_factory=list)
    matches: list[str] = Field(default_factory=list)
    start: int = 0
    text: str = ""


Output = Stream | Shown | Clear
KernelMessage = Spawned | Failed | Output | Reply


@functools.cache
def _adapter() -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[KernelMessage, Field(discriminator="type")])


def parse(message: Message) -> KernelMessage:
    try:
        parsed: KernelMessage = _adapter().validate_python(message)
    except ValidationError as error:
        raise ProtocolError(f"a {message['type'][:40]!r} message is malformed") from error
    return parsed
