"""The libraries about which the worker knows only a fact or two."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from kernelexec_kernel.platforms.linux import proc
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


LIBRARY = Library(
    patches={"rich.console": [_use_text_console]},
    scalars={"dateutil": (), "pytz": ()},  # A time in one of their zones can be printed.
    ways_around={"psutil": _without_proc},
    reducers=dict.fromkeys(("sklearn.Tree", "xgboost.Booster", "lightgbm.Booster"), objects.self_contained),
    plain_reducers={"bs4.Tag": _soup_element},
    settings={
        "<YAML representers and constructors>": ("yaml", _yaml_tables),
        "<scikit-learn settings>": ("sklearn", lambda it: [partial(it.set_config, **it.get_config())]),
    },
    saved_setters={r"networkx\..*", r"sklearn\.set_config", r"yaml\..*add_\w+"},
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
