"""The functions that saved files call by import path.

They are part of the format: keep this module's path, and each function's name and arguments.
"""

from __future__ import annotations

import functools
import io
import types
from typing import Any
from urllib.parse import quote

from kernelexec_kernel.workers.python.saving import process


def function(code: types.CodeType, home: Any, closure: Any) -> Any:
    return types.FunctionType(code, home if isinstance(home, dict) else vars(home), closure=closure)


def cell() -> Any:
    return types.CellType()


def setstate(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def enum_setstate(kind: Any, state: Any) -> None:
    set_class_state, class_state, members = state
    set_class_state(kind, class_state)
    for name, attributes in members.items():
        vars(kind[name]).update(attributes)


def cached(wrapped: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def closed_file() -> Any:
    with io.StringIO() as file:
        return file


def polars_series(name: str, chunks: list[Any], dtype: Any) -> Any:
    import polars

    return polars.concat([polars.Series(name, chunk).cast(dtype) for chunk in chunks], rechunk=False)


def database(path: str, content: bytes | str, foreign_keys: int) -> Any:
    """Without a path it is in memory, and `content` is its image or an SQL script."""
    import sqlite3

    connection = sqlite3.connect(f"file:{quote(process.located(path))}?mode=rw" if path else ":memory:", uri=True)
    if isinstance(content, str):
        connection.executescript(content)
    else:
        image = sqlite3.connect(":memory:")  # A deserialised database cannot grow past 1 GiB, but its copy can.
        image.deserialize(content)
        image.backup(connection)
        image.close()
    connection.execute(f"PRAGMA foreign_keys = {foreign_keys:d}")
    return connection
