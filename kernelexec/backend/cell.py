"""One call to run code: its checked arguments, and the means to stop it."""

import asyncio
import contextvars
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelexec.backend.seeds import Seed
from kernelexec.errors import LimitError, OptionError
from kernelexec.languages import Language
from kernelexec.models import Event
from kernelexec.options import Arguments, Environment, Seconds, is_startup_variable

MAX_CODE_CHARACTERS = 5_000_000

FilePath = str | os.PathLike[str]
InputFiles = Mapping[str, bytes | str] | Mapping[Path, bytes | str]

_OPENING_FENCE = re.compile(r"(?P<fence>`{3,}|~{3,})[^`\n]*\n")
_INLINE_FENCE = re.compile(r"```(?:(?:python3?|py) +)?([^\n]+?)```", re.IGNORECASE)


class _Arguments(Arguments):
    timeout: Seconds | None
    atomic: bool
    input_files: Any
    env: Environment | None


@dataclass
class Cell:
    code: str
    language: Language
    timeout: float | None
    atomic: bool
    input_files: Mapping[Any, bytes | str]
    env: dict[str, str]
    seeds: Mapping[str, Seed] = field(default_factory=dict)
    on_event: Callable[[Event], None] | None = None
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    """The caller's, in which tools run."""
    loop: asyncio.AbstractEventLoop | None = None
    """An async caller's."""
    stop_requested: bool = False
    abandoned: bool = False
    """Nobody will read the result."""

    @classmethod
    def check(
        cls,
        code: str,
        language: Language,
        timeout: float | None = None,
        atomic: bool = False,
        input_files: InputFiles | None = None,
        env: Mapping[str, str] | None = None,
        **unknown: object,
    ) -> "Cell":
        arguments = _Arguments.check(timeout=timeout, atomic=atomic, input_files=input_files, env=env, **unknown)
        if not isinstance(input_files, Mapping | None):
            raise OptionError("Invalid input_files: it should map paths to bytes or text")
        for name in filter(is_startup_variable, arguments.env or ()):
            raise OptionError(f"{name} is read when a kernel starts, so it belongs in the executor's env, not a call's")
        files: dict[Any, bytes | str] = dict(input_files or {})
        return cls(tidy_source(code), language, arguments.timeout, atomic, files, arguments.env or {})


def tidy_source(code: str) -> str:
    """Code as models and editors write it, without a byte order mark, CRLF or an outer Markdown fence."""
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
