"""What an operation is."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar, cast

from pydantic import Field

from kernelexec.errors import (
    KernelError,
    KernelExecError,
)
from kernelexec.kernel import messages
from kernelexec.kernel.languages import LanguageSet
from kernelexec.models import AuditEvent
from kernelexec.options import Arguments

R = TypeVar("R")
Access = Literal["in_turn", "barrier", "beside_cell", "at_once"]
"""This says what an operation waits for.

- `in_turn` waits for all of the session's earlier calls.
- `barrier` does too, and no `beside_cell` call passes it, since it keeps or replaces the files.
- `beside_cell` is let in while a cell runs, ahead of any waiting `in_turn` call. At other times it waits in turn.
- `at_once` waits for nothing.
"""
MAX_POLL_SECONDS = 20
PollSeconds = Annotated[float, Field(ge=0, le=MAX_POLL_SECONDS, description="How long to wait for something new.")]
Position = Annotated[int, Field(ge=0, lt=2**62)]
Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,100}$")]
Audited = tuple[type[AuditEvent], dict[str, Any]]

OPERATIONS: "dict[str, type[Operation[Any]]]" = {}
"""This has every operation, by its `method`. A class adds itself when it is defined."""


@dataclass(frozen=True)
class Route:
    """Where the HTTP service offers an operation, below `/v1/sessions/{session}`.

    A POST takes the arguments as JSON. The others take them in the path and the query.
    """

    verb: Literal["GET", "PUT", "POST", "DELETE"]
    path: str
    result_key: str | None = "result"
    """This is the key of the reply that holds the result, or None if the result is the whole reply."""
    name: str = ""
    """This is the route's id in the OpenAPI document, if it is not the operation's `method`."""

    @property
    def path_fields(self) -> list[str]:
        """Returns the arguments that are part of the path."""
        return re.findall(r"{(\w+)}", self.path)


class Operation(Arguments, Generic[R]):
    """One request to a session. The defaults suit any operation whose arguments and result can be JSON."""

    method: ClassVar[str]
    """This is the name of the backend's method, which takes the fields as arguments.

    It is the class's, in snake case.
    """
    public_name: ClassVar[str]
    """This is the name of the session's method, for errors. By default it is `method`."""
    route: ClassVar[Route]
    """By default this is a POST to `/{method}`."""
    result_type: ClassVar[Any]
    access: ClassVar[Access] = "in_turn"
    performer: ClassVar[Literal["session", "pool", "jobs"]] = "session"
    """This says whose `method` it is. That of the pool or of its `Jobs` also takes the `Target`."""
    takes_options: ClassVar[bool] = True
    """If false, the session's own options do not go with it, so it works even when they would be refused."""
    ends_session: ClassVar[bool] = False
    """If true, the options and secrets that the session was given are forgotten."""
    needs_kernel: ClassVar[bool] = True
    """If false, a server does not wait for room to start a kernel."""
    creates_session: ClassVar[bool] = True
    """If false, a server's unknown session is not created, and `result_without_session` answers."""
    is_idempotent: ClassVar[bool] = False
    """If false, the HTTP client sends a key, so that a retry does not repeat the work."""
    stops_cell: ClassVar[bool] = False
    """If true, a running cell is interrupted first, and the session takes options that need a new kernel."""
    is_interruptible: ClassVar[bool] = False
    failure: ClassVar[type[KernelExecError]] = KernelError
    """This is the error for a call that is interrupted before it starts."""
    binary_field: ClassVar[str | None] = None
    """This is the argument that is sent as bytes, through `encode_binary` and `decode_binary`."""
    has_binary_result: ClassVar[bool] = False
    has_empty_reply: ClassVar[bool] = False
    """If true, an HTTP reply has no body. That is so for every operation whose result is None."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if arguments := cls.__pydantic_generic_metadata__["args"]:  # Pydantic makes a class for each `Operation[X]`.
            cls.result_type = None if arguments[0] is type(None) else arguments[0]
            return
        if cls.__name__.startswith("_"):  # It is only a base for others.
            return
        cls.has_empty_reply |= cls.result_type is None
        cls.method = re.sub(r"(?<=.)([A-Z])", r"_\1", cls.__name__).lower()
        cls.public_name = vars(cls).get("public_name") or cls.method
        cls.route = vars(cls).get("route") or Route("POST", f"/{cls.method}")
        OPERATIONS[cls.method] = cls

    @property
    def counts_as_use(self) -> bool:
        """Tells whether the call keeps its session from being idle. One that waits for the turn always does."""
        return True

    def checked(self, languages: LanguageSet) -> Self:
        """Returns the operation in its normal form, or raises an error that the field types alone cannot."""
        return self

    def audit_event(self) -> Audited | None:
        """Returns the class of the operation's audit event and its fields, or None if it gives no event."""
        return None

    def result_without_session(self, session_id: str) -> R:
        """Returns what a session that has never been used would answer."""
        raise NotImplementedError

    def encode_binary(self) -> bytes:
        """Returns the value of `binary_field` as bytes."""
        return cast(bytes, getattr(self, self.binary_field or ""))

    @classmethod
    def decode_binary(cls, content: bytes) -> object:
        """Returns the value of `binary_field` from its bytes."""
        return content

    def encode_result(self, result: R) -> object:
        """Returns the result as JSON data, or as bytes with `has_binary_result`."""
        if self.has_binary_result:
            return result
        return messages.adapter(self.result_type).dump_python(result, mode="json")

    def decode_result(self, encoded: Any) -> R:
        """Checks a result from another process. Raises `ProtocolError` if it has the wrong shape."""
        return cast(R, messages.validate(self.result_type, encoded))
