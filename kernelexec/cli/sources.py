"""Reads a program from a file, standard input or an argument. A `language` of None leaves it to the input."""

import codecs
import io
import os
import sys
import tokenize
from typing import BinaryIO

from kernelexec.cli import notebooks, scripts
from kernelexec.cli.program import Program
from kernelexec.errors import LimitError, OptionError
from kernelexec.kernel.languages import PYTHON

MAX_SOURCE_BYTES = 256 * 2**20

_LANGUAGES = {
    **dict.fromkeys((".js", ".cjs", ".mjs"), "javascript"),
    **dict.fromkeys((".ts", ".cts", ".mts"), "typescript"),
    **dict.fromkeys((".sh", ".bash"), "bash"),
    ".sql": "sql",
    ".r": "r",
    ".jl": "julia",
}
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}


def from_argument(code: str, language: str | None) -> Program:
    try:
        code.encode()
    except UnicodeEncodeError:
        raise OptionError("The code given with -c is not valid UTF-8") from None
    return scripts.parse(code, PYTHON if language is None else language)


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
    if suffix == ".ipynb" or notebooks.is_notebook(text):
        return notebooks.parse(text, name, language)
    return scripts.parse(text, _LANGUAGES.get(suffix, PYTHON) if language is None else language)


def _decode(content: bytes, name: str) -> str:
    encoding = next((each for each, marks in _BYTE_ORDER_MARKS.items() if content.startswith(marks)), None)
    if encoding is None and b"\0" in content:
        raise OptionError(
            f"{name} has a NUL byte on line {_line_at(content, content.index(0))}: "
            "it may be binary, or UTF-16 with no byte order mark. Save it as UTF-8."
        )
    try:
        encoding = encoding or _declared_encoding(content)
        return content.decode(encoding).lstrip("\ufeff")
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
