"""Adds a DataFrame's columns to its display, as JSON, in the cells that ask for it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from IPython.core.formatters import BaseFormatter

from kernelexec_kernel.wire import TABLE_DATA
from kernelexec_kernel.workers.python import library, notices
from kernelexec_kernel.workers.python.introspection import for_type

MAX_VALUES = 250_000


class _Formatter(BaseFormatter):
    def __call__(self, obj: Any) -> dict[str, list[Any]] | None:
        kind = for_type(library.known.frames, type(obj))
        if not kind:
            return None
        if math.prod(obj.shape) > MAX_VALUES:
            notices.add(f"A DataFrame of more than {MAX_VALUES:,} values is shown without its data.")
            return None
        return kind.to_columns(obj)


@contextlib.contextmanager
def shown_by(shell: Any) -> Iterator[None]:
    shell.display_formatter.formatters[TABLE_DATA] = _Formatter()
    try:
        yield
    finally:
        shell.display_formatter.formatters.pop(TABLE_DATA, None)
