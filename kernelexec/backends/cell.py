"""One call to run code, with its checked arguments."""

import asyncio
import contextvars
import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from kernelexec.backends.seeds import Seed, SeedOffer
from kernelexec.errors import LimitError, OptionError
from kernelexec.kernel.languages import Language, LanguageSet
from kernelexec.operations.files import check_path
from kernelexec.operations.jobs import Submit
from kernelexec.options import CellOptions, DefaultSeconds, is_startup_variable
from kernelexec.tools import Tool, ToolDescription
from kernelexec.workspace.folder import file_content

MAX_CODE_CHARACTERS = 5_000_000

InputFiles = Mapping[str, bytes | str] | Mapping[Path, bytes | str]

_OPENING_FENCE = re.compile(r"(?P<fence>`{3,}|~{3,})[^`\n]*\n")
_INLINE_FENCE = re.compile(r"```(?:(?:python3?|py) +)?([^\n]+?)```", re.IGNORECASE)


@dataclass(frozen=True)
class Cell:
    """What a caller wants run, and how. An `Execution` has all that changes on the way."""

    code: str
    language: Language
    options: CellOptions
    input_files: Mapping[str, bytes]
    seeds: Mapping[str, Seed | SeedOffer] = field(default_factory=dict)
    streams: bool = False
    """Without this, only the result is wanted, and no events are made."""
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    """These are the caller's context variables, which host tools see."""
    loop: asyncio.AbstractEventLoop | None = None
    """This is the event loop of an async caller, on which async host tools run."""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    """These are functions that this cell can call beside the executor's own."""
    default_timeout: float | None = None
    """This is a client's timeout, for a cell and a session that have none of their own."""
    is_last: bool = False
    """With this, the cell ends as a program does: it waits for its threads, and an unsaved session's worker exits."""
    is_last_if_it_exits: bool = False
    """With this, a cell that calls `sys.exit` waits for its threads too."""
    is_counted: bool = True
    """Without this, the next cell gets this one's number again, as after a silent request to a Jupyter kernel."""
    repeats_notices: bool = False
    """This is for a guest's cell, whose notices the session's owner has to hear too."""
    number: int | None = None
    """A cell that a rerun runs again keeps its number."""
    may_call_tools: bool = True

    @classmethod
    def check(cls, code: str, language: Language, input_files: InputFiles | None = None, **options: Any) -> Self:
        """Builds a cell from a caller's arguments, or raises the `KernelExecError` for a bad one."""
        checked = CellOptions.check(**options)
        if not isinstance(input_files, Mapping | None):
            raise OptionError("Invalid input_files: it should map paths to bytes or text")
        for name in filter(is_startup_variable, checked.env or ()):
            raise OptionError(f"{name} is read when a kernel starts, so it belongs in the executor's env, not a call's")
        files = {check_path(path): file_content(path, content) for path, content in (input_files or {}).items()}
        if isinstance(options.get("timeout"), DefaultSeconds):
            rest = checked.model_copy(update={"timeout": None})
            return cls(tidy_source(code), language, rest, files, default_timeout=checked.timeout)
        return cls(tidy_source(code), language, checked, files)

    @classmethod
    def from_request(cls, request: Submit, languages: LanguageSet, **details: Any) -> Self:
        """Builds a cell that another process has sent. `details` are further fields. Finding its language may block."""
        options = {name: getattr(request, name) for name in CellOptions.model_fields}
        cell = cls.check(request.code, languages.get(request.language), request.input_files, **options)
        return dataclasses.replace(cell, default_timeout=request.default_timeout, **details)

    def to_request(self, tools: Mapping[str, Tool], timeout: float | None) -> Submit:
        """Returns the cell as another process takes it. `tools` and `timeout` are those of this one's executor."""
        return Submit(
            code=self.code,
            language=self.language.name,
            input_files=dict(self.input_files),
            default_timeout=self.default_timeout or timeout,
            tools=[ToolDescription(**tool.describe()) for tool in {**tools, **self.tools}.values()],
            **dict(self.options),
        )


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
