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
from collections.abc import Iterable, Iterator
from typing import Any

from kernelexec_kernel import libraries, processes
from kernelexec_kernel.text import quote
from kernelexec_kernel.workers.python import summaries

_MOST_CANDIDATES = 2000
_MOST_LISTED = 30
_QUOTED = re.compile(r"""['"`]([^'"`]{1,200})['"`]""")
_UNQUOTED_COLUMN = re.compile(r"(?:Column not found: |.*name ')(.+?)'?(?: is not defined)?$")
_OPTIONAL_DEPENDENCY = re.compile(r"(?:Missing optional dependency '|`Import )([\w-]+)")
_COLUMN_ERRORS = re.compile(r"Could not interpret (?:value|input)|is not the name of a column|name '.*' is not defined")

has_network = True


def near_match(error: BaseException) -> str:
    """Returns the file, column or sheet that the code probably meant, or else those that there are, if it knows."""
    try:
        return _for_file(error) if isinstance(error, FileNotFoundError) else _for_label(error)
    except Exception:  # Advice must never replace the error that it is about.
        return ""


def way_around(error: BaseException) -> str:
    """Returns what to do about something that the session lacks, or an empty string for any other error."""
    with contextlib.suppress(Exception):
        if isinstance(error, ImportError):
            return _for_import(error)
        if isinstance(error, OSError) and error.errno == errno.EXDEV:
            return "Use shutil.move, or give both paths relative to the current directory."
        if _raised_in(error, "psutil._pslinux") and not processes.read_proc("self/statm"):
            return "This sandbox hides /proc from psutil. For memory use, try the resource module's getrusage."
        if isinstance(error, PermissionError) and _raised_in(error, "socket") and not has_network:
            return "This sandbox has no network, not even on localhost. Call the code directly, without a server."
    return ""


def _for_import(error: ImportError) -> str:
    optional = _OPTIONAL_DEPENDENCY.match(str(error))
    module = optional[1] if optional else error.name if isinstance(error, ModuleNotFoundError) else None
    module = (module or "").partition(".")[0]
    if not module or libraries.is_installed(module):
        return ""
    package = libraries.PACKAGE_NAMES.get(module, module)
    substitutes = " or ".join(libraries.substitutes_for(module))
    use = f"Use {substitutes} instead. " if substitutes else ""
    if has_network:
        return f"{use}To install it, run `%pip install {package}`."
    return f"{use}There is no network for pip; only the application can add it, with packages=[{package!r}]."


def _for_file(error: FileNotFoundError) -> str:
    if not isinstance(error.filename, (str, os.PathLike)) or _raised_in(error, "subprocess"):
        return ""
    files = list(itertools.islice(_files_here(), _MOST_CANDIDATES))
    by_name = {os.path.basename(path): path for path in reversed(files)}
    wanted = os.fsdecode(error.filename)
    twin = _twin(os.path.relpath(wanted), files) if wanted else None
    if twin:
        return _explain_twin("", twin)
    if match := _nearest(os.path.basename(wanted), by_name):
        return f"Did you mean {quote(by_name[match])}?"
    return f"The current directory has: {_listed(files)}." if files else "The current directory has no files."


def _files_here() -> Iterator[str]:
    for folder, folders, names in itertools.islice(os.walk("."), _MOST_CANDIDATES):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield from (os.path.normpath(os.path.join(folder, name)) for name in sorted(names) if not name.startswith("."))


def _for_label(error: BaseException) -> str:
    """Covers a table's columns and a workbook's sheets."""
    message = str(error.args[0]) if error.args else ""
    if message.startswith("Worksheet "):
        books = (getattr(each, "sheet_names", None) or getattr(each, "sheetnames", None) for each in _receivers(error))
        return f"The sheets are: {_listed(next(filter(None, books)))}."
    is_attribute = isinstance(error, AttributeError) and message.startswith("'DataFrame")
    if not (isinstance(error, KeyError) or is_attribute or _COLUMN_ERRORS.search(message)):
        return ""
    frame = _frame_behind(error)
    if frame is None:
        return ""
    columns = [label for label in frame.columns[:_MOST_CANDIDATES] if isinstance(label, str)]
    unquoted = _UNQUOTED_COLUMN.match(message)
    wanted = _QUOTED.findall(message)[is_attribute:] or [unquoted[1] if unquoted else message]
    missing = [name for name in wanted if name not in columns]
    if twin := next(filter(None, (_twin(name, columns) for name in missing)), None):
        return _explain_twin("the column ", twin)
    if matches := list(dict.fromkeys(filter(None, (_nearest(name, columns) for name in missing)))):
        return f"Did you mean the column{'s' * (len(matches) > 1)} {_listed(matches)}?"
    if missing and not is_attribute and message.isprintable() and not message.lstrip("-").isdigit():
        return f"The columns are: {_listed(list(frame.columns[:_MOST_CANDIDATES]))}."
    return ""


def _frame_behind(error: BaseException) -> Any:
    """Returns the DataFrame that the outermost library call was given."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if str(frame.f_globals.get("__name__")).startswith(("pandas", "seaborn", "plotly", "patsy", "statsmodels")):
            for value in list(frame.f_locals.values()):
                if summaries.package_of(type(value)) == "pandas":
                    table = value if summaries.library_class(value, "pandas", "DataFrame") else vars(value).get("obj")
                    if summaries.library_class(table, "pandas", "DataFrame"):
                        return table
    return None


def _receivers(error: BaseException) -> list[Any]:
    return [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


def _raised_in(error: BaseException, module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_tb(error.__traceback__))


def _twin(wanted: str, candidates: Iterable[str]) -> str | None:
    """Returns a candidate that looks the same, and is made of other characters."""
    looks = unicodedata.normalize("NFKC", wanted)
    return next((name for name in candidates if name != wanted and unicodedata.normalize("NFKC", name) == looks), None)


def _explain_twin(kind: str, name: str) -> str:
    return (
        f"Did you mean {kind}{name!a}? It looks the same but has other Unicode characters, so copy it as written here."
    )


def _nearest(wanted: str, candidates: Iterable[str]) -> str | None:
    """Returns the closest candidate, without regard to letter case, spaces and punctuation."""

    def bare(name: str) -> str:
        return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())

    by_bare = {bare(name): name for name in candidates}
    close = difflib.get_close_matches(bare(wanted), by_bare, n=1, cutoff=0.7)
    containing = [name for name in by_bare if len(bare(wanted)) > 3 and bare(wanted) in name]
    found = close or (containing if len(containing) == 1 else [])
    return by_bare[found[0]] if found else None


def _listed(names: list[Any]) -> str:
    shown = ", ".join((quote(name) if isinstance(name, str) else repr(name))[:100] for name in names[:_MOST_LISTED])
    return shown + f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
