"""Advice on the mistakes that the host can see in a cell's code."""

import re
from collections.abc import Collection, Iterator

from kernelexec.backends.cell import Cell
from kernelexec.kernel.languages import PYTHON
from kernelexec.workspace.names import TEMPORARY_PATHS, WORKSPACE_PATHS

_LONGEST_CHECKED = 100_000
_COMMENT_MARKS = {PYTHON: "#", "bash": "#", "javascript": "//", "sql": "--"}
_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`"""
_ESCAPED_BREAKS = "The line breaks arrived as the two characters \\n. Send the code again with real ones."
_TEMPORARY = (*TEMPORARY_PATHS, "/dev/shm")
_USUAL_FOLDER = re.compile(rf"(?<![\w./~}})\]-])({'|'.join([*WORKSPACE_PATHS, *_TEMPORARY])})(?![\w.-])")


def advise(cell: Cell, error: str, missing_folders: Collection[str], usable: Collection[str]) -> Iterator[str]:
    """Yields advice on a cell, which has failed with `error` unless that is empty.

    `missing_folders` are usual ones that this kernel cannot use, apart from the `usable` paths inside them.
    """
    code = cell.code[:_LONGEST_CHECKED].strip()
    if "\\n" in code and "\n" not in code:
        if _comment_hides_code(code, _COMMENT_MARKS.get(cell.language.family, "#")):
            yield f"Everything after the first comment was part of it, and did not run. {_ESCAPED_BREAKS}"
        elif "after line continuation character" in error:
            yield _ESCAPED_BREAKS
    if missing_folders:
        text = f"{code}\n{error}"
        for found in _USUAL_FOLDER.finditer(text):
            if found[1] in missing_folders and not text.startswith(tuple(usable), found.start()):
                temporary = ", or $TMPDIR (tempfile) for scratch files" if found[1] in _TEMPORARY else ""
                yield f"{found[1]} cannot be used here. Use paths relative to the current directory{temporary}."
                return


def _comment_hides_code(line: str, mark: str) -> bool:
    for found in re.finditer(rf"{_QUOTED}|(?:^|(?<=[\s;)])|(?<=\\n))({mark}.*)", line):
        if found[1]:
            return (
                re.search(r"\\n\s*[\w(\[!%]", re.sub(_QUOTED, "", found[1]) if found.start() else found[1]) is not None
            )
    return False
