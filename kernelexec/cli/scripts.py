"""Finds the code cells of a script."""

import re

from kernelexec.cli.program import Program, SourceCell
from kernelexec.kernel.languages import PYTHON, canonical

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


def parse(text: str, language: str) -> Program:
    """Only Python is divided: in another language, a marker could not be told from a line of a string."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    matches = _MARKER_OR_HIDING_PLACE.finditer(text) if canonical(language) == PYTHON else ()
    markers = [match for match in matches if match["title"] is not None]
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
    return Program(cells, language)
