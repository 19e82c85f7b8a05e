"""A session's folders, used without blocking the engine's loop."""

import asyncio
import contextlib
import functools
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from kernelexec.background import offload
from kernelexec.errors import StateError, WorkspaceError
from kernelexec.kernel.connection import Kernel
from kernelexec.models.files import Arrival
from kernelexec.models.notices import Notice, of_kind
from kernelexec.platforms.folders import Layout
from kernelexec.session.journal import Journal
from kernelexec.state.chunks import Content
from kernelexec.state.files import HOME, JOURNAL, PACKAGES, SHARED, TEMPORARY, WORKSPACE
from kernelexec.state.outcome import RestoreOutcome
from kernelexec.state.restoration import Restoration
from kernelexec.state.states import State
from kernelexec.state.steps import Step
from kernelexec.state.stored import StoredSession
from kernelexec.state.trees import Files, Root, has_copy
from kernelexec.state.writing import explained
from kernelexec.workspace import Changes, Folder, Strays, Tracker, names
from kernelexec.workspace.folder import file_content
from kernelexec.workspace.scan import Scan

T = TypeVar("T")

_FRESH_RECORD_SECONDS = 0.2
_OF_LIBRARIES = re.compile(r"sem\.|__KMP_|joblib_|_?(mp|loky)-")
FILES_STAYED = "Files in the working directory were not restored: they stay as the code left them."
IN_EVERY_KERNEL = frozenset({"home", ".matplotlib"})
"""A sandbox makes these in its temporary folder."""


class Touched(NamedTuple):
    """A path that the host changes."""

    root: Path
    path: str
    is_replaced: bool = True
    """If false, what is in it is left: it is a directory that is made, or a file that gets attributes."""


def roots_of(layout: Layout, kernel: Kernel | None = None, spared: frozenset[str] = frozenset()) -> dict[str, Root]:
    """Returns the places of the folders that are part of a session's state. A caller's working directory is not."""
    ignored = IN_EVERY_KERNEL & spared if kernel else IN_EVERY_KERNEL
    roots = {
        PACKAGES: Root(layout.packages),
        JOURNAL: Root(layout.journal.parent),
        HOME: Root(layout.home),
        TEMPORARY: Root(layout.temporary_of(kernel.folder if kernel else None), ignored, spared),
    }
    if kernel:
        roots[SHARED] = Root(kernel.folder / "shm")
    return roots if layout.directory else {WORKSPACE: Root(layout.workspace), **roots}


def fill_folder(stored: StoredSession, state: State, options: str | None) -> None:
    """Blocks. Gives a new session's folder the files of a state whose chunks it has, and its file of options."""
    problem = f"The session's folder {stored.folder} cannot be written"
    with explained(problem):
        layout = Layout.create(stored.folder, None)
        if options is not None:
            layout.options.write_text(options)
    if notices := stored.files.restore(roots_of(layout), state.files).notices:
        raise StateError(f"{problem}. {notices[0]}")


class SessionFiles:
    def __init__(self, layout: Layout, stored: StoredSession, aliases: Sequence[str], undo_bytes: int | None) -> None:
        """Opens a session's folders. `undo_bytes` is the room for copies, or None where there are no snapshots."""
        self.layout = layout
        self.folder = Folder(layout.workspace)
        self.use_aliases(aliases)
        self.sandbox_paths: frozenset[str] = frozenset()
        """The sandbox has made these in the temporary folder."""
        self.strays: Strays | None = None
        """This finds the files that cells leave in the temporary folder."""
        self.is_temporary = False
        """The session lasts for one call of another's, so it does not wait for room among the kernels."""
        self.disk_use: int | None = None
        """The session uses no more disk than this, for as long as only the host changes its files."""
        self._stored = stored
        self._history = stored.files
        self._undo_bytes = undo_bytes
        self._added: dict[str, Arrival | None] = {}
        self._tracker = Tracker(self.folder, self._history.monitor)
        self._prepared: dict[str, Restoration] = {}
        self._recorded_at = 0.0
        self._is_in_cell = False
        self._has_company = False
        self._lock = asyncio.Lock()
        self.use_kernel(None)

    def use_aliases(self, aliases: Sequence[str]) -> None:
        """Sets the absolute paths at which cells see the workspace, beside its own."""
        self.folder.aliases = [str(self.layout.workspace), str(self.folder.root), *aliases]

    def use_kernel(self, kernel: Kernel | None) -> None:
        """Notes which kernel works in the folders, and so where the temporary one is."""
        self._kernel = kernel
        self._roots = roots_of(self.layout, kernel, self.sandbox_paths)
        # Packages are left out, since they have many files and a further one does no harm.
        undone = (name for name in (WORKSPACE, HOME, TEMPORARY, SHARED) if name in self._roots)
        self._undone = {
            name: self._roots[name] for name in undone if name == WORKSPACE or self._roots[name].path.exists()
        }
        guard = kernel.guard if kernel and kernel.guard.sees_processes else None
        self._history.monitor.open_files = guard.open_files if guard else None
        self._history.processes = guard
        if kernel is None:
            self.strays = None
        self.expect_changes()

    async def change(
        self, work: Callable[[], None], touched: Sequence[Touched], added: Mapping[str, bytes | str | None]
    ) -> None:
        """Does the host's own work, so that it is neither taken for a cell's nor taken back with one.

        The paths `added` to the workspace are announced, but for one that has the content beside it already.
        """

        def change() -> None:
            arrivals = {names.escape(path): self._arrival(path, content) for path, content in added.items()}
            times = {path: self._modified(path) for path, arrival in arrivals.items() if arrival != "new"}
            work()
            # Lineage knows a file by its size and time, so the time has to say whether the content is another.
            for path, earlier in times.items():
                if earlier and (arrivals[path] is None or self._modified(path) == earlier):
                    with contextlib.suppress(WorkspaceError):
                        self.folder.set_modified(path, earlier if arrivals[path] is None else time.time_ns())
            for each in touched:
                if each.root == self.folder.root and each.is_replaced and each.path not in added:
                    self._added.pop(names.escape(each.path), None)
            self._added |= {path: self._added.get(path) or arrival for path, arrival in arrivals.items()}
            for root in {each.root for each in touched} if self._is_in_cell else ():
                self._adopt(root, _chooser([each for each in touched if each.root == root]))

        self._recorded_at = 0.0
        await self._run(change)

    def expect_changes(self) -> None:
        """Notes that something other than a Python cell is changing the files, which no rollback may take back."""
        self._recorded_at, self.disk_use = 0.0, None

    def note_command(self) -> None:
        """Notes that a command is running, or has just been."""
        self.expect_changes()
        self._has_company = True

    async def begin_cell(self) -> None:
        self._has_company = False
        if self._kernel and self._kernel.commands:
            self.note_command()
        # A second look at a large workspace, straight after the last cell's, would find nothing.
        if self._history.is_small or time.monotonic() > self._recorded_at + _FRESH_RECORD_SECONDS:
            await self.release(await self.record())
        appeared = await self._run(self._tracker.refresh, quick=self._tracker.is_small)
        self._is_in_cell, self.disk_use = True, None
        if self.layout.directory:  # Only there does the host add files by itself.
            for path in sorted(appeared):
                self._added.setdefault(path, "new")

    async def look(self) -> None:
        """Takes the files as they are now for those that the next cell's changes are measured from."""
        await self._run(self._tracker.refresh, quick=self._tracker.is_small)

    @property
    def scan(self) -> Scan:
        """Returns the workspace as it was when a cell last began or ended."""
        return self._tracker.baseline

    def recorded_content(self, path: str, stamp: tuple[int, int]) -> Content | None:
        """Returns what a file held before the running cell, if it had this size and time and there is a copy."""
        found = self._history.recorded(WORKSPACE, names.unescape(path))
        is_that_version = found and (found.status.size, found.status.mtime_ns) == stamp
        return found.content if found and is_that_version and has_copy(found, self._stored.chunks) else None

    def end_cell(self) -> None:
        """Notes the end of a cell after which there is no `record`."""
        self._is_in_cell = False
        self.expect_changes()

    @property
    def is_quiet(self) -> bool:
        """Tells whether no cell or command is running."""
        return not (self._is_in_cell or (self._kernel and self._kernel.commands))

    def take_added(self) -> dict[str, Arrival | None]:
        """Returns the files that the host has written since this was last called."""
        added, self._added = self._added, {}
        return added

    def forget_added(self, paths: Collection[str]) -> None:
        for path in paths:
            self._added.pop(path, None)

    async def uploads(self) -> Counter[str]:
        """Returns how many times the host has written each file."""
        return await offload(Journal(self.layout.journal).uploads) + Counter(list(self._added))

    async def changes(self) -> Changes:
        diff = await self._run(self._tracker.diff, quick=self._tracker.is_small)
        return await self._run(lambda: self._tracker.describe(diff)) if diff else Changes([], [])

    async def record(self) -> Step | None:
        """Returns what it takes to undo the changes since the last record."""
        async with self._lock:
            self._is_in_cell, self.disk_use = False, None
            if self._undo_bytes is None or (self._history.is_small and not self._history.has_changes(self._undone)):
                return None
            step = await offload(self._history.record, self._undone, self._undo_bytes)
            self._recorded_at = time.monotonic()
            return step

    async def release(self, step: Step | None) -> None:
        if step is not None:
            await self._run(functools.partial(self._stored.release, step))

    async def roll_back(self) -> list[Notice]:
        """Returns notices of what could not be restored, as does `undo`."""
        outcome = await self._go_back(functools.partial(self._history.roll_back, self._undone))
        if self._has_company and outcome.changed:
            listed = names.quote_all(outcome.changed)
            notice = f"A command ran beside the cell, and its writes to these went back too: {listed}."
            return [*self._notices(outcome), Notice("files", notice)]
        return self._notices(outcome)

    async def undo(self, step: Step | None) -> list[Notice]:
        return self._notices(
            await self._go_back(lambda: self._history.undo(self._undone, step) if step else RestoreOutcome())
        )

    async def capture(self, like: Files, *, with_directory: bool) -> tuple[Files, list[str]]:
        """Returns all of the session's files, and notices of any folder that was left out."""
        roots = self._roots | ({WORKSPACE: Root(self.folder.root)} if with_directory and self.layout.directory else {})
        return await self._run(lambda: self._history.capture(roots, like))

    async def capture_packages(self) -> Files:
        return (await self._run(lambda: self._history.capture({PACKAGES: self._roots[PACKAGES]}, {})))[0]

    async def prepare(self, files: Files) -> None:
        """Begins a restore, which `restore` or `give_up_restore` ends. It changes no file, and may raise."""
        self._prepared = await self._run(lambda: self._history.prepare(self._roots, files))

    async def give_up_restore(self) -> None:
        while self._prepared:
            await self._run(self._prepared.popitem()[1].discard)

    async def restore(self, files: Files) -> RestoreOutcome:
        prepared, self._prepared = self._prepared, {}
        outcome = await self._go_back(lambda: self._history.restore(self._roots, files, prepared))
        if SHARED in files and SHARED not in self._roots:
            lost = (path for path in files[SHARED].entries if not _OF_LIBRARIES.match(path))
            outcome.failures |= {f"/dev/shm/{names.escape(path)}": "the kernel that had it has ended" for path in lost}
        return outcome

    def list_shared_memory(self) -> list[str]:
        with contextlib.suppress(KeyError, OSError):
            return os.listdir(self._roots[SHARED].path)
        return []

    async def put_away(self) -> None:
        """Frees the copies for rollback and undo, once the kernel has ended."""
        await self._run(self._history.forget)
        await offload(self._stored.sweep)

    async def _go_back(self, work: Callable[[], RestoreOutcome]) -> RestoreOutcome:
        self.expect_changes()
        with self._stored.chunks.in_use():
            return await self._run(work)

    def _notices(self, outcome: RestoreOutcome) -> list[Notice]:
        return of_kind("files", [FILES_STAYED, *outcome.notices] if self.layout.directory else outcome.notices)

    def _arrival(self, path: str, content: bytes | str | None) -> Arrival | None:
        try:
            size, data = self.folder.status(path).size, None if content is None else file_content(path, content)
            # Some clients send all of a conversation's files with every call.
            return None if data is not None and size == len(data) and self.folder.read(path) == data else "replaced"
        except WorkspaceError:
            return "new"

    def _modified(self, path: str) -> int | None:
        with contextlib.suppress(WorkspaceError):
            return self.folder.modified(path)
        return None

    def _adopt(self, root: Path, is_chosen: Callable[[str], bool]) -> None:
        if root == self.folder.root:
            self._tracker.adopt(is_chosen)
        for name, each in self._undone.items():
            if self._undo_bytes is not None and each.path.resolve() == root:
                self._history.adopt(self._undone, name, is_chosen, self._undo_bytes)

    async def _run(self, work: Callable[[], T], *, quick: bool = False) -> T:
        async with self._lock:  # A file call may come while a cell ends.
            # Going to a thread would cost more than looking at a few files.
            return work() if quick else await offload(work)


def _chooser(touched: Sequence[Touched]) -> Callable[[str], bool]:
    """Returns a test for the paths that are touched, in those that are replaced, or on the way to any."""
    spelt = {name: each.is_replaced for each in touched for name in (each.path, names.unescape(each.path))}
    above = {*spelt, *(str(parent) for path in spelt for parent in PurePosixPath(path).parents)}
    below = tuple(f"{path}/" for path, is_replaced in spelt.items() if is_replaced)
    return lambda path: path in above or path.startswith(below)


def describe_shared_memory(paths: Iterable[str]) -> list[Notice]:
    """Returns the notice that these files in /dev/shm, which is one kernel's own, have stayed behind."""
    own = sorted(names.escape(path) for path in paths if not _OF_LIBRARIES.match(path))
    return [Notice("files", f"These files in /dev/shm were not carried over: {names.quote_all(own)}.")] if own else []
