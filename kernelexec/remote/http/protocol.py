"""Our own HTTP API, as the server and its client both know it.

All but `/health` need `Authorization: Bearer TOKEN`. S is `/v1/sessions/{segment(session_id)}`.

    GET    /health, /metrics, /v1/openapi.json
    GET    /v1/server                                  -> ServerInfo
    POST   /v1/execute            ExecuteRequest       -> as S/execute, in a one-off session
    POST   /v1/sessions           NewSession           -> 201 SessionInfo
    GET    /v1/sessions                                -> SessionList
    GET    S                                           -> SessionInfo
    POST   S/execute              ExecuteRequest       -> ExecutionResult, or with `stream` a StreamEvent on each line
    POST   S/fork                 NewFork              -> 201 SessionInfo
    POST   S/fork_many            NewForks             -> 201 SessionList
    POST   S/seeds                SeedsRequest         -> 204
    GET    S/variables/{segment(name)}?language=       -> JsonVariable
    PUT    S/variables/{segment(name)}?language=       JsonVariable -> 204
    GET    /v1/calls/{segment(key)}                    -> CallInfo
    POST   /v1/calls/{segment(key)}/interrupt          -> Interrupted
    POST   /v1/calls/{segment(key)}/answer  AnswerRequest -> 204

Each operation in `kernelexec/operations` has a route below S too.

An unknown session is a 404 with the reason `unknown_session`. With `?create=true`, the routes below S make it
instead. A request may have the session's own options as JSON in a `Session-Options` header, which take effect first.
Every error's body is an `ErrorReply`.

Execute, fork, create and the operations that are not idempotent take an `Idempotency-Key`. A cell without one is
interrupted when its client leaves. With one it runs on for the retry to collect, and the routes below `/v1/calls`
reach it by that key. A key that is not on record is a 404 with the reason `unknown_call`. So is a request
with an `Idempotency-Rejoin` header, if this server has not begun it: another may have.

A request that has no session in its path can name one in `?session=`, which is only for a proxy to route by.
"""

import base64
import binascii
import json
import re
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kernelexec.errors import LimitError, OptionError
from kernelexec.models import ClearEvent, DisplayEvent, ResultEvent, SessionInfo, TextEvent
from kernelexec.models.base import Model
from kernelexec.models.jobs import ToolAnswer, ToolCall
from kernelexec.models.sessions import ExecutionEnvironment
from kernelexec.operations import Operation
from kernelexec.operations.jobs import ToolDescriptions
from kernelexec.options import CellOptions, CheckpointName, Seconds
from kernelexec.remote.messages import Fault

NDJSON = "application/x-ndjson"
BINARY = "application/octet-stream"
IDEMPOTENCY_HEADER = "Idempotency-Key"
REJOIN_HEADER = "Idempotency-Rejoin"
OPTIONS_HEADER = "Session-Options"
KEEP_ALIVE_SECONDS = 10
PROTOCOL = 3
"""A client works only with a server that has the same number. Raise it with any change that the other would misread."""
NO_HOST_PATHS = (
    "A client cannot name a path of the server. Mount a Share(name=..., target=...) "
    "that its operator offers with `kernelexec serve --share`."
)
MAX_ID_BYTES = 32 * 2**10


def segment(text: str) -> str:
    """Returns any string as one segment of a URL's path: itself if it is plain, otherwise `~` and its unpadded
    base64url.
    """
    if re.fullmatch(r"[A-Za-z0-9_-]+", check_id(text)):
        return text
    return "~" + base64.urlsafe_b64encode(text.encode(errors="surrogatepass")).decode().rstrip("=")


def from_segment(text: str) -> str:
    if not text.startswith("~"):
        return check_id(text)
    try:
        content = base64.b64decode(text[1:] + "=" * (-len(text[1:]) % 4), b"-_", validate=True)
        return check_id(content.decode(errors="surrogatepass"))
    except ValueError:
        raise OptionError("After the ~ that begins an id or a name in a URL, there should be base64url") from None


def check_id(text: str) -> str:
    if len(text.encode(errors="surrogatepass")) > MAX_ID_BYTES:
        raise LimitError(f"An id or a name can take {MAX_ID_BYTES >> 10} KB.")
    return text


def check_token(token: str) -> str:
    token = token.strip()  # One read from a file often ends in a line break.
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError("it should be one or more printable ASCII characters, with no spaces")
    return token


def from_base64(text: str, what: str) -> bytes:
    try:
        # The `base64` command and MIME encoders wrap their lines.
        return binascii.a2b_base64(text.replace("\n", "").replace("\r", ""), strict_mode=True)
    except ValueError as error:
        raise OptionError(f"Invalid {what}: it should be base64 ({error})") from None


def has_json_body(operation: type[Operation[Any]]) -> bool:
    """Tells whether an operation's arguments are the body of its request. Otherwise they are in the URL."""
    others = operation.model_fields.keys() - set(operation.route.path_fields)
    return operation.route.verb == "POST" and not operation.binary_field and bool(others)


def encode(model: BaseModel, *, exclude: set[str] | dict[str, Any] | None = None) -> bytes:
    """Returns a model as one line of JSON. Read it with `json.loads`, since pydantic's parser refuses a lone
    surrogate.
    """
    try:
        return model.model_dump_json(exclude=exclude).encode()
    except ValueError:
        return json.dumps(model.model_dump(exclude=exclude), default=lambda moment: moment.isoformat()).encode()


class RequestBody(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class SeedOffer(RequestBody):
    """A variable that is set only if its digest differs from the one that the session was last seeded with.

    Offer the digest alone. If the server lacks the value, nothing runs, and the 409 lists it in `missing_seeds`.
    """

    digest: str = Field(min_length=1, max_length=200)
    data: str | None = Field(default=None, description="The value in the binary form, as base64.")
    json_text: str | None = Field(default=None, description="Or the value as JSON text.")
    forced: bool = Field(default=False, description="Set it even if the digest is unchanged.")
    replaces: str | None = Field(
        default=None, max_length=200, description="With `forced`, the digest of a seed that must not undo this one."
    )
    repeated: bool = Field(default=False, description="Set it only if the session has no seed of this name.")


class SeedsRequest(RequestBody):
    seeds: dict[str, SeedOffer]


class ExecuteRequest(CellOptions):
    """A cell to run. Its `timeout` is in seconds."""

    model_config = RequestBody.model_config | {"defer_build": False}  # FastAPI warns of a model that is built late.

    code: str
    language: str = "python"
    input_files: dict[str, str] = Field(default_factory=dict, description="Each path's content, as base64.")
    seeds: dict[str, SeedOffer] = Field(default_factory=dict)
    stream: bool = False
    default_timeout: Seconds | None = Field(default=None, description="For a session with no timeout of its own.")
    tools: ToolDescriptions = Field(
        default_factory=list, description="The client's functions. They need `stream` and an Idempotency-Key."
    )


class AnswerRequest(ToolAnswer):
    model_config = ConfigDict(defer_build=False)


class NewSession(RequestBody):
    session_id: str | None = Field(default=None, description="By default the server makes one up.")

    def id_or_new(self) -> str:
        return uuid.uuid4().hex if self.session_id is None else self.session_id


class _ForkOptions(RequestBody):
    at: CheckpointName | None = Field(default=None, description="A checkpoint. By default it is the present state.")
    reseed: bool = Field(default=False, description="Whether each fork draws other random numbers.")


class NewFork(NewSession, _ForkOptions):
    pass


class NewForks(_ForkOptions):
    session_ids: list[str]


class JsonVariable(RequestBody):
    value: Any


class SessionList(Model):
    sessions: list[SessionInfo]


class Interrupted(Model):
    interrupted: bool


class CallInfo(Model):
    finished: bool


class ServerLimits(Model):
    """Times are in seconds, and `max_memory` is in MB. Null is no limit, or one that the executor does not state."""

    timeout: float | None
    max_timeout: float
    max_output: int | None
    max_memory: float | None
    max_calls: int
    max_sessions: int | None
    max_sessions_per_token: int
    max_body_bytes: int
    idle_timeout: float | None
    ttl: float | None
    undo_depth: int | None
    max_transfer: float | None = None
    max_session_memory: float | None = None


class ServerRelease(Model):
    """What a server of any release says of itself, so that a client can tell whether they fit."""

    version: str
    protocol: int = 1


class ServerInfo(ServerRelease):
    languages: list[str]
    limits: ServerLimits
    network: bool
    """This says whether code can reach the network."""
    allowed_hosts: list[str] | None = None
    """If this is set, code can reach only these."""
    secrets: dict[str, list[str]] = Field(default_factory=dict)
    """This has the name and the hosts of each of the operator's secrets."""
    durable: bool
    """This says whether the server has a state directory, in which a closed session is kept."""
    shared_workspace: bool = False
    """This says whether all sessions work in one directory, so that a new session already has files."""
    environment: ExecutionEnvironment = ExecutionEnvironment()
    shares: dict[str, bool] = Field(default_factory=dict)
    """This has the name of each folder that a session may mount, and whether it may be writable."""


class ErrorReply(Model):
    error: Fault


class StartedEvent(Model):
    """The cell has its turn in the session, so an interrupt from now on reaches it."""

    type: Literal["started"] = "started"


class KeepAliveEvent(Model):
    type: Literal["keep_alive"] = "keep_alive"


class ToolCallEvent(Model):
    """The cell calls one of the request's `tools`, and waits for the answer. A retried stream repeats this."""

    type: Literal["tool_call"] = "tool_call"
    call: ToolCall


class ErrorEvent(Model):
    """Ends a stream in place of the result. A cell that fails is a result, not this."""

    type: Literal["error"] = "error"
    error: Fault


StreamEvent = Annotated[
    TextEvent | DisplayEvent | ClearEvent | ResultEvent | StartedEvent | KeepAliveEvent | ToolCallEvent | ErrorEvent,
    Field(discriminator="type"),
]
