"""Says how a value or a file that a script has made differs from the session's."""

from __future__ import annotations

import cmath
import filecmp
import itertools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelexec_kernel import values
from kernelexec_kernel.wire import Message
from kernelexec_kernel.workers.python import library
from kernelexec_kernel.workers.python.introspection import for_type
from kernelexec_kernel.workers.python.summaries import cut, summarise, type_name

TOLERANCE = 1e-9
"""Floats may differ by this share, since threads can add them up in another order."""

_MOST_DIFFERENCES = 10
_DEEPEST = 20
_LARGEST_READ = 64 * 2**20
# When an office file or a PDF was written, and the ids that are made from that.
_STAMPS = re.compile(
    rb"<dcterms:(created|modified)\b.*?</dcterms:\1>|/(?:Creation|Mod)Date ?\([^)]*\)|/ID\s*\[[^\]]*\]"
    rb"|<(dc:date|meta:creation-date)>.*?</\2>",
    re.DOTALL,
)
_RANDOM_IDS = re.compile(rb'(?<=["#])(?:[a-z]|image)[0-9a-f]{10}(?=[")])|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}')


def compare_variable(shell: Any, request: Message) -> Message:
    name = request["name"]
    if name not in shell.user_ns:
        return {"differences": [f"The script leaves no variable `{name}`."]}
    with open(request["path"], "rb") as file:
        return _reply(differences(values.load(file, allow_pickle=True), shell.user_ns[name], name))


def compare_file(workspace: str, shell: Any, request: Message) -> Message:
    return _reply(_file_differences(Path(request["path"]), Path(workspace, request["name"]), request["name"]))


def _reply(found: Iterator[str]) -> Message:
    return {"differences": [cut(each, 500) for each in itertools.islice(found, _MOST_DIFFERENCES)]}


def differ(where: str, old: object, new: object) -> str:
    return f"{where} is {old} in the session, and {new} from the script."


def differences(old: Any, new: Any, where: str, depth: int = 0) -> Iterator[str]:
    """Compares the session's value with the script's. `where` is the expression for both."""
    if type_name(old) != type_name(new):
        yield differ(f"The type of `{where}`", type_name(old), type_name(new))
    elif compare := for_type(library.known.comparers, type(old)):
        yield from compare(old, new, where)
    elif isinstance(old, (float, complex)):
        if not (cmath.isclose(old, new, rel_tol=TOLERANCE) or (old != old and new != new)):
            yield differ(f"`{where}`", old, new)
    elif depth < _DEEPEST and isinstance(old, (list, tuple)) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new)):
            yield from differences(*pair, f"{where}[{index}]", depth + 1)
    elif depth < _DEEPEST and isinstance(old, dict) and old.keys() == new.keys():
        for key in old:
            yield from differences(old[key], new[key], f"{where}[{key!r}]", depth + 1)
    elif hasattr(old, "__code__"):
        if (old.__code__.co_code, old.__code__.co_names) != (new.__code__.co_code, new.__code__.co_names):
            yield f"The function `{where}` has other code in the session than in the script."
    elif values.digest(old) != values.digest(new):
        yield from _object_differences(old, new, where, depth)


def _object_differences(old: Any, new: Any, where: str, depth: int) -> Iterator[str]:
    if depth < _DEEPEST and getattr(old, "__dict__", None) and hasattr(new, "__dict__"):
        # What only one of them has is a cache that some other cell has filled.
        for name in sorted(vars(old).keys() & vars(new).keys() - {"_cache"}):
            yield from differences(vars(old)[name], vars(new)[name], f"{where}.{name}", depth + 1)
    elif summarise(old) != summarise(new):
        yield differ(f"`{where}`", summarise(old), summarise(new))
    else:
        yield f"`{where}` has other content in the session than from the script."


def _file_differences(old: Path, new: Path, name: str) -> Iterator[str]:
    if not new.is_file():
        yield f"The script leaves no file {name!r}."
    elif filecmp.cmp(old, new, shallow=False):
        return
    elif zipfile.is_zipfile(old) and zipfile.is_zipfile(new):
        yield from _archive_differences(zipfile.ZipFile(old), zipfile.ZipFile(new), repr(name))
    elif max(old.stat().st_size, new.stat().st_size) > _LARGEST_READ:
        yield f"{name!r} has other content in the session than from the script."
    else:
        old_text, new_text = old.read_bytes(), new.read_bytes()
        if name.lower().endswith((".svg", ".html")):
            old_text, new_text = _RANDOM_IDS.sub(b"", old_text), _RANDOM_IDS.sub(b"", new_text)
        yield from _content_differences(old_text, new_text, repr(name))


def _archive_differences(old: zipfile.ZipFile, new: zipfile.ZipFile, name: str) -> Iterator[str]:
    with old, new:
        if alone := sorted(set(old.namelist()) ^ set(new.namelist())):
            yield f"Only one of the session's and the script's {name} has the part {alone[0]}."
        for part in sorted(set(old.namelist()) & set(new.namelist())):
            if old.getinfo(part).CRC == new.getinfo(part).CRC:
                continue
            if part.endswith((".xlsx", ".docx", ".pptx")):  # A chart in a presentation has its own workbook.
                old_part, new_part = (zipfile.ZipFile(each.open(part)) for each in (old, new))
                yield from _archive_differences(old_part, new_part, f"{part} in {name}")
            else:
                old_text, new_text = (each.read(part).replace(b"><c ", b">\n<c ") for each in (old, new))
                yield from _content_differences(old_text, new_text, f"{part} in {name}")


def _content_differences(old: bytes, new: bytes, name: str) -> Iterator[str]:
    old, new = _STAMPS.sub(b"", old), _STAMPS.sub(b"", new)
    if old != new and b"\0" in old + new:
        yield f"{name} has other content in the session than from the script."
    elif old != new:
        lines = itertools.zip_longest(old.splitlines(), new.splitlines(), fillvalue=b"")
        unlike = [(number, pair) for number, pair in enumerate(lines, 1) if pair[0] != pair[1]] or [(1, (old, new))]
        shown = (repr(cut(each.decode(errors="replace"), 150)) for each in unlike[0][1])
        yield differ(f"{name} differs in {len(unlike):,} line(s). Line {unlike[0][0]:,}", *shown)
