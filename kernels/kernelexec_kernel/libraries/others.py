"""The libraries about which the worker knows only a fact or two."""

from __future__ import annotations

import os
from functools import partial, wraps
from typing import Any

from kernelexec_kernel.platforms.linux import proc
from kernelexec_kernel.workers import limits
from kernelexec_kernel.workers.python import advice
from kernelexec_kernel.workers.python.library import Calls, Forks, Library
from kernelexec_kernel.workers.python.saving.reducers import Saver, objects

_YAML_TABLES = ("representers", "multi_representers", "constructors", "multi_constructors", "implicit_resolvers")


def _use_text_console(console: Any) -> None:
    """Keeps rich to text. In a notebook it draws progress bars in a widget, and clears the output at each step."""
    console._is_jupyter = lambda: False


def _soup_element(saver: Saver, element: Any) -> Any:
    """Names an element of a Beautiful Soup, which saves a document as text and parses it again."""
    if getattr(element, "parent", None) is not None:
        saver.note("holds a copy of a Beautiful Soup element, so changes to it no longer reach its document")
    return NotImplemented


def _yaml_tables(yaml: Any) -> Calls:
    """Reads PyYAML's dumpers and loaders, each of which gets a table of its own only when something is added to it."""
    kinds = [kind for name, kind in vars(yaml).items() if name.endswith(("Dumper", "Loader"))]
    tables = ((kind, f"yaml_{name}") for kind in kinds for name in _YAML_TABLES)
    return [partial(setattr, kind, name, vars(kind)[name]) for kind, name in tables if name in vars(kind)]


def _without_proc(error: BaseException) -> str:
    if advice.raised_in(error, "psutil._pslinux") and not proc.read("self/statm"):
        return "This sandbox hides /proc from psutil. For memory use, try the resource module's getrusage."
    return ""


def _report_limit(psutil: Any) -> None:
    """Has `virtual_memory` go by the session's limit, since code sizes its work by that."""
    original, limit = psutil.virtual_memory, int((limits.max_memory or 0) * 2**20)

    @wraps(original, assigned=("__doc__",))
    def virtual_memory() -> Any:
        machine = original()
        total = min(machine.total, limit)
        free = max(0, min(machine.available, total - limits.used_memory()))
        percent = round(100 - 100 * free / total, 1)
        return machine._replace(total=total, available=free, free=free, used=total - free, percent=percent)

    virtual_memory.__module__, virtual_memory.__qualname__ = "psutil", "virtual_memory"
    if limit:
        psutil.virtual_memory = virtual_memory


LIBRARY = Library(
    limits={"psutil": _report_limit},
    patches={"rich.console": [_use_text_console]},
    scalars={"dateutil": (), "pytz": ()},  # A time in one of their zones can be printed.
    ways_around={"psutil": _without_proc},
    reducers=dict.fromkeys(("xgboost.Booster", "lightgbm.Booster"), objects.self_contained),
    plain_reducers={"bs4.Tag": _soup_element},
    settings={
        "<YAML representers and constructors>": ("yaml", _yaml_tables),
    },
    saved_setters={r"networkx\..*", r"yaml\..*add_\w+"},
    writers={
        "xlsxwriter.Workbook": lambda book: not book.fileclosed and not os.path.exists(book.filename),
        "tables.File": lambda file: file.isopen,
        "h5py.File": bool,
    },
    late_writers={"xlsxwriter"},
    # Their values may be on a device, or behind threads, that a child does not have.
    forks={
        **dict.fromkeys(("jax", "tensorflow"), Forks(is_unfit=lambda _: True, is_saved_in="the worker")),
        "cupy": Forks(is_saved_in="the worker"),
    },
)
