"""One line to follow an error, where the session knows something that saves the model a turn."""

from __future__ import annotations

import contextlib
import difflib
import errno
import itertools
import os
import re
import traceback
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kernelexec_kernel import installed
from kernelexec_kernel.text import quote
from kernelexec_kernel.workers.python import library

MOST_CANDIDATES = 2000
_MOST_LISTED = 30

has_network = True


def near_match(error: BaseException) -> str:
    """Returns the file, column or sheet that the code probably meant, or else those that there are, if it knows."""
    try:
        return _for_file(error) if isinstance(error, FileNotFoundError) else _first(library.known.near_matches, error)
    except Exception:  # Advice must never replace the error that it is about.
        return ""


def way_around(error: BaseException) -> str:
    """Returns what to do about something that the session lacks, or an empty string for any other error."""
    with contextlib.suppress(Exception):
        if found := _first(library.known.ways_around, error):
            return found
        if isinstance(error, ModuleNotFoundError) and error.name:
            return for_missing(error.name.partition(".")[0])
        if isinstance(error, OSError) and error.errno == errno.EXDEV:
            return "Use shutil.move, or give both paths relative to the current directory."
        if isinstance(error, PermissionError) and raised_in(error, "socket") and not has_network:
            return "This sandbox has no network, not even on localhost. Call the code directly, without a server."
    return ""


def _first(advisers: dict[str, Callable[[BaseException], str]], error: BaseException) -> str:
    return next(filter(None, (advise(error) for _, advise in library.in_use(advisers))), "")


def for_missing(module: str) -> str:
    if installed.is_installed(module):
        return ""
    package = installed.PACKAGE_NAMES.get(module, module)
    substitutes = " or ".join(installed.substitutes_for(module))
    use = f"Use {substitutes} instead. " if substitutes else ""
    if has_network:
        return f"{use}To install it, run `%pip install {package}`."
    return f"{use}There is no network for pip; only the application can add it, with packages=[{package!r}]."


def _for_file(error: FileNotFoundError) -> str:
    if not isinstance(error.filename, (str, os.PathLike)) or raised_in(error, "subprocess"):
        return ""
    files = list(itertools.islice(_files_here(), MOST_CANDIDATES))
    by_name = {os.path.basename(path): path for path in reversed(files)}
    wanted = os.fsdecode(error.filename)
    twin = twin_of(os.path.relpath(wanted), files) if wanted else None
    if twin:
        return explain_twin("", twin)
    if match := nearest(os.path.basename(wanted), by_name):
        return f"Did you mean {quote(by_name[match])}?"
    return f"The current directory has: {listed(files)}." if files else "The current directory has no files."


def _files_here() -> Iterator[str]:
    for folder, folders, names in itertools.islice(os.walk("."), MOST_CANDIDATES):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield from (os.path.normpath(os.path.join(folder, name)) for name in sorted(names) if not name.startswith("."))


def raised_in(error: BaseException, module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_tb(error.__traceback__))


def twin_of(wanted: str, candidates: Iterable[str]) -> str | None:
    """Returns a candidate that looks the same, and is made of other characters."""
    looks = unicodedata.normalize("NFKC", wanted)
    return next((name for name in candidates if name != wanted and unicodedata.normalize("NFKC", name) == looks), None)


def explain_twin(kind: str, name: str) -> str:
    return (
        f"Did you mean {kind}{name!a}? It looks the same but has other Unicode characters, so copy it as written here."
    )


def nearest(wanted: str, candidates: Iterable[str]) -> str | None:
    """Returns the closest candidate, without regard to letter case, spaces and punctuation."""

    def bare(name: str) -> str:
        return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())

    by_bare = {bare(name): name for name in candidates}
    close = difflib.get_close_matches(bare(wanted), by_bare, n=1, cutoff=0.7)
    containing = [name for name in by_bare if len(bare(wanted)) > 3 and bare(wanted) in name]
    found = close or (containing if len(containing) == 1 else [])
    return by_bare[found[0]] if found else None


def listed(names: list[Any]) -> str:
    shown = ", ".join((quote(name) if isinstance(name, str) else repr(name))[:100] for name in names[:_MOST_LISTED])
    return f"{shown} and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else shown
