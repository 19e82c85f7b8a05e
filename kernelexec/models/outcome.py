"""What a cell did, as plain data."""

from typing import Literal

from pydantic import Field

from kernelexec.models.base import Model
from kernelexec.models.displays import Display, Image
from kernelexec.models.files import FileChange
from kernelexec.models.usage import Usage
from kernelexec.models.variables import VariableChange

Status = Literal["ok", "error", "timeout", "interrupted", "out_of_memory", "crashed"]
State = Literal["kept", "rolled_back", "lost"]
DamageKind = Literal[
    "values_lost", "rows_multiplied", "rows_unmatched", "rows_ungrouped", "ambiguous_dates", "blank_picture"
]
FindingKind = Literal[DamageKind, "stale"]


class ErrorInfo(Model):
    """The error with which a cell failed."""

    name: str
    """The error's class, such as `ValueError`."""
    value: str
    """Its message."""
    traceback: str
    """The traceback, as plain text."""


class Finding(Model):
    """A fact about what a cell did to its data, which the cell did not print."""

    kind: FindingKind
    """What happened."""
    text: str
    """One line for the model, with the count and an example."""
    count: int
    """How many values, rows or pictures it happened to."""


class Condensed(Model):
    """How the text for a model is shorter than the result that it is made from."""

    replacements: dict[str, str] = Field(default_factory=dict)
    """Parts of `output`, such as padded tables, and what stands in their place."""
    variables: list[str] = Field(default_factory=list)
    """A line for each changed variable that is worth a model's attention."""


class Outcome(Model):
    """The fields of an `ExecutionResult`."""

    output: str = ""
    """What a reader sees: stdout, text displays and the last expression's value, in order."""
    errors: str = ""
    """Stderr, followed by the traceback or the engine's reason."""
    stdout: str = ""
    """What the cell wrote to standard output."""
    stderr: str = ""
    """What the cell wrote to standard error."""
    status: Status = "ok"
    """How the cell ended."""
    exit_code: int = 0
    """0 for success, and otherwise as a shell would report it, such as 124 for a timeout."""
    state: State = "kept"
    """Whether the session's variables are as the cell left them, as before it, or gone."""
    error: ErrorInfo | None = None
    """The error with which the cell failed, if it did."""
    images: list[Image] = Field(default_factory=list)
    """The charts and pictures that the cell showed."""
    displays: list[Display] = Field(default_factory=list)
    """The rich outputs, each in all of its forms."""
    files: list[FileChange] = Field(default_factory=list)
    """The files that the cell created, modified or deleted."""
    variables: list[VariableChange] = Field(default_factory=list)
    """The variables that the cell created, modified or deleted."""
    findings: list[Finding] = Field(default_factory=list)
    """Damage that the cell did to its data without a word, such as values that a conversion made missing."""
    background_output: str = ""
    """Text from threads and processes that an earlier cell started."""
    truncated: bool = False
    """Whether any output was cut to fit a limit."""
    notices: list[str] = Field(default_factory=list)
    """Short sentences from the engine, meant for the model."""
    notice_kinds: dict[str, str] = Field(default_factory=dict)
    """The kind of each notice, for the engine's own use. The kinds may change in any release."""
    execution_time: float = 0.0
    """The seconds that the cell took."""
    usage: Usage | None = None
    """CPU time and memory, or None where the kernel cannot be seen from outside, as in a vendor's sandbox."""
    execution_count: int = 0
    """The cell's number in its session."""
    session_id: str = ""
    """The session in which it ran."""
    condensed: Condensed | None = None
    """Without this, the text for a model has all of `output` and `variables`."""


def finding_lines(result: Outcome) -> list[str]:
    return [f"Check: {finding.text}" for finding in result.findings]


def remarks(result: Outcome) -> list[str]:
    """Returns the findings and the notices, for a form of the result that has one place for both."""
    return [*finding_lines(result), *result.notices]


def notices_without_added_files(result: Outcome) -> list[str]:
    """Returns the notices for a reader who has added the files, and need not be told of them."""
    return [notice for notice in result.notices if result.notice_kinds.get(notice) != "added_files"]
