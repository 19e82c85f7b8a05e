"""The operations on a session's variables, history and options."""

import io
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from pydantic import Field, SkipValidation

from kernelexec import packing
from kernelexec.errors import (
    OptionError,
    PackageError,
    VariableNotFoundError,
)
from kernelexec.kernel import messages
from kernelexec.kernel.languages import PYTHON, LanguageSet
from kernelexec.models import CheckpointInfo, InstallAuditEvent, SessionAuditEvent, TablePage, VariableInfo
from kernelexec.models.base import Model
from kernelexec.models.usage import Gauges
from kernelexec.operations.base import Audited, Operation, Position, Route
from kernelexec.options import CheckpointName, Count
from kernelexec.platforms.sandbox_options import SessionOptions
from kernelexec.requirements import check_requirements

if TYPE_CHECKING:
    from nbformat import NotebookNode
else:
    NotebookNode = dict  # nbformat is slow to import.


class Configure(Operation[None]):
    """Opens the session, and gives it options of its own. Those that are left out stay as they are."""

    performer = "pool"
    access = "beside_cell"
    is_idempotent = True
    needs_kernel = False

    options: SessionOptions = Field(default_factory=SessionOptions)
    before_restart: bool = False
    """Without this, an option that a running kernel cannot take is refused."""


class GetGauges(Operation[Gauges]):
    """Tells how much of the machine the session holds now."""

    route = Route("GET", "/gauges", None)
    access = "beside_cell"
    is_idempotent = True
    needs_kernel = creates_session = False

    def result_without_session(self, session_id: str) -> Gauges:
        return Gauges()


class Restart(Operation[None]):
    """Clears the variables. Files and seeds stay."""

    is_idempotent = stops_cell = True

    def audit_event(self) -> Audited:
        return SessionAuditEvent, {"change": "restarted"}


class Undo(Operation[None]):
    """Takes back the latest cells."""

    access = "barrier"

    steps: Count = 1

    def audit_event(self) -> Audited:
        return SessionAuditEvent, {"change": "undone", "detail": str(self.steps)}


class Checkpoint(Operation[CheckpointInfo]):
    """Keeps the variables and files as they are now, under a name."""

    access = "barrier"

    name: CheckpointName

    def audit_event(self) -> Audited:
        return SessionAuditEvent, {"change": "checkpointed", "detail": self.name}


class Restore(Operation[None]):
    """Goes back to a checkpoint, which can be restored again later."""

    access = "barrier"

    name: CheckpointName

    def audit_event(self) -> Audited:
        return SessionAuditEvent, {"change": "restored", "detail": self.name}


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

    def audit_event(self) -> Audited:
        return SessionAuditEvent, {"change": "checkpoint_dropped", "detail": self.name}


class Install(Operation[None]):
    """Adds packages to the session."""

    is_idempotent = is_interruptible = True
    failure = PackageError

    packages: SkipValidation[list[str]]

    def checked(self, languages: LanguageSet) -> Self:
        return self.model_copy(update={"packages": check_requirements(self.packages)})

    def audit_event(self) -> Audited:
        return InstallAuditEvent, {"packages": self.packages}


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


class Table(Operation[TablePage]):
    """Returns a page of a DataFrame, a Series or a SQL table."""

    route = Route("POST", "/table", None)
    is_idempotent = True
    creates_session = False

    name: SkipValidation[str]
    offset: Position = 0
    limit: Position = 100
    sort: str | None = None
    descending: bool = False

    def checked(self, languages: LanguageSet) -> Self:
        if self.descending and self.sort is None:
            raise OptionError("descending=True needs sort, the name of the column to sort by")
        return self.model_copy(update={"name": packing.check_name(self.name)})

    def result_without_session(self, session_id: str) -> TablePage:
        raise VariableNotFoundError(f"Session {session_id!r} has no variable {self.name!r}")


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


def _check_variable(name: str, language: str, languages: LanguageSet) -> dict[str, str]:
    """Checks a variable's name and language. Languages other than Python check their names in the kernel."""
    found = languages.get(language).name
    is_left_to_kernel = found != PYTHON and isinstance(name, str) and name
    return {"name": name if is_left_to_kernel else packing.check_name(name), "language": found}
