"""What a kernel may send, checked before anything else looks at it."""

import functools
import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from kernelexec.models import DisplayEvent, ErrorInfo, ExecutionResult, ResultEvent, VariableChange, VariableInfo
from kernelexec.models.base import Binary
from kernelexec_kernel import wire
from kernelexec_kernel.bytecode import MOST_REPORTED
from kernelexec_kernel.chunking import CHUNK_BYTES
from kernelexec_kernel.wire import Message, ProtocolError

MAX_VALUES = 4_000_000
"""One message may hold this many values.

A list or an object counts as four: parsed, `[]` takes twenty times its bytes.
"""
MAX_DEPTH = 200


class Decoder(wire.Decoder):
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
        self._open_escape = b"\\" * unescaped.endswith(b"\\")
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


Bundle = Annotated[dict[str, Any], AfterValidator(_check_json)]
Sentence = Annotated[str, Field(max_length=10_000)]
# Without `fail_fast`, a million bad entries make a million errors.
Texts = Annotated[list[str], Field(fail_fast=True)]


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Spawned(_Message):
    """The kernel has started.

    This comes before any of the session's code has run, which is why `pid` can be believed.
    """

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
    has_guessed: bool = False
    """This says whether lines that could have been data were taken for a progress display."""


OVERWRITTEN = (
    "Text that a carriage return or a backspace overwrote was taken for a progress display, and is not shown. "
    "If it is data, print it with '\\r' replaced by '\\n'."
)
"""This is the notice for a stream that `has_guessed`."""


class Shown(_Message):
    type: Literal["display"]
    data: Bundle
    metadata: Bundle = Field(default_factory=dict)
    is_result: bool = False
    display_id: Sentence | None = None
    update: bool = False
    truncated: bool = False
    dropped: Annotated[list[Sentence], Field(max_length=100, fail_fast=True)] = Field(default_factory=list)


class Clear(_Message):
    type: Literal["clear"]
    wait: bool = False


class ToolCall(_Message):
    """A cell calls a host function."""

    type: Literal["call"]
    number: int
    tool: Sentence
    file: Sentence


class Unsaved(_Message):
    name: Sentence
    reason: Sentence
    is_fault: bool = False
    """This is true if the saver crashed or stalled on the variable, rather than finding that it cannot be pickled."""


class VariableNote(_Message):
    """What the model may be told of a changed variable: a table's shape and new columns, or else a short text."""

    name: Sentence
    text: Sentence = ""
    shape: tuple[int, int] | None = None
    columns: Annotated[list[tuple[Sentence, Sentence]], Field(max_length=100, fail_fast=True)] = Field(
        default_factory=list
    )
    """These are the label and type of each column that the model has not been told of."""
    unlisted: int = 0


SavedPiece = tuple[Annotated[str, Field(max_length=64)], Annotated[int, Field(ge=1, le=CHUNK_BYTES)]]


class Reply(_Message):
    type: Literal["reply"] = "reply"
    started: bool = False
    """False means that none of the request's code ran."""
    stopped: bool = False
    died: int | None = None
    """This is the exit code of the worker, if it has ended."""
    refusal: str | None = None
    missing: bool = False
    exit_code: int = 0
    error: ErrorInfo | None = None
    exit_text: Literal["", "0"] | None = None
    """This is the text of a `SystemExit` that ended the cell with success."""
    notices: Annotated[list[Sentence], Field(max_length=100, fail_fast=True)] = Field(default_factory=list)
    chart_files: Texts = Field(default_factory=list)
    variables: Annotated[list[VariableInfo], Field(fail_fast=True)] = Field(default_factory=list)
    changed: Annotated[list[VariableChange], Field(max_length=1000, fail_fast=True)] = Field(default_factory=list)
    variable_notes: Annotated[list[VariableNote], Field(max_length=20, fail_fast=True)] = Field(default_factory=list)
    tables: Annotated[list[tuple[str, str]], Field(max_length=100, fail_fast=True)] = Field(default_factory=list)
    """This has each table that the cell turned into text, with its short form."""
    matches: Texts = Field(default_factory=list)
    start: int = 0
    text: str = ""
    unsaved: Annotated[list[Unsaved], Field(fail_fast=True)] = Field(default_factory=list)
    segments: Annotated[int, Field(ge=1, le=10**6)] = 1
    """This is how many files a save has written, since each may be only as large as the file size limit."""
    pieces: Annotated[list[SavedPiece], Field(max_length=10**6, fail_fast=True)] = Field(default_factory=list)
    """These are the chunks that a save has cut. One with a digest is known to the host, and is not in those files."""
    incomplete: bool = False
    """This says whether a load has failed to bring back something that the file holds."""
    unfit: bool = False
    """The worker comes from a snapshot in which it is not safe to run code."""
    unloaded: dict[str, str] = Field(default_factory=dict)
    """This has each module that could not be preloaded, with the reason."""
    threaded: str | None = None
    """This is a package that started a thread as it was preloaded."""
    uncompiled: Annotated[list[Sentence], Field(max_length=MOST_REPORTED, fail_fast=True)] = Field(default_factory=list)
    """These are installed files that the worker found no bytecode for."""
    needs_finish: bool = False
    """The worker has exit handlers or open files, and wants a `finish` request before it is ended."""
    freezing: bool = False
    """The worker goes on to take the snapshot that the request asked for."""
    former_front: Annotated[int, Field(ge=0)] | None = None
    """This says with which of the kernel's former fronts, counted from the first, a snapshot was left behind."""


class Missed(_Message):
    """The snapshot that a reply announced was not taken after all. This comes before any later reply."""

    type: Literal["missed"]
    snapshot: int


class Saved(_Message):
    type: Literal["saved"]
    reply: Reply


class CommandEvent(_Message):
    """Something has happened to a command. `kernelexec_kernel.front.commands` sends these at any time."""

    type: Literal["command"]
    number: int
    event: Literal["started", "failed", "stdout", "stderr", "truncated", "written", "exited"]
    data: Binary = b""
    value: Annotated[int, Field(ge=0, lt=2**31)] = 0
    reason: Sentence = ""


Output = Stream | Shown | Clear | ToolCall
KernelMessage = Spawned | Failed | Output | Reply | Missed | Saved | CommandEvent


@functools.cache
def _parser() -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[KernelMessage, Field(discriminator="type")])


def parse(message: Message) -> KernelMessage:
    try:
        parsed: KernelMessage = _parser().validate_python(message)
    except ValidationError as error:
        raise ProtocolError(f"a {message['type'][:40]!r} message is malformed") from error
    return parsed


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
