"""What the worker may know about a third-party library, and the sum of what it knows.

Each module of `kernelexec_kernel.libraries` fills in a `Library`. The rest of the worker consults `known`.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Optional, TypeVar

from kernelexec_kernel.workers.python.compat import patching

if TYPE_CHECKING:
    from kernelexec_kernel.workers.python.fingerprints import Fingerprint
    from kernelexec_kernel.workers.python.saving.reducers import Reducers
    from kernelexec_kernel.workers.python.tracing.reach import Reach


Calls = list[Callable[[], object]]
Settings = dict[str, tuple[str, Callable[[Any], Calls]]]
"""This has each setting's name, its module, and what reads it from that module as the calls that make it again."""

ReadPage = Callable[[Any, range, Optional[str], bool], dict[str, list[Any]]]
"""This returns each column's values in some rows of a table, after sorting it by a column, descending or not."""

_Entry = TypeVar("_Entry")


class Table(NamedTuple):
    rows: int
    width: int
    labels: list[str]
    """These are those of the first columns, as are `dtypes`, which may be lazy."""
    dtypes: Iterable[str]


class Vector(NamedTuple):
    length: int
    unit: Literal["row", "item"]
    dtype: str


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Renderer(NamedTuple):
    """Serves a kind of chart that is made for a browser. Each function is given the chart's source."""

    summarise: Callable[[Any], Iterable[str]]
    draw: Callable[[Any], tuple[bytes, dict[str, Any]]]
    """This returns a PNG, and what the host should know about it."""
    package: str
    """This is what to install if `draw` raises ImportError."""


class Remedy(NamedTuple):
    """What to try when a cell has met a limit inside some part of a library."""

    timeout: str = ""
    out_of_memory: str = ""


class Generators(NamedTuple):
    """A module's random numbers. Each function is given the module, whose `seed()` reseeds its global generator."""

    is_unseeded: Callable[[Any], bool]
    """This tells whether no cell has seeded the global generator."""
    mark_unseeded: Callable[[Any], None]
    reseed_others: Callable[[Any, list[Any], bool], None]
    """This reseeds the other unseeded generators. It is also given the variables, and whether to reseed seeded ones."""
    state: Callable[[Any], object]
    """This returns something that changes as numbers are drawn from the global generator."""


@dataclass
class Pause:
    """The libraries' threads, stopped for the length of a fork."""

    is_complete: bool = True
    files: set[str] = field(default_factory=set)
    """A library caches these files, and would corrupt one that something else has changed."""
    undoing: Calls = field(default_factory=list)

    def resume(self) -> None:
        while self.undoing:
            with contextlib.suppress(Exception):
                self.undoing.pop()()


class Forks(NamedTuple):
    """How a module bears being forked. Each function is given the module."""

    is_unfit: Callable[[Any], bool] = lambda module: False
    """This tells whether it would hang in a fork, and offers no way to stop its threads first."""
    pause: Callable[[Any, Pause], None] = lambda module, pause: None
    free_locks: Callable[[Any], None] = lambda module: None
    """This runs in a copy that was made beside other threads."""
    forget_helpers: Callable[[Any], Iterable[int]] = lambda module: ()
    """This runs in a woken snapshot. It returns the lost processes that the module will start again."""
    is_saved_in: Literal["any process", "a child", "the worker"] = "any process"


@dataclass
class Library:
    """Nothing here imports a library. A table by module applies once that is imported; one by type has `type_key`s."""

    patches: dict[str, list[patching.Patch]] = field(default_factory=dict)
    """By module: see `patching.after_import`."""
    limits: dict[str, patching.Patch] = field(default_factory=dict)
    """By module: the patch that tells it the session's limits, which a template does not know."""
    rehearsals: dict[str, Callable[[Any], None]] = field(default_factory=dict)
    """By module: the usual first steps, which the template takes for what they load on first use."""

    scalars: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By package: its classes whose `str` is short, and runs none of the user's code."""
    outlines: dict[str, Callable[[Any, int], Table | Vector | Array | None]] = field(default_factory=dict)
    """By type: what tells a value's size, given the most columns to list."""
    weights: dict[str, Callable[[Any], int]] = field(default_factory=dict)
    """By type: what tells roughly how many bytes a value holds."""
    fingerprints: dict[str, Callable[[Fingerprint, Any], object]] = field(default_factory=dict)
    """By type: what returns something hashable that changes with a value's content."""
    mutators: dict[str, Callable[[str, bool], bool]] = field(default_factory=dict)
    """By type: what tells from a method's name, and whether it got `inplace=True`, if it writes to the value."""
    frames: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    """By type: what makes an Arrow table of a DataFrame, for SQL."""
    pages: dict[str, ReadPage] = field(default_factory=dict)
    """By type."""
    renderers: dict[str, Renderer] = field(default_factory=dict)
    """By the name in a MIME type, such as `plotly`."""

    contents: dict[str, Callable[[Reach, Any], Iterable[object]]] = field(default_factory=dict)
    """By type or package: what notes a value in a `Reach`, and returns what it holds. Any other value is opaque."""
    comparers: dict[str, Callable[[Any, Any, str], Iterator[str]]] = field(default_factory=dict)
    """By type: see `tracing.comparing.differences`."""
    own_data: dict[str, Callable[[set[str], list[str]], bool]] = field(default_factory=dict)
    """By module: what tells if a cell may write to data that it keeps. It gets the cell's attributes, and its strings
    if it names the module."""
    needs: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """By module: patterns in a script, each with a module that the library then imports."""

    near_matches: dict[str, Callable[[BaseException], str]] = field(default_factory=dict)
    """By module: see `advice.near_match`."""
    ways_around: dict[str, Callable[[BaseException], str]] = field(default_factory=dict)
    """By module: see `advice.way_around`."""
    remedies: dict[str, Remedy] = field(default_factory=dict)
    """By the start of a source file's path, such as `pandas/io/`."""

    reducers: Reducers = field(default_factory=dict)
    """By exact type: see `saving.reducers`."""
    inherited_reducers: Reducers = field(default_factory=dict)
    """By type, for its subclasses too."""
    plain_reducers: Reducers = field(default_factory=dict)
    """By type or package, for subclasses too. They need no state file, so they also serve what goes to a pool."""
    singletons: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By module: its objects that are saved by name, since a copy would be cut off from the process."""
    settings: Settings = field(default_factory=dict)
    saved_setters: set[str] = field(default_factory=set)
    """These patterns match the functions whose effect `settings` save, or that change nothing of the library's."""
    writers: dict[str, Callable[[Any], object]] = field(default_factory=dict)
    """By type: the test of whether a writer is unfinished. One that may write through another comes before it."""
    late_writers: set[str] = field(default_factory=set)
    """These packages open a file only when its writer is closed."""

    generators: dict[str, Generators] = field(default_factory=dict)
    """By module."""
    forks: dict[str, Forks] = field(default_factory=dict)
    """By module."""
    helper_threads: set[str] = field(default_factory=set)
    """These packages start their threads again when they need them."""
    resource_trackers: set[str] = field(default_factory=set)
    """These modules are copies of `multiprocessing.resource_tracker`."""


known = Library()


def load(*names: str) -> list[Library]:
    """Adds the named modules of `libraries` to `known`, or else all of them."""
    package = importlib.import_module("...libraries", __package__)  # The guest's package has another name.
    found = [importlib.import_module(f".{name}", package.__name__).LIBRARY for name in names or package.NAMES]
    for library in found:
        for name, table in vars(library).items():
            getattr(known, name).update(table)
    return found


def install() -> None:
    """Loads every library's module, and applies its patches."""
    for library in load():
        for module, patches in library.patches.items():
            patching.after_import(module, *patches)


def tell_limits() -> None:
    for module, patch in known.limits.items():
        patching.after_import(module, patch)


def in_use(table: dict[str, _Entry]) -> list[tuple[Any, _Entry]]:
    """Returns the entries of a table by module whose module has been imported, each with that module."""
    return [(sys.modules[name], entry) for name, entry in table.items() if name in sys.modules]


def are_unfit_for_forks() -> bool:
    return any(forks.is_unfit(module) for module, forks in in_use(known.forks))


def pause() -> Pause:
    paused = Pause()
    for module, forks in in_use(known.forks):
        forks.pause(module, paused)
    return paused
