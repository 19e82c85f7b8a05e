"""Python's side of the names that it shares with SQL: the DataFrames that it lends, and its copies of SQL's tables.

The notes on them are in the namespace, so they go wherever the variables go: into snapshots, forks and saves.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import itertools
import re
import secrets
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from kernelexec_kernel import values
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.fingerprints import Fingerprint
from kernelexec_kernel.workers.python.introspection import for_type

_NOTES = "_kernelexec_sql_names"
"""By name, this has up to three things.

- `stamp`: the version of SQL's table that the variable is known to be no older than.
- `digest`: that of the copy of the table, until a cell changes it.
- `mark`: new at each change, by which SQL tells a frame that was made again from an equal, older one.
"""
_WORD = re.compile(r"[^\W\d]\w*")


def note_changes(shell: Any, names: Iterable[str]) -> None:
    """Notes that these variables are Python's own, and newer than any table."""
    if (notes := shell.user_ns.get(_NOTES)) is not None:
        for name in names:
            note = notes.pop(name, {})
            if name in shell.user_ns and (note or _is_frame(shell.user_ns[name])):
                notes[name] = {"stamp": note.get("stamp", ""), "mark": secrets.token_hex(8)}


def export_frames(shell: Any, request: Message) -> Message:
    """Writes, for SQL, Python's own DataFrames that have one of the given lower-case names."""
    wanted, notes = set(request["names"]), shell.user_ns.get(_NOTES, {})
    found = {
        name: (value, notes.get(name, {}).get("mark", ""))
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str)
        and name.lower() in wanted
        and _is_frame(value)
        and not _is_copy(value, notes.get(name))
    }
    if found:
        from kernelexec_kernel.workers.python import frames  # It imports Arrow, which not every session needs.

        frames.write(found.values(), request["path"])
    return {"names": list(found)}


def wanted_tables(shell: Any, request: Message) -> Message:
    """Gives the names that a cell reads, and the stamp of those and of each copy."""
    namespace = shell.user_ns
    notes = namespace.setdefault(_NOTES, {})
    copies = {name for name, note in notes.items() if "digest" in note and name in namespace}
    read = _names_read(shell, request["code"]) | copies.intersection(_WORD.findall(request["code"]))
    read = {name for name in read if name in namespace or name not in vars(namespace["__builtin__"])}
    stamps = {name: notes[name]["stamp"] if name in notes and name in namespace else "" for name in read | copies}
    return {"names": sorted(read), "stamps": stamps}


def import_tables(shell: Any, request: Message) -> Message:
    """Takes in the tables that SQL has written. Those that the cell does not read come without their rows."""
    namespace, notices, taken = shell.user_ns, [], []
    notes = namespace[_NOTES]
    with open(request["path"], "rb") as file:
        tables: Any = values.load(file, allow_pickle=True)
    for name, stamp, is_newer, frame in tables:
        note = notes.pop(name, {})
        digest = None if frame is None else values.digest(frame)
        if name in namespace and _is_copy(namespace[name], note):
            if digest != note["digest"]:
                del namespace[name]
                if digest:
                    notices.append(f"`{name}` was read again from SQL, where it has changed.")
        elif name in namespace and is_newer and _is_frame(namespace[name]):
            spare = next(each for each in _spare_names(name) if each not in namespace)
            namespace[spare] = namespace.pop(name)
            notices.append(
                f"`{name}` now means the SQL table, which is newer than Python's DataFrame of that name. "
                f"The DataFrame was renamed `{spare}`."
            )
        elif name in namespace:
            notes[name] = {"stamp": stamp, "mark": note.get("mark", "")}
            if stamp not in ("", note.get("stamp")) and not _is_frame(namespace[name]):
                notices.append(
                    f"`{name}` is Python's variable. To read the SQL table of that name, `del {name}` first."
                )
            continue
        if digest:
            namespace.setdefault(name, frame)
            notes[name] = {"stamp": stamp, "digest": digest, "mark": secrets.token_hex(8)}
            taken.append(name)
    return {"names": taken, "notices": notices[:20]}


def _spare_names(name: str) -> Iterator[str]:
    yield f"{name}_before_sql"
    yield from (f"{name}_before_sql_{number}" for number in itertools.count(2))


def _is_frame(value: object) -> bool:
    return for_type(library.known.frames, type(value)) is not None


def _is_copy(value: object, note: Message | None) -> bool:
    """Compares all of the content, since a cell can change a frame without being seen to."""
    with contextlib.suppress(values.EncodeError):
        return bool(note and "digest" in note and values.digest(value) == note["digest"])
    return False


def _names_read(shell: Any, cell: str) -> set[str]:
    """Returns the globals that a cell reads before it binds them, also through the functions of earlier cells."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            source = shell.input_transformer_manager.transform_cell(cell)
            code = compile(source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except Exception:  # The cell will say what is wrong with it.
        return set()
    bound: set[str] = set()
    waiting, found = list(_loads(code, bound)), set()
    if re.search(r"^\s*%+(?:time|timeit|capture|prun)\b", cell, re.MULTILINE):  # Their code is text until they run.
        waiting += _WORD.findall(cell)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            value = shell.user_ns.get(name)
            for each in () if _is_frame(value) else Fingerprint(value, shell.user_ns).code:
                waiting += _loads(each, set())
    return found


def _loads(code: types.CodeType, bound: set[str]) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME":
            bound.add(step.argval)
        elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and step.argval not in bound:
            yield step.argval
        elif isinstance(step.argval, types.CodeType):
            yield from _loads(step.argval, set(bound))


HANDLERS = {"export_frames": export_frames, "wanted_tables": wanted_tables, "import_tables": import_tables}
