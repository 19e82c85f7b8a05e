"""The operations that trace a session's results, check them and make them again."""

from typing import Annotated, Any, Generic, Self

from pydantic import Field, SkipValidation, Strict

from kernelexec.errors import OptionError, RerunError
from kernelexec.kernel import messages
from kernelexec.kernel.languages import PYTHON, LanguageSet
from kernelexec.models import ExecutionResult, Script, SessionAuditEvent, Stale, Verification
from kernelexec.operations.base import Audited, Operation, R, Route
from kernelexec.options import Count

_Name = Annotated[str, Field(min_length=1, max_length=4096)]


class _OfTarget(Operation[R], Generic[R]):
    variable: _Name | None = None
    file: _Name | None = None
    cell: Count | None = None

    def checked(self, languages: LanguageSet) -> Self:
        if [self.variable, self.file, self.cell].count(None) != 2:
            raise OptionError(f"{self.public_name}() needs exactly one of variable=, file= and cell=")
        return self


class GetScript(_OfTarget[Script]):
    """Returns a plain Python program that makes a variable, a file or a cell's output."""

    public_name = "script"
    route = Route("POST", "/script", None)
    is_idempotent = True


class Verify(_OfTarget[Verification]):
    """Runs a result's script in a clean sandbox, and compares what it makes with the session's."""

    performer = "pool"
    route = Route("POST", "/verify", None)
    access = "barrier"
    is_interruptible = True
    failure = RerunError

    repeat_effects: bool = False

    def audit_event(self) -> Audited:
        return SessionAuditEvent, {"change": "verified"}


class ListStale(Operation[list[Stale]]):
    """Lists the variables and files whose inputs have been replaced or redefined."""

    public_name = "stale"
    route = Route("GET", "/stale", "stale")
    is_idempotent = True
    creates_session = False

    def result_without_session(self, session_id: str) -> list[Stale]:
        return []


class Rerun(Operation[list[ExecutionResult]]):
    """Runs again the cells that replaced files or edits can affect, or else changes nothing."""

    performer = "pool"
    route = Route("POST", "/rerun", "results")
    access = "barrier"
    is_interruptible = True
    failure = RerunError

    edits: dict[Annotated[Count, Strict(False)], str] = Field(default_factory=dict)
    """This has new code for some cells, by their numbers, which JSON has as text."""
    repeat_effects: bool = False

    def audit_event(self) -> Audited:
        return SessionAuditEvent, {"change": "rerun"}

    def decode_result(self, encoded: Any) -> list[ExecutionResult]:
        results = super().decode_result(encoded)
        for each in results:
            messages.check_event(each)
        return results


class Peek(Operation[ExecutionResult]):
    """Runs code on a copy of the session, which is then discarded."""

    performer = "pool"
    route = Route("POST", "/peek", None)
    access = "barrier"
    is_interruptible = True

    code: str
    language: SkipValidation[str] = PYTHON

    def checked(self, languages: LanguageSet) -> Self:
        return self.model_copy(update={"language": languages.get(self.language).name})

    def audit_event(self) -> Audited:
        return SessionAuditEvent, {"change": "peeked"}

    def decode_result(self, encoded: Any) -> ExecutionResult:
        result = super().decode_result(encoded)
        messages.check_event(result)
        return result
