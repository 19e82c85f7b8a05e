"""The replies to requests, and what the host knows of how each request ended.

Every field has a default, since the front replies for a worker that has died.
"""

import signal
from dataclasses import dataclass
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from kernelexec.kernel.messages import Checked, CheckedPage, Sentence, Texts
from kernelexec.kernel.traces import Trace
from kernelexec.models import ErrorInfo, VariableChange, VariableInfo
from kernelexec.models.outcome import DamageKind
from kernelexec.models.variables import Origin
from kernelexec_kernel.bytecode import MOST_REPORTED
from kernelexec_kernel.chunking import CHUNK_BYTES

KILLED = 128 + signal.SIGKILL
LimitReason = Literal["out_of_memory", "too_many_processes", "out_of_disk"]
StopReason = Literal["timeout", "interrupted"] | LimitReason


class Reply(Checked):
    """What any reply may say."""

    started: bool = False
    """False means that none of the request's code ran."""
    stopped: bool = False
    died: int | None = None
    """This is the exit code of the worker, if it has ended."""
    refusal: str | None = None
    error: ErrorInfo | None = None
    notices: Annotated[list[Sentence], Field(max_length=100, fail_fast=True)] = Field(default_factory=list)
    uncompiled: Annotated[list[Sentence], Field(max_length=MOST_REPORTED, fail_fast=True)] = Field(default_factory=list)
    """These are installed files that the worker found no bytecode for."""
    needs_finish: bool = False
    """The worker has exit handlers or open files, and wants a `Finish` request before it is ended."""


class VariableNote(Checked):
    """What the model may be told of a changed variable: a table's shape and new columns, or else a short text."""

    name: Sentence
    text: Sentence = ""
    shape: tuple[int, int] | None = None
    rows_before: int | None = None
    """This is given if the cell has changed the number of a table's rows."""
    columns: Annotated[list[tuple[Sentence, Sentence]], Field(max_length=100, fail_fast=True)] = Field(
        default_factory=list
    )
    """These are the label and type of each column that the model has not been told of."""
    unlisted: int = 0


class ReportedFinding(Checked):
    kind: DamageKind
    text: Annotated[str, Field(max_length=500)]
    count: Annotated[int, Field(ge=0, lt=2**63)]


def _unless_invalid(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """A trace that is past a limit must not fail its cell, which then counts as one that may depend on anything."""
    try:
        return validate(value)
    except ValidationError:
        return None


class CellReply(Reply):
    exit_code: int = 0
    exit_text: Literal["", "0"] | None = None
    """This is the text of a `SystemExit` that ended the cell with success."""
    chart_files: Texts = Field(default_factory=list)
    changed: Annotated[list[VariableChange], Field(max_length=1000, fail_fast=True)] = Field(default_factory=list)
    variable_notes: Annotated[list[VariableNote], Field(max_length=20, fail_fast=True)] = Field(default_factory=list)
    findings: Annotated[list[ReportedFinding], Field(max_length=20, fail_fast=True)] = Field(default_factory=list)
    trace: Annotated[Trace | None, WrapValidator(_unless_invalid)] = None
    tables: Annotated[list[tuple[str, str]], Field(max_length=100, fail_fast=True)] = Field(default_factory=list)
    """This has each table that the cell turned into text, with its short form."""
    freezing: bool = False
    """The worker goes on to take the snapshot that the request asked for."""
    last_words: Annotated[str, Field(max_length=2**16)] = ""
    """This is the stack of a worker that had to be killed, as `faulthandler` writes it."""


class StopReply(Reply):
    frames: str = ""
    """This is the start of a traceback, for a cell whose worker was killed."""
    advice: Annotated[list[Sentence], Field(max_length=10, fail_fast=True)] = Field(default_factory=list)


class UnsavedVariable(Checked):
    name: Sentence
    reason: Sentence
    is_fault: bool = False
    """This is true if the saver crashed or stalled on the variable, rather than finding that it cannot be pickled."""


class StateReply(Reply):
    """A reply to a request that writes or reads saved variables."""

    unsaved: Annotated[list[UnsavedVariable], Field(fail_fast=True)] = Field(default_factory=list)


class StartReply(StateReply):
    unfit: bool = False
    """The worker comes from a snapshot in which it is not safe to run code."""


SavedPiece = tuple[Annotated[str, Field(max_length=64)], Annotated[int, Field(ge=1, le=CHUNK_BYTES)]]


class SaveReply(StateReply):
    segments: Annotated[int, Field(ge=1, le=10**6)] = 1
    """This is how many files a save has written, since each may be only as large as the file size limit."""
    pieces: Annotated[list[SavedPiece], Field(max_length=10**6, fail_fast=True)] = Field(default_factory=list)
    """These are the chunks that a save has cut. One with a digest is known to the host, and is not in those files."""


class LoadReply(StateReply):
    incomplete: bool = False
    """The load has failed to bring back something that the file holds."""


class LookupReply(Reply):
    missing: bool = False
    """There was no such variable or snapshot."""


class TextReply(LookupReply):
    text: str = ""


class TableReply(LookupReply):
    page: CheckedPage | None = None
    too_large: Sentence = ""
    """This is the limit that the page would have been past."""


class DescriptionsReply(Reply):
    texts: Annotated[list[Annotated[str, Field(max_length=1000)]], Field(fail_fast=True)] = Field(default_factory=list)


class NamesReply(Reply):
    names: Texts = Field(default_factory=list)


class ComparisonReply(Reply):
    differences: Texts = Field(default_factory=list)


class WantedReply(NamesReply):
    stamps: dict[str, str] = Field(default_factory=dict)
    """For those names and for Python's copies of tables, this has the version of the table that it last saw, if any."""


class CompletionReply(Reply):
    matches: Texts = Field(default_factory=list)
    start: int = 0


class VariablesReply(Reply):
    variables: Annotated[list[VariableInfo], Field(fail_fast=True)] = Field(default_factory=list)
    origins: Annotated[list[Origin], Field(max_length=1000, fail_fast=True)] = Field(default_factory=list)
    """The latest work comes first."""
    imports: Texts = Field(default_factory=list)


class UndefinedReply(Reply):
    imports: Texts = Field(default_factory=list)
    names: Texts = Field(default_factory=list)


class PreloadReply(Reply):
    unloaded: dict[str, str] = Field(default_factory=dict)
    """This has each module that could not be preloaded, with the reason."""
    threaded: str | None = None
    """This is a package that started a thread as it was preloaded."""


class MoveReply(Reply):
    former_front: Annotated[int, Field(ge=0)] | None = None
    """This says with which of the kernel's former fronts, counted from the first, a snapshot was left behind."""


R = TypeVar("R", bound=Reply)
R_co = TypeVar("R_co", bound=Reply, covariant=True)


@dataclass(frozen=True)
class Violation:
    """A limit that a kernel has gone past."""

    reason: LimitReason
    limit: str
    """This completes "went past the session's ..."."""


@dataclass(frozen=True)
class Answer(Generic[R_co]):
    """A kernel's reply, with what the host knows of how the request ended."""

    reply: R_co
    seconds: float = 0.0
    stop_reason: StopReason | None = None
    """This is why the host cut the request short, if it did."""
    failure: str | None = None
    """This is what became of the kernel as a whole, if it did not survive."""
    violation: Violation | None = None
    """This is the limit behind `stop_reason`, or the one for which the worker was killed while idle."""

    @property
    def fault(self) -> str | None:
        """Returns what went wrong with a request other than a cell."""
        reply = self.reply
        if self.stop_reason:
            return f"it went past the session's {self.violation.limit}" if self.violation else "it took too long"
        if reply.died is not None:
            return f"the kernel {self.death}"
        text = f"{reply.error.name}: {reply.error.value}" if reply.error else reply.refusal
        return text and text[:2000]

    @property
    def death(self) -> str:
        """Returns how the worker ended, as in "The kernel ..."."""
        code = self.reply.died or 0
        if self.violation:
            return f"was killed for going past the session's {self.violation.limit}"
        if self.failure:
            return self.failure
        if code - 128 in list(signal.Signals):
            return f"was killed by {signal.Signals(code - 128).name} ({signal.strsignal(code - 128)})"
        return f"exited with code {code}"

    @property
    def died_while_idle(self) -> bool:
        """Tells whether the worker had died before the request, so that none of it was carried out."""
        return self.reply.died is not None and not self.reply.started and not self.stop_reason

    def instead(self, reply: R) -> "Answer[R]":
        """Returns the same ending with another reply."""
        return Answer(reply, self.seconds, self.stop_reason, self.failure, self.violation)
