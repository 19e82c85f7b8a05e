"""Reads the cells of a script or a notebook from a file, standard input or an argument.

A `language` of None leaves the choice to the input.

jupytext is not used: it takes any title with `[raw]` in it for prose, cuts a function at an indented marker, and turns
comments such as `# rm -rf old` into commands. nbformat passes a cell of an unknown type, and names no bad cell.
"""

import io
import json
import os
import re
import sys
import tokenize
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from kernelexec.errors import LimitError, OptionError
from kernelexec.kernel.languages import PYTHON, canonical

MAX_SOURCE_BYTES = 256 * 2**20

_LANGUAGES = {
    **dict.fromkeys((".js", ".cjs", ".mjs"), "javascript"),
    **dict.fromkeys((".ts", ".cts", ".mts"), "typescript"),
    **dict.fromkeys((".sh", ".bash"), "bash"),
    ".sql": "sql",
    ".r": "r",
    ".jl": "julia",
}
# `# %%time` is a cell magic that was commented out. Editors also write a title with no space, as in `#%%load`.
_COMMENTED_MAGIC = (
    r"\#[ \t\xa0]+%%[a-z]|\#[ \t\xa0]*%%(?:bash|capture|cython|debug|html|javascript|js|latex|markdown"
    r"|memit|perl|prun|python3?|ruby|script|sh|sql|svg|sx|system|time|timeit|writefile|HTML|R|SVG)\b"
)
# Not `tokenize`, which gives up at a shell command or a syntax error: the cells before one must still run.
_MARKER_OR_HIDING_PLACE = re.compile(
    f"^(?!{_COMMENTED_MAGIC})"
    r"""
      \#[ \t\xa0]*%%+(?P<title>.*)\n?
    | \#.*
    | ^[ \t]*[!%]+[\w./].*                                # a magic or a shell command
    | (?P<long>"{3}|'{3})(?:\\[\s\S]?|[^\\])*?(?:(?P=long)|\Z)
    | (?P<short>["'])(?:\\[\s\S]?|[^\\\n])*?(?:(?P=short)|$)
    """,
    re.MULTILINE | re.VERBOSE,
)
_PROSE_LABEL = re.compile(r"\[(?:markdown|md|raw)\](?=\s*$|\s+[\w.]+=|\s+\{)", re.IGNORECASE)
_COMMENT_LINES = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_ONE_LONG_STRING = re.compile(r"""[rR]?("{3}|'{3})(?:(?!\1).)*\1""", re.DOTALL)
_TAGS = re.compile(r"""\btags["']?\s*[=:]\s*\[([^\]]*)\]""")
_SKIP, _MAY_RAISE = "skip-execution", "raises-exception"
_LEADING_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*")
_FIRST_KEY = re.compile(r'\s*\{\s*"(cells|metadata|nbformat|nbformat_minor|worksheets)"\s*:')


@dataclass(frozen=True)
class SourceCell:
    code: str
    title: str = ""
    line: int | None = None
    """This is the line of the script at which the code starts."""
    may_raise: bool = False


@dataclass(frozen=True)
class Program:
    cells: list[SourceCell]
    language: str
    notices: list[str] = field(default_factory=list)


def from_argument(code: str, language: str | None) -> Program:
    try:
        code.encode()
    except UnicodeEncodeError:
        raise OptionError("The code given with -c is not valid UTF-8") from None
    return _parse_script(code, PYTHON if language is None else language)


def from_stdin(language: str | None) -> Program:
    if sys.stdin is None:
        raise OptionError("Standard input is closed")
    return load(sys.stdin.buffer, "Standard input", "", language)


def from_file(path: str, language: str | None) -> Program:
    try:
        with open(path, "rb") as file:
            return load(file, repr(path), os.path.splitext(path)[1].lower(), language)
    except OSError as error:
        raise OptionError(f"Cannot read {path!r}: {error.strerror}") from None


def load(file: BinaryIO, name: str, suffix: str, language: str | None) -> Program:
    content = file.read(MAX_SOURCE_BYTES + 1)
    if len(content) > MAX_SOURCE_BYTES:
        raise LimitError(f"{name} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MB")
    text = _decode(content, name)
    if suffix == ".ipynb" or _is_notebook(text):
        return _parse_notebook(text, name, language)
    return _parse_script(text, _LANGUAGES.get(suffix, PYTHON) if language is None else language)


def _decode(content: bytes, name: str) -> str:
    encoding = json.detect_encoding(content)  # This reads any byte order mark.
    if b"\0" in content and encoding not in ("utf-16", "utf-32"):
        raise OptionError(
            f"{name} has a NUL byte on line {_line_at(content, content.index(0))}: "
            "it may be binary, or UTF-16 with no byte order mark. Save it as UTF-8."
        )
    try:
        return content.decode(_declared_encoding(content) if encoding == "utf-8" else encoding)
    except UnicodeDecodeError as error:
        line = _line_at(error.object, error.start)
        raise OptionError(
            f"{name} is not valid {error.encoding.upper()} (byte 0x{error.object[error.start]:02X} on line {line}). "
            "Save it as UTF-8, or name a Python script's encoding on its first line, as in `# coding: latin-1`."
        ) from None
    except (SyntaxError, LookupError, UnicodeError) as error:
        raise OptionError(f"{name} has a coding line that cannot be used: {error}") from None


def _line_at(content: bytes, position: int) -> int:
    return content.count(b"\n", 0, position) + 1


def _declared_encoding(content: bytes) -> str:
    lines = io.BytesIO(content)
    # `tokenize` would reject other bytes here without saying where they are.
    return tokenize.detect_encoding(lambda: lines.readline().decode("ascii", "ignore").encode())[0]


def _parse_script(text: str, language: str) -> Program:
    """Splits a Python script into cells. In another language, a marker could not be told from a line of a string."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    matches = _MARKER_OR_HIDING_PLACE.finditer(text) if canonical(language) == PYTHON else ()
    markers = [match for match in matches if match["title"] is not None]
    titles = ["", *(marker["title"].strip() for marker in markers)]
    starts = [0, *(marker.end() for marker in markers)]
    ends = [*(marker.start() for marker in markers), len(text)]
    program, line = Program([], language), 1
    for title, start, end in zip(titles, starts, ends, strict=True):
        body = text[start:end]
        tags = re.findall(r"[\w-]+", "".join(_TAGS.findall(title)))
        label = _PROSE_LABEL.search(title)
        if not body.strip() or _SKIP in tags or (label and _is_prose(body)):
            pass
        elif label and label.start() == 0:  # After other words, it may be only a part of the title.
            program.notices.append(
                f"The {label[0]} cell at line {line - 1} was not run, though it is not all comments."
            )
        else:
            code = _LEADING_BLANK_LINES.sub("", body, count=1)
            first_line = line + body.count("\n") - code.count("\n")
            program.cells.append(SourceCell(code, title, first_line, _MAY_RAISE in tags))
        line += body.count("\n") + 1
    return program


def _is_prose(body: str) -> bool:
    rest = _COMMENT_LINES.sub("", body).strip()
    return not rest or _ONE_LONG_STRING.fullmatch(rest) is not None


def _is_notebook(text: str) -> bool:
    """Tells whether text is a notebook, for input whose name does not say."""
    return _FIRST_KEY.match(text) is not None and '"nbformat"' in text


def _parse_notebook(text: str, name: str, language: str | None) -> Program:
    try:
        notebook = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not a notebook: its JSON is invalid ({error})") from None
    if _look_up(notebook, "worksheets") is not None:
        raise OptionError(f"{name} is in notebook format 3. Upgrade it with `jupyter nbconvert --to notebook`.")
    entries = _look_up(notebook, "cells")
    if not isinstance(entries, list):
        raise OptionError(f'{name} is not a notebook: it has no "cells" list')
    found = (_cell_of(entry, f'{name}: entry {number} of "cells"') for number, entry in enumerate(entries, 1))
    cells = [cell for cell in found if cell and cell.code.strip()]
    return Program(cells, _language_of(_look_up(notebook, "metadata"), name) if language is None else language)


def _language_of(metadata: object, name: str) -> str:
    language = _look_up(metadata, "kernelspec", "language") or _look_up(metadata, "language_info", "name") or PYTHON
    if not isinstance(language, str):
        raise OptionError(f"{name} gives its language as {language!r:.80}, which is not a name. Use --language.")
    return language


def _cell_of(entry: object, place: str) -> SourceCell | None:
    kind, source = _look_up(entry, "cell_type"), _look_up(entry, "source")
    tags = _look_up(entry, "metadata", "tags")
    tags = tags if isinstance(tags, list) else []
    if kind in ("markdown", "raw") or _SKIP in tags:
        return None
    if kind != "code":
        raise OptionError(f'{place} needs a "cell_type" of "code", "markdown" or "raw", not {kind!r:.80}')
    lines = source if isinstance(source, list) else [source]
    if not all(isinstance(line, str) for line in lines):
        raise OptionError(f'{place} has no "source" text')
    return SourceCell("".join(lines), may_raise=_MAY_RAISE in tags)


def _look_up(value: object, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
