"""What a kernel may send, checked before anything else looks at it. `replies.py` has the replies."""

import functools
import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from kernelexec.models import DisplayEvent, ExecutionResult, ResultEvent, TablePage
from kernelexec.models.base import Binary
from kernelexec_kernel import wire
from kernelexec_kernel.wire import Message, ProtocolError

MAX_VALUES = 4_000_000
"""One message may hold this many values.

A list or an object counts as four: parsed, `[]` takes twenty times its bytes.
"""
MAX_DEPTH = 200


class MessageDecoder(wire.Decoder):
    """Decodes messages, and refuses one of too many values before they take up any memory."""

    def __init__(self, max_values: int = MAX_VALUES) -> None:
        super().__init__(scrub=True)
        self._max_values = max_values
        self._values = 0
        self._in_string = False
        self._open_escape = b""

    def feed(self, data: bytes) -> list[Message]:
        for index, part in enumerate(data.split(b"\n")):
            if index:
                self._values, self._in_string, self._open_escape = 0, False, b""
            self._count(part)
        return super().feed(data)

    def _count(self, part: bytes) -> None:
        unescaped = (self._open_escape + part).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        pieces = unescaped.split(b'"')
        structure = b"".join(pieces[self._in_string :: 2])
        self._in_string ^= len(pieces) % 2 == 0
        self._values += sum(map(structure.count, b",:")) + 3 * sum(map(structure.count, b"[{"))
        if self._values > self._max_values:
            raise ProtocolError(f"a message holds more than {self._max_values:,} values")


def _check_json(bundle: dict[str, Any]) -> dict[str, Any]:
    # Not pydantic's JsonValue, which copies everything and keeps a long error for each value that is too deep.
    level: list[Any] = [bundle]
    for _ in range(MAX_DEPTH):
        containers = []
        for container in level:
            for value in container.values() if isinstance(container, dict) else container:
                if isinstance(value, (dict, list)):
                    containers.append(value)
                elif isinstance(value, float) and not math.isfinite(value):
                    raise ValueError("a number is out of range")
        if not (level := containers):
            return bundle
    raise ValueError("it is nested too deeply")


def _check_page(page: TablePage) -> TablePage:
    _check_json({"rows": page.rows})
    return page


Bundle = Annotated[dict[str, Any], AfterValidator(_check_json)]
CheckedPage = Annotated[TablePage, AfterValidator(_check_page)]
Sentence = Annotated[str, Field(max_length=10_000)]
# Without `fail_fast`, a million bad entries make a million errors.
Texts = Annotated[list[str], Field(fail_fast=True)]


class Checked(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Spawned(Checked):
    """The kernel has started.

    This comes before any of the session's code has run, which is why `pid` can be believed.
    """

    type: Literal["spawned"]
    pid: int


class Failed(Checked):
    type: Literal["failed"]
    reason: str


class Stream(Checked):
    type: Literal["stream"]
    name: Literal["stdout", "stderr", "background"]
    text: str
    omitted: Annotated[int, Field(ge=0, lt=2**63)]
    tail: str
    has_guessed: bool = False
    """This says whether lines that could have been data were taken for a progress display."""


OVERWRITTEN = (
    "Text that a carriage return or a backspace overwrote was taken for a progress display, and is not shown. "
    "If it is data, print it with '\\r' replaced by '\\n'."
)
"""This is the notice for a stream that `has_guessed`."""


class Shown(Checked):
    type: Literal["display"]
    data: Bundle
    metadata: Bundle = Field(default_factory=dict)
    is_result: bool = False
    display_id: Sentence | None = None
    update: bool = False
    truncated: bool = False
    dropped: Annotated[list[Sentence], Field(max_length=100, fail_fast=True)] = Field(default_factory=list)


class Clear(Checked):
    type: Literal["clear"]
    wait: bool = False


class ToolCall(Checked):
    """A cell calls a host function."""

    type: Literal["call"]
    number: int
    tool: Sentence
    file: Sentence


class Missed(Checked):
    """The snapshot that a reply announced was not taken after all. This comes before any later reply."""

    type: Literal["missed"]
    snapshot: int


class CommandEvent(Checked):
    """Something has happened to a command. `kernelexec_kernel.front.commands` sends these at any time."""

    type: Literal["command"]
    number: int
    event: Literal["started", "failed", "stdout", "stderr", "truncated", "written", "exited"]
    data: Binary = b""
    value: Annotated[int, Field(ge=0, lt=2**31)] = 0
    reason: Sentence = ""


Output = Stream | Shown | Clear | ToolCall
KernelMessage = Spawned | Failed | Output | Missed | CommandEvent


@functools.cache
def _parser() -> TypeAdapter[KernelMessage]:
    return TypeAdapter(Annotated[KernelMessage, Field(discriminator="type")])


def parse(message: Message) -> KernelMessage:
    """Checks any message but a reply, whose type depends on the request."""
    parsed: KernelMessage = parse_as(_parser(), message)
    return parsed


def parse_as(kind: TypeAdapter[Any], message: Message) -> Any:
    try:
        return kind.validate_python(message)
    except ValidationError as error:
        raise ProtocolError(f"a {message['type'][:40]!r} message is malformed") from error


@functools.cache
def adapter(kind: Any) -> TypeAdapter[Any]:
    """Returns pydantic's adapter for a type, which is slow to build."""
    return TypeAdapter(kind)


def validate(kind: Any, content: object) -> Any:
    """Returns data from another process as the type `kind`, or raises `ProtocolError`."""
    try:
        return adapter(kind).validate_python(content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise ProtocolError(f"{'.'.join(map(str, first['loc'])) or 'it':.100}: {first['msg']:.200}") from None


def check_event(event: object) -> None:
    """Raises `ProtocolError` for a server's event or result that has the right type and is still unsafe to use."""
    result = event.result if isinstance(event, ResultEvent) else event
    displays = [event.display] if isinstance(event, DisplayEvent) else []
    if isinstance(result, ExecutionResult):
        displays = result.displays
        for file in result.files:
            require_relative(file.path)
    for display in displays:
        validate(Bundle, display.data)
        validate(Bundle, display.metadata)


def require_relative(path: str) -> None:
    """Raises `ProtocolError` for a reported path that leaves the workspace, since callers join these to folders."""
    if "\0" in path or {"", ".."} & set(path.split("/")):
        raise ProtocolError(f"the path {path!r:.200} is not inside a workspace")
