"""Plain, short tracebacks: the frames of the user's own code, and the last frame of a library."""

from __future__ import annotations

import builtins
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from traceback import FrameSummary, TracebackException

from kernelexec_kernel.text import shorten
from kernelexec_kernel.wire import Message

CELL_PREFIX = "<cell "

_MOST_FRAMES = 12
_MOST_RELATED = 4
_LONGEST_LINE = 300
_LONGEST_MESSAGE = 10_000
_ENGINE_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("kernelexec_kernel", "IPython", "ipykernel"))
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_CELL_FOLDER = re.compile(r'File "[^"\n]*/(?=<cell )')
_GROUP = getattr(builtins, "BaseExceptionGroup", ())


def describe(error: BaseException) -> Message:
    try:
        value = str(error)
    except Exception:
        value = "<the exception has no readable message>"
    text = join(_chain(error, depth=0))
    return {"name": type(error).__name__, "value": shorten(value, _LONGEST_MESSAGE), "traceback": text}


def join(lines: list[str]) -> str:
    return _CELL_FOLDER.sub('File "', "\n".join(lines))


def _chain(error: BaseException, depth: int) -> list[str]:
    frames, ending = _summarise(error)
    lines = [*frames, ending]
    if depth == _MOST_RELATED:
        return lines
    if isinstance(error, _GROUP):
        for member in error.exceptions[:_MOST_RELATED]:
            lines += ["  | " + line for block in _chain(member, _MOST_RELATED) for line in block.split("\n")]
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is None:
        return lines
    if any(is_users(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(earlier.__traceback__)):
        joint = "That exception caused this one:" if error.__cause__ else "While handling that, this one was raised:"
        return [*_chain(earlier, depth + 1), "", joint, "", *lines]
    # A library's own detours are noise, apart from a cause that says something new.
    cause = _summarise(earlier)[1]
    return lines if not error.__cause__ or cause == ending else [f"Caused by {cause}", *lines]


def _summarise(error: BaseException) -> tuple[list[str], str]:
    summary = TracebackException(type(error), error, error.__traceback__, lookup_lines=False)
    ending = shorten("".join(summary.format_exception_only()).rstrip(), _LONGEST_MESSAGE)
    return format_stack(summary.stack), ending


def format_stack(stack: Iterable[FrameSummary]) -> list[str]:
    """Returns a traceback without its ending, or nothing if none of the frames is the user's."""
    frames = [frame for frame in stack if not _is_engines(frame.filename)]
    if not any(is_users(frame.filename) for frame in frames):
        return []
    lines = [_format(frame) for frame in frames if is_users(frame.filename) or frame is frames[-1]]
    if len(lines) > _MOST_FRAMES:
        half = _MOST_FRAMES // 2
        lines[half:-half] = [f"  [... {len(lines) - _MOST_FRAMES} frames omitted ...]"]
    return ["Traceback (most recent call last):", *lines]


def _format(frame: FrameSummary) -> str:
    place = f'  File "{_library_name(frame.filename) or frame.filename}", line {frame.lineno}, in {frame.name}'
    source = frame.line or ""
    if len(source) > _LONGEST_LINE:
        source = source[:_LONGEST_LINE] + " ..."
    return f"{place}\n    {source}" if source else place


def _library_name(filename: str) -> str | None:
    """Returns the path from the top of an installed library, or None for any other file."""
    _, marker, name = filename.rpartition(f"-packages{os.sep}")
    if marker:
        return name
    return filename[len(_STANDARD_LIBRARY) :] if filename.startswith(_STANDARD_LIBRARY) else None


def _is_engines(filename: str) -> bool:
    return any(folder in filename for folder in _ENGINE_FOLDERS) and not is_cell(filename)


def cell_name(number: int, folder: str = "") -> str:
    """Returns a new file name for a cell's code. Magics compile code of their own under the same number."""
    name = os.path.join(folder, f"{CELL_PREFIX}{number}>")
    while name in linecache.cache:
        name = name[:-1] + "'>"
    return name


def is_importing() -> bool:
    """Tells whether the caller runs as part of an import."""
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(sys._getframe()))


def is_cell(filename: str) -> bool:
    """Tells whether code with this file name was typed into a cell."""
    return os.path.basename(filename).startswith((CELL_PREFIX, "<timed ", "<magic-"))


def is_users(filename: str) -> bool:
    """Tells whether a file is a cell or one of the session's own modules, and not a library's."""
    if is_cell(filename):
        return True
    return os.path.isabs(filename) and not _is_engines(filename) and _library_name(filename) is None
