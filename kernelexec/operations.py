"""The table of operations: each request that a caller can make of a session, other than to run a cell.

An operation is a class whose fields are its arguments and whose type argument is its result. The blocking and async
APIs, the HTTP route and the call on Ray all follow from it. docs/architecture.md shows how to add one.
"""

import io
import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Self, TypeVar, cast

from pydantic import SkipValidation

from kernelexec import packing
from kernelexec.errors import (
    KernelError,
    KernelExecError,
    PackageError,
    VariableNotFoundError,
    WorkspaceFileNotFoundError,
)
from kernelexec.kernel import messages
from kernelexec.kernel.languages import PYTHON, LanguageSet
from kernelexec.models import CheckpointInfo, FileInfo, VariableInfo
from kernelexec.models.base import Model
from kernelexec.options import Arguments, CheckpointName, Count
from kernelexec.requirements import check_requirements
from kernelexec.workspace import names
from kernelexec.workspace.folder import file_content

if TYPE_CHECKING:
    from nbformat import NotebookNode
else:
    NotebookNode = dict  # nbformat is slow to import.

R = TypeVar("R")

OPERATIONS: "dict[str, type[Operation[Any]]]" = {}
"""This has every operation, by its `method`. A class adds itself when it is defined."""


@dataclass(frozen=True)
class Route:
    """Where the HTTP service offers an operation, below `/v1/sessions/{session}`.

    A POST takes the arguments as JSON. A GET or a PUT takes them in the path and the query.
    """

    verb: Literal["GET", "PUT", "POST"]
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
    route: ClassVar[Route]
    """By default this is a POST to `/{method}`."""
    result_type: ClassVar[Any]
    needs_kernel: ClassVar[bool] = True
    """If false, a server does not wait for room to start a kernel."""
    creates_session: ClassVar[bool] = True
    """If false, a server's unknown session is not created, and `result_without_session` answers."""
    is_idempotent: ClassVar[bool] = False
    """If false, the HTTP client sends a key, so that a retry does not repeat the work."""
    stops_cell: ClassVar[bool] = False
    """If true, a running cell is interrupted first."""
    is_interruptible: ClassVar[bool] = False
    failure: ClassVar[type[KernelExecError]] = KernelError
    """This is the error for a call that is interrupted before it starts."""
    binary_field: ClassVar[str | None] = None
    """This is the argument that is sent as bytes, through `encode_binary` and `decode_binary`."""
    has_binary_result: ClassVar[bool] = False

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if arguments := cls.__pydantic_generic_metadata__["args"]:  # Pydantic makes a class for each `Operation[X]`.
            cls.result_type = None if arguments[0] is type(None) else arguments[0]
            return
        cls.method = re.sub(r"(?<=.)([A-Z])", r"_\1", cls.__name__).lower()
        cls.route = vars(cls).get("route") or Route("POST", f"/{cls.method}")
        OPERATIONS[cls.method] = cls

    @classmethod
    def from_json(cls, arguments: dict[str, Any]) -> Self:
        """Builds the operation from JSON data, in which a tuple is a list and a date is text."""
        return cls._build(arguments, strict=False)

    def checked(self, languages: LanguageSet) -> Self:
        """Returns the operation in its normal form, or raises an error that the field types alone cannot."""
        return self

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


class Restart(Operation[None]):
    """Clears the variables. Files and seeds stay."""

    is_idempotent = stops_cell = True


class Undo(Operation[None]):
    """Takes back the latest cells."""

    steps: Count = 1


class Checkpoint(Operation[CheckpointInfo]):
    """Keeps the variables and files as they are now, under a name."""

    name: CheckpointName


class Restore(Operation[None]):
    """Goes back to a checkpoint, which can be restored again later."""

    name: CheckpointName


class Checkpoints(Operation[list[CheckpointInfo]]):
    """Lists the checkpoints, oldest first."""

    route = Route("GET", "/checkpoints", "checkpoints", name="list_checkpoints")
    is_idempotent = True
    needs_kernel = creates_session = False

    def result_without_session(self, session_id: str) -> list[CheckpointInfo]:
        return []


class DropCheckpoint(Operation[None]):
    """Removes a checkpoint."""

    needs_kernel = False

    name: CheckpointName


class Install(Operation[None]):
    """Adds packages to the session."""

    is_idempotent = is_interruptible = True
    failure = PackageError

    packages: SkipValidation[list[str]]

    def checked(self, languages: LanguageSet) -> Self:
        return self.model_copy(update={"packages": check_requirements(self.packages)})


class SetVariable(Operation[None]):
    """Sets a variable from kernelexec's binary form, which keeps Python's types."""

    route = Route("PUT", "/values/{name}", name="set_binary_value")
    is_idempotent = True
    binary_field = "value"

    name: SkipValidation[str]
    value: Any
    language: SkipValidation[str] = PYTHON

    def checked(self, languages: LanguageSet) -> Self:
        return self.model_copy(update=_check_variable(self.name, self.language, languages))

    def encode_binary(self) -> bytes:
        return packing.pack_for_kernel(self.name, self.value)

    @classmethod
    def decode_binary(cls, content: bytes) -> object:
        return packing.unpack_for_kernel(content)


class GetVariable(Operation[Any]):
    """Returns a variable in kernelexec's binary form, which keeps Python's types."""

    route = Route("GET", "/values/{name}", name="get_binary_value")
    is_idempotent = has_binary_result = True
    creates_session = False

    name: SkipValidation[str]
    language: SkipValidation[str] = PYTHON

    def checked(self, languages: LanguageSet) -> Self:
        return self.model_copy(update=_check_variable(self.name, self.language, languages))

    def result_without_session(self, session_id: str) -> Any:
        raise VariableNotFoundError(f"Session {session_id!r} has no variable {self.name!r}")

    def encode_result(self, result: Any) -> bytes:
        return packing.pack_data(self.name, result)

    def decode_result(self, encoded: bytes) -> Any:
        return packing.unpack_data(self.name, io.BytesIO(encoded))


class Variables(Operation[list[VariableInfo]]):
    """Lists the variables."""

    route = Route("GET", "/variables", "variables", name="list_variables")
    is_idempotent = True
    creates_session = False

    language: SkipValidation[str] = PYTHON

    def checked(self, languages: LanguageSet) -> Self:
        return self.model_copy(update={"language": languages.get(self.language).name})

    def result_without_session(self, session_id: str) -> list[VariableInfo]:
        return []


class WriteFile(Operation[None]):
    """Writes a file in the workspace."""

    route = Route("PUT", "/files/content")
    is_idempotent = True
    needs_kernel = False
    binary_field = "content"

    path: SkipValidation[str]
    content: SkipValidation[bytes]

    def checked(self, languages: LanguageSet) -> Self:
        return self.model_copy(update={"path": check_path(self.path), "content": file_content(self.path, self.content)})


class ReadFile(Operation[bytes]):
    """Returns the content of a file in the workspace."""

    route = Route("GET", "/files/content")
    is_idempotent = has_binary_result = True
    needs_kernel = creates_session = False

    path: SkipValidation[str]

    def checked(self, languages: LanguageSet) -> Self:
        return self.model_copy(update={"path": check_path(self.path)})

    def result_without_session(self, session_id: str) -> bytes:
        raise WorkspaceFileNotFoundError(f"The workspace has no file {names.quote(self.path)}.")


class ListFiles(Operation[list[FileInfo]]):
    """Lists the files in the workspace."""

    route = Route("GET", "/files", "files")
    is_idempotent = True
    needs_kernel = creates_session = False

    def result_without_session(self, session_id: str) -> list[FileInfo]:
        return []

    def decode_result(self, encoded: Any) -> list[FileInfo]:
        files = super().decode_result(encoded)
        for file in files:
            messages.require_relative(file.path)
        return files


class Describe(Operation[str]):
    """Returns the variables and files as text for a model."""

    route = Route("GET", "/description", "text")
    is_idempotent = True

    max_chars: Count = 4000

    def decode_result(self, encoded: Any) -> str:
        return super().decode_result(encoded)[: self.max_chars]


class ToNotebook(Operation[NotebookNode]):
    """Returns the cells so far as a Jupyter notebook."""

    route = Route("GET", "/notebook", None, name="get_notebook")
    is_idempotent = True
    needs_kernel = False

    def decode_result(self, encoded: Any) -> NotebookNode:
        import nbformat

        return cast(NotebookNode, nbformat.from_dict(dict(messages.validate(_Notebook, encoded))))


class _Notebook(Model):
    nbformat: Literal[4]
    nbformat_minor: int
    metadata: messages.Bundle
    cells: list[messages.Bundle]


def check_path(path: names.AnyPath) -> str:
    """Returns a valid path as text. Only the backend can tell whether an absolute one is inside the workspace."""
    names.split(path, names.ANY_ROOT)
    return os.fspath(path)


def _check_variable(name: str, language: str, languages: LanguageSet) -> dict[str, str]:
    """Checks a variable's name and language. Languages other than Python check their names in the kernel."""
    found = languages.get(language).name
    is_left_to_kernel = found != PYTHON and isinstance(name, str) and name
    return {"name": name if is_left_to_kernel else packing.check_name(name), "language": found}
