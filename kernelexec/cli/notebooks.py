"""Finds the code cells of a notebook."""

import json
import re
from typing import Any

from kernelexec.cli.program import Program, SourceCell
from kernelexec.errors import OptionError
from kernelexec.kernel.languages import PYTHON

_FIRST_KEY = re.compile(r'\s*\{\s*"(cells|metadata|nbformat|nbformat_minor|worksheets)"\s*:')


def is_notebook(text: str) -> bool:
    """For input whose name does not tell."""
    return _FIRST_KEY.match(text) is not None and '"nbformat"' in text


def parse(text: str, name: str, language: str | None) -> Program:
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
    cells = [SourceCell(code) for code in sources if code.strip()]
    return Program(cells, _language_of(_look_up(notebook, "metadata"), name) if language is None else language)


def _language_of(metadata: object, name: str) -> str:
    language = _look_up(metadata, "kernelspec", "language") or _look_up(metadata, "language_info", "name") or PYTHON
    if not isinstance(language, str):
        raise OptionError(f"{name} gives its language as {language!r:.80}, which is not a name. Use --language.")
    return language


def _code_of(entry: object, place: str) -> str:
    kind, source = _look_up(entry, "cell_type"), _look_up(entry, "source")
    tags = _look_up(entry, "metadata", "tags")
    if kind in ("markdown", "raw") or (isinstance(tags, list) and "skip-execution" in tags):
        return ""
    if kind != "code":
        raise OptionError(f'{place} needs a "cell_type" of "code", "markdown" or "raw", not {kind!r:.80}')
    lines = source if isinstance(source, list) else [source]
    if not all(isinstance(line, str) for line in lines):
        raise OptionError(f'{place} has no "source" text')
    return "".join(lines)


def _look_up(value: object, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
