"""One call to run code, with its checked arguments and the flags that stop it."""

import asyncio
import contextvars
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelexec.backends.audit import Record
from kernelexec.backends.seeds import Seed
from kernelexec.errors import LimitError, OptionError
from kernelexec.kernel.languages import Language
from kernelexec.models import ErrorInfo, Event, ExecutionResult
from kernelexec.options import CellOptions, is_startup_variable
from kernelexec.tools import Tool

MAX_CODE_CHARACTERS = 5_000_000

InputFiles = Mapping[str, bytes | str] | Mapping[Path, bytes | str]

_OPENING_FENCE = re.compile(r"(?P<fence>`{3,}|~{3,})[^`\n]*\n")
_INLINE_FENCE = re.compile(r"```(?:(?:python3?|py) +)?([^\n]+?)```", re.IGNORECASE)


@dataclass
class Cell:
    """A cell on its way from the caller to a kernel."""

    code: str
    language: Language
    options: CellOptions
    input_files: Mapping[Any, bytes | str]
    seeds: Mapping[str, Seed] = field(default_factory=dict)
    on_event: Callable[[Event], None] | None = None
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    """These are the caller's context variables, which host tools see."""
    loop: asyncio.AbstractEventLoop | None = None
    """This is the event loop of an async caller, on which async host tools run."""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    """These are a client's functions, which this cell can call beside the executor's own."""
    default_timeout: float | None = None
    """This is a client's timeout, for a cell and a session that have none of their own."""
    table_data: bool = False
    """With this, a DataFrame that is displayed also has its columns as JSON, as E2B's clients expect."""
    is_last: bool = False
    """With this, the cell ends as a program does: it waits for its threads, and an unsaved session's worker exits."""
    is_last_if_it_exits: bool = False
    """With this, a cell that calls `sys.exit` waits for its threads too."""
    awaits_seeds: bool = False
    """This is set on a server, which learns the `seeds` only in the cell's turn."""
    record: Record | None = None
    exit_text: str | None = None
    """This is set once `sys.exit` has ended the cell with success, which a notebook treats as an error."""
    stop_requested: bool = False
    abandoned: bool = False
    """This is set if nobody will read the result, so its notices must be repeated in the next one."""
    on_abandoned: Callable[[], None] | None = None
    """This repeats them if the result has been made already."""

    def abandon(self) -> None:
        """Notes that nobody will read the result. Call it on the engine's loop."""
        self.abandoned = self.stop_requested = True
        carry_over, self.on_abandoned = self.on_abandoned, None
        if carry_over:
            carry_over()

    @classmethod
    def check(cls, code: str, language: Language, input_files: InputFiles | None = None, **options: Any) -> "Cell":
        """Builds a cell from a caller's arguments. Raises `OptionError` or `LimitError` for bad ones."""
        checked = CellOptions.check(**options)
        if not isinstance(input_files, Mapping | None):
            raise OptionError("Invalid input_files: it should map paths to bytes or text")
        for name in filter(is_startup_variable, checked.env or ()):
            raise OptionError(f"{name} is read when a kernel starts, so it belongs in the executor's env, not a call's")
        files: dict[Any, bytes | str] = dict(input_files or {})
        return cls(tidy_source(code), language, checked, files)


def never_started(session_id: str) -> ExecutionResult:
    """Returns the result of a cell that was interrupted while it waited."""
    reason = "The cell was interrupted before it started."
    error = ErrorInfo(name="Interrupted", value=reason, traceback=reason)
    return ExecutionResult(status="interrupted", exit_code=130, errors=reason, error=error, session_id=session_id)


def tidy_source(code: str) -> str:
    """Returns code as models and editors write it, without a byte order mark, CRLF or an outer Markdown fence."""
    if not isinstance(code, str):
        raise OptionError(f"Invalid code: it should be text, not {type(code).__name__}")
    if len(code) > MAX_CODE_CHARACTERS:
        raise LimitError(
            f"The code has {len(code):,} characters and the limit is {MAX_CODE_CHARACTERS:,}. Send data as a file."
        )
    code = code.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    stripped = code.strip()
    if inline := _INLINE_FENCE.fullmatch(stripped):
        return inline[1]
    if opening := _OPENING_FENCE.match(stripped):
        body, fence = stripped[opening.end() :], opening["fence"]
        return body.rstrip(fence[0]).rstrip(" \t") if body.endswith(fence) else body
    return code
