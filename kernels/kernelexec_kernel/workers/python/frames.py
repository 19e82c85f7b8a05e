"""The Arrow file in which DataFrames go to the SQL worker."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.introspection import for_type

MIXED_COLUMNS = b"kernelexec_mixed_columns"
"""Under this key, a table's metadata lists the columns that held values of several types, and now hold text."""
MARK = b"kernelexec_mark"
"""Under this key, it has what changes whenever Python makes or changes the frame."""


def write(frames: Iterable[tuple[Any, str]], path: str) -> None:
    """Takes each frame with its mark."""
    with pa.OSFile(path, "wb") as file:
        for frame, mark in frames:
            table = to_table(frame)
            table = table.replace_schema_metadata({**(table.schema.metadata or {}), MARK: mark})
            with pa.ipc.new_stream(file, table.schema) as stream:
                stream.write_table(table)


def to_table(frame: Any) -> Any:
    to_arrow = for_type(library.known.frames, type(frame))
    if not to_arrow:
        raise TypeError(f"SQL takes a DataFrame, not a {type(frame).__name__}")
    return to_arrow(frame)


def read(names: Sequence[str], path: str) -> Mapping[str, Any]:
    """Reads tables that map the file, and so take none of the session's memory."""
    with pa.memory_map(path) as file:
        return {name: pa.ipc.open_stream(file).read_all() for name in names}


def distinct(labels: Iterable[str]) -> list[str]:
    """Numbers the repeats, among which SQL counts those in another letter case."""
    names: list[str] = []
    repeats: dict[str, int] = {}
    for label in labels:
        name = label
        while name.lower() in repeats:
            repeats[label.lower()] += 1
            name = f"{label}_{repeats[label.lower()]}"
        repeats[name.lower()] = 0
        names.append(name)
    return names
