"""Finds the code cells of a script or a notebook."""

import json
import re
from dataclasses import dataclass
from typing import Any

from kernelexec.errors import OptionError

# Not `tokenize`, which gives up at a shell command or a syntax error: the cells before one must still run.
_MARKER_OR_HIDING_PLACE = re.compile(
    r"""
      ^\#[ \t]*%%+(?P<title>.*)\n?
    | \#.*
    | ^[ \t]*[!%]+[\w./].*                                # a magic or a shell command
    | (?P<long>"{3}|'{3})(?:\\[\s\S]?|[^\\])*?(?:(?P=long)|\Z)
    | (?P<short>["'])(?:\\[\s\S]?|[^\\\n])*?(?:(?P=short)|$)
    """,
    re.MULTILINE | re.VERBOSE,
)
_NOT_CODE = re.compile(r"\[(markdown|md|raw)\]", re.IGNORECASE)
_LEADING_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*")


@dataclass(frozen=True)
class SourceCell:
    code: str
    title: str = ""
    line: int | None = None
    """The line of the script at which the code starts."""


@dataclass(frozen=True)
class Program:
    cells: list[SourceCell]
    language: str | None = None


def parse_script(text: str) -> Program:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    markers = [match for match in _MARKER_OR_HIDING_PLACE.finditer(text) if match["title"] is not None]
    titles = ["", *(marker["title"].strip() for marker in markers)]
    starts = [0, *(marker.end() for marker in markers)]
    ends = [*(marker.start() for marker in markers), len(text)]
    cells, line = [], 1
    for title, start, end in zip(titles, starts, ends, strict=True):
        body = text[start:end]
        if body.strip() and not _NOT_CODE.search(title):
            code = _LEADING_BLANK_LINES.sub("", body, count=1)
            cells.append(SourceCell(code, title, line + body.count("\n") - code.count("\n")))
        line += body.count("\n") + 1
    return Program(cells)


def looks_like_notebook(text: str) -> bool:
    """For input whose name does not tell."""
    return re.match(r'\s*\{\s*"(cells|metadata|nbformat)"\s*:', text) is not None and '"nbformat"' in text


def parse_notebook(text: str, name: str) -> Program:
    try:
        notebook = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not a notebook: its JSON is invalid ({error})") from None
    if _look_up(notebook, "worksheets") is not None:
        raise OptionError(f"{name} is in notebook format 3. Upgrade it with `jupyter nbconvert --to notebook`.")
    entries = _look_up(notebook, "cells")
    if not isinstance(entries, list):
        raise OptionError(f'{name} is not a notebook: it has no "cells" list')
    sources = (_code_of(entry, f'{name}: entry {number} of "cells"') for number, entry in enumerate(entries, 1))
    metadata = _look_up(notebook, "metadata")
    language = _look_up(metadata, "kernelspec", "language") or _look_up(metadata, "language_info", "name")
    return Program([SourceCell(code) for code in sources if code.strip()], language)


def _code_of(entry: object, place: str) -> str:
    kind, source = _look_up(entry, "cell_type"), _look_up(entry, "source")
    if kind in ("markdown", "raw"):
        return ""
    if kind != "code":
        raise OptionError(f'{place} needs a "cell_type" of "code", "markdown" or "raw"')
    lines = source if isinstance(source, list) else [source]
    if not all(isinstance(line, str) for line in lines):
        raise OptionError(f'{place} has no "source" text')
    return "".join(lines)


def _look_up(value: object, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
