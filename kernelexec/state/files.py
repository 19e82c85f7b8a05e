"""Captures a session's folders and restores them. A rollback, an undo, a checkpoint and a fork all go through here."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Protocol

from kernelexec.errors import KernelExecError, LimitError, StateError, WorkspaceError
from kernelexec.state.chunks import Chunks, digests_of
from kernelexec.state.outcome import RestoreOutcome
from kernelexec.state.restoration import MAYBE_MOVED, Restoration, Wanted
from kernelexec.state.steps import Step, trim
from kernelexec.state.trees import (
    DISK_FULL,
    Files,
    FileVersion,
    Root,
    TrackedFolder,
    Tree,
    contents_of,
    has_copy,
    reason,
)
from kernelexec.workspace import Monitor, remove_tree
from kernelexec.workspace.folder import MAX_LISTED_ENTRIES
from kernelexec.workspace.monitor import SMALL_ENTRIES
from kernelexec.workspace.names import escape, quote
from kernelexec.workspace.scan import MAX_DEPTH, TICK_NS

WORKSPACE, PACKAGES, JOURNAL, HOME, TEMPORARY, SHARED = "workspace", "packages", "journal", "home", "temporary", "shm"
MAX_TRACKED_ENTRIES = 50_000
MAX_CAPTURED_BYTES = 8 * 2**30

Roots = Mapping[str, Root]

_ESSENTIAL = (WORKSPACE, PACKAGES, JOURNAL)
_SHOWN_AS = {WORKSPACE: "", HOME: "~/", TEMPORARY: "$TMPDIR/", SHARED: "/dev/shm/"}
_DATABASE_SUFFIXES = ("-wal", "-shm", "-journal")
_MAX_PASSES = 8
_UNSEEN = f"not fully tracked: unreadable, or past the limit of {MAX_TRACKED_ENTRIES:,} entries or {MAX_DEPTH} levels"
_IN_USE = "left as it is, since a running process has it open for writing"
_CHANGED_SINCE = "left as it is, since it was changed again after the cell"


class FileUsers(Protocol):
    """Tells which inodes the processes that work in the folders are using."""

    def open_files(self) -> list[tuple[int, int]]: ...
    def written_files(self) -> set[int]: ...
    def mapped_files(self) -> set[int]: ...


class FileHistory:
    """One session's files over time. It serves one caller at a time, who says each time where the folders are."""

    def __init__(self, chunks: Chunks) -> None:
        self.monitor = Monitor()
        self.processes: FileUsers | None = None
        self.has_captured = False
        self._chunks = chunks
        self._folders: dict[str, TrackedFolder] = {}
        self._recorded: Files = {}
        """A rollback returns to these."""
        self._is_outdated = True
        self._steps: list[Step] = []
        self._open: list[int] = []
        self._restored: Files = {}
        self._irreplaceable: set[int] = set()
        """While files are being put back, these are the sizes of those that have gone and have no copy."""

    @property
    def is_small(self) -> bool:
        """Tells whether there is a record, and it is tiny."""
        trees = self._recorded.values()
        return bool(trees) and not any(each.unseen or len(each.entries) >= SMALL_ENTRIES for each in trees)

    def digests(self) -> set[str]:
        """Returns the chunks that a rollback or an undo may need. Any thread may call this."""
        kept = (self._recorded, self._restored, *(step.before for step in list(self._steps)))
        return digests_of(content for files in kept for content in contents_of(files))

    def recorded(self, name: str, path: str) -> FileVersion | None:
        """Returns a file as a rollback would leave it."""
        return self._recorded[name].entries.get(path) if name in self._recorded else None

    def forget(self) -> None:
        """Gives up all that a rollback or an undo could return to."""
        self._recorded, self._restored, self._steps, self._is_outdated = {}, {}, [], True

    # Capturing

    def has_changes(self, roots: Roots) -> bool:
        """Returns False when `record` certainly has nothing to do. It reads no file."""
        folders = self._survey(roots, MAX_TRACKED_ENTRIES)
        if self._is_outdated or folders.keys() != self._recorded.keys() or self._has_opened_files():
            return True
        pairs = ((each, self._recorded[name]) for name, each in folders.items())
        return any(it.stale or len(it.present) != len(tree.entries) or it.unseen != tree.unseen for it, tree in pairs)

    def record(self, roots: Roots, budget: int) -> Step | None:
        """Takes the present files as those that a rollback returns to, with copies of the smallest `budget` bytes.

        Returns what it takes to undo the changes since the last record.
        """
        if not self.has_changes(roots):
            return None
        folders, earlier = {name: self._folders[name] for name in roots}, self._recorded
        if any(each.may_be_mapped for each in folders.values()) or self._has_opened_files():
            self._doubt_mapped(folders)
        copied = _smallest(folders, budget)
        with self._chunks.in_use():
            self._is_outdated = True
            with contextlib.suppress(OSError), self._chunks.adding() as batch:
                files = {
                    name: _only_copies(each.read(batch, copied[name]), copied[name]) for name, each in folders.items()
                }
                self._recorded, self._restored = files, {}
                batch.flush()
                # A copy that has met a full disk is tried again next time.
                self._is_outdated = any(
                    each.problem == DISK_FULL for it in files.values() for each in it.entries.values()
                )
            step = Step.between(earlier, self._recorded)
            if step:
                self._steps.append(step)
                trim(self._steps, self._recorded, budget)
        return step

    def adopt(self, roots: Roots, name: str, is_chosen: Callable[[str], bool], budget: int) -> None:
        """Takes the present state of some paths in one folder into the record, so that no rollback takes it back."""
        if name not in self._recorded:
            return
        folder, tree = self._survey({name: roots[name]}, MAX_TRACKED_ENTRIES)[name], self._recorded[name]
        entries = {path: each for path, each in tree.entries.items() if not is_chosen(path)}
        with contextlib.suppress(OSError), self._chunks.adding() as batch:
            for path in filter(is_chosen, folder.present):
                entries[path] = folder.read_entry(path, batch, folder.present[path].size <= budget)
            self._recorded = self._recorded | {name: Tree(entries, tree.unseen, tree.taken_ns)}
        self._is_outdated = True

    def capture(self, roots: Roots, like: Files) -> tuple[Files, list[str]]:
        """Copies all the present files, cut as in `like` where they have not been read before.

        A failure raises for a folder that a session cannot do without. Any other is left out whole, and named in the
        notices that come with the files. The caller keeps the chunks in use.
        """
        files, notices = {}, []
        self._is_outdated = self.has_captured = True
        for name, root in roots.items():
            try:
                files[name] = self._capture_folder(name, root, like.get(name))
            except (LimitError, WorkspaceError) as error:
                if name in _ESSENTIAL:
                    raise
                notices.append(f"The files in the {name} folder were not carried over. {error}")
        return files, notices

    def release(self, step: Step) -> int:
        """Gives up the chance to undo a step. Returns about how many bytes of copies that may have freed."""
        if step in self._steps:
            self._steps.remove(step)
        return sum(each.status.size for tree in step.before.values() for each in tree.entries.values())

    # Restoring

    def roll_back(self, roots: Roots) -> RestoreOutcome:
        """Goes back to the last record."""
        outcome = RestoreOutcome()
        self._note_irreplaceable(roots, self._recorded)
        for name in roots.keys() & self._recorded.keys():
            self._go_to(name, roots[name], self._recorded[name], MAX_TRACKED_ENTRIES, outcome)
        return outcome

    def undo(self, roots: Roots, step: Step) -> RestoreOutcome:
        """Takes back the newest step that is left. What has changed again since then stays."""
        outcome = RestoreOutcome()
        self._note_irreplaceable(roots, step.before)
        for name in roots.keys() & step.after.keys():
            before, present = step.before[name], self._look(name, roots[name])
            wanted, later = step.to_undo(name, present), step.changed_since(name, present)
            self._put_back(name, wanted, present, before, outcome, later=later, remove_contents=False)
            outcome.failures |= {_shown(name, path): _UNSEEN for path in before.unseen}
        self.release(step)
        return outcome

    def prepare(self, roots: Roots, files: Files) -> dict[str, Restoration]:
        """Does all of a restore that needs room on the disk, or raises `StateError`. No file changes."""
        prepared: dict[str, Restoration] = {}
        try:
            for name in roots.keys() & files.keys():
                present = self._look(name, roots[name], MAX_LISTED_ENTRIES)
                prepared[name] = Restoration(self._folders[name], self._chunks)
                prepared[name].prepare(present.changes_to(files[name]))
        except (OSError, KernelExecError) as error:
            for each in prepared.values():
                each.discard()
            raise StateError(f"The files cannot be restored: {reason(error)}") from error
        return prepared

    def restore(self, roots: Roots, files: Files, prepared: Mapping[str, Restoration] = {}) -> RestoreOutcome:
        """Makes the folders as they were captured."""
        outcome = RestoreOutcome()
        self._irreplaceable = set()
        self._restored = files  # The next record needs these copies, and would otherwise write them again.
        for name in roots.keys() & files.keys():
            self._go_to(name, roots[name], files[name], MAX_LISTED_ENTRIES, outcome, prepared.get(name))
        return outcome

    def _go_to(
        self,
        name: str,
        root: Root,
        goal: Tree,
        limit: int,
        outcome: RestoreOutcome,
        prepared: Restoration | None = None,
    ) -> None:
        tried: Wanted = {}
        for _ in range(_MAX_PASSES):
            present = self._look(name, root, limit)
            wanted = present.changes_to(goal)
            if tried and wanted.keys() <= tried.keys():
                break
            self._put_back(name, wanted, present, goal, outcome, prepared=prepared)
            tried, prepared = wanted, None
            if present.unseen <= goal.unseen:  # Otherwise this pass may have brought more into view.
                break
        outcome.failures |= {_shown(name, path): _UNSEEN for path in present.unseen | goal.unseen}

    def _put_back(
        self,
        name: str,
        wanted: Wanted,
        present: Tree,
        goal: Tree,
        outcome: RestoreOutcome,
        *,
        later: Collection[str] = (),
        remove_contents: bool = True,
        prepared: Restoration | None = None,
    ) -> None:
        folder = self._folders[name]
        wanted = {path: wanted[path] for path in wanted.keys() - (folder.root.spared & present.entries.keys())}
        # Such a process would go on writing where it had got to, and leave a gap of zeros.
        written = self.processes.written_files() if self.processes and wanted else set()
        left = {path: _IN_USE for path in wanted if path in folder.present and folder.present[path].inode in written}
        uncopied = {path: each.problem for path, each in wanted.items() if each and not has_copy(each, self._chunks)}
        left = _with_whole_databases(left | dict.fromkeys(later, _CHANGED_SINCE), uncopied, wanted)
        coming_back = {each.status.inode for path, each in wanted.items() if each and path not in left}
        for path, now in ((path, folder.present.get(path)) for path, each in wanted.items() if each is None):
            if now and now.size in self._irreplaceable and now.inode not in coming_back:
                left[path] = MAYBE_MOVED
        wanted = {path: each for path, each in wanted.items() if path not in left}
        # The temporary folder has moved if the kernel has ended since the restore was prepared.
        restoration = prepared if prepared and prepared.folder is folder else Restoration(folder, self._chunks)
        spare_before_ns = goal.taken_ns - TICK_NS if goal.unseen else 0
        restoration.run(wanted, present, spare_before_ns=spare_before_ns, remove_contents=remove_contents and not left)
        failures = {path: why for path, why in (left | restoration.failures).items() if "__pycache__/" not in path}
        outcome.failures |= {_shown(name, path): why for path, why in failures.items()}
        outcome.changed += [_shown(name, path) for path in sorted(wanted.keys() - failures.keys())]

    def _note_irreplaceable(self, roots: Roots, goal: Files) -> None:
        """A file that a cell has moved, even to another folder, must not be removed if it cannot be made again."""
        self._irreplaceable = set()
        for name in roots.keys() & goal.keys():
            if uncopied := {
                path: each for path, each in goal[name].entries.items() if not has_copy(each, self._chunks)
            }:
                present = self._survey({name: roots[name]}, MAX_TRACKED_ENTRIES)[name].present
                self._irreplaceable |= {
                    each.status.size for path, each in uncopied.items() if each.status.size and path not in present
                }

    # Looking

    def _survey(self, roots: Roots, limit: int) -> dict[str, TrackedFolder]:
        for name, root in roots.items():
            if name not in self._folders or self._folders[name].root != root:
                self._folders[name] = TrackedFolder(root, self._chunks, self.monitor)
            self._folders[name].survey(limit, afresh=limit != MAX_TRACKED_ENTRIES)
        closed = self.monitor.take_closed()
        for folder in self._folders.values():
            folder.doubt_closed(closed)
        return {name: self._folders[name] for name in roots}

    def _look(self, name: str, root: Root, limit: int = MAX_TRACKED_ENTRIES) -> Tree:
        """Returns a folder's present files, and copies none."""
        self._is_outdated = True
        folders = self._survey({name: root}, limit)
        self._doubt_mapped(folders)
        return folders[name].read(None)

    def _has_opened_files(self) -> bool:
        """Tells whether other files are open than at the last look for mappings, which is too slow for every cell."""
        has_files = any(each.has_content for each in self._folders.values())
        return bool(self.processes and has_files and [each for each, _ in self.processes.open_files()] != self._open)

    def _doubt_mapped(self, folders: Mapping[str, TrackedFolder]) -> None:
        """A write through a mapping moves no time stamp, so a mapped file is read each time, and once more after."""
        if self.processes and any(each.has_content for each in folders.values()):
            self._open = [inode for inode, _ in self.processes.open_files()]
            mapped = self.processes.mapped_files()
            for folder in folders.values():
                folder.doubt_mapped(mapped)

    def _capture_folder(self, name: str, root: Root, like: Tree | None) -> Tree:
        folder = self._survey({name: root}, MAX_LISTED_ENTRIES)[name]
        folder.require_whole(name, MAX_CAPTURED_BYTES)
        if name in _SHOWN_AS:
            self._doubt_mapped({name: folder})
        try:
            with self._chunks.adding() as batch:
                tree = folder.read(batch, folder.present, like)
        except OSError as error:
            raise StateError(f"The files could not be saved: {reason(error)}.") from error
        for path, entry in tree.entries.items():
            if entry.content is None and (entry.problem == DISK_FULL or (root.path / path).exists()):
                kind = StateError if entry.problem == DISK_FULL else WorkspaceError
                raise kind(f"Cannot copy {quote(_shown(name, path))} ({entry.problem}).")
        return Tree({path: each for path, each in tree.entries.items() if each.content is not None})


def copy_folder(source: Path, target: Path) -> None:
    """Copies a folder to a new one, in a place that only the host can reach."""
    chunks = Chunks(target.with_name(f"{target.name}-chunks"))
    history = FileHistory(chunks)
    history.monitor.close()
    try:
        target.mkdir()
        files, notices = history.capture({TEMPORARY: Root(source)}, {})
        for notice in notices + history.restore({TEMPORARY: Root(target)}, files).notices:
            raise WorkspaceError(notice)
    finally:
        remove_tree(chunks.folder)


def _shown(name: str, path: str) -> str:
    return _SHOWN_AS.get(name, f"<{name}>/") + escape(path) or "."


def _smallest(folders: Mapping[str, TrackedFolder], budget: int) -> dict[str, set[str]]:
    """Returns the paths in each folder that fit in a budget, the smallest first."""
    chosen: dict[str, set[str]] = {name: set() for name in folders}
    sizes = ((each.size, name, path) for name, folder in folders.items() for path, each in folder.present.items())
    for size, name, path in sorted(sizes):
        if (budget := budget - size) < 0:
            break
        chosen[name].add(path)
    return chosen


def _only_copies(tree: Tree, copied: Collection[str]) -> Tree:
    """Lets go of the copies that a checkpoint has made of other files."""
    others = {
        path: each._replace(content=None) for path, each in tree.entries.items() if each.content and path not in copied
    }
    return Tree(tree.entries | others, tree.unseen, tree.taken_ns)


def _with_whole_databases(left: dict[str, str], uncopied: dict[str, str], wanted: Wanted) -> dict[str, str]:
    """Returns which of the wanted paths stay as they are. A SQLite database's files go back together or not at all."""

    def database(path: str) -> str:
        return path.rpartition("-")[0] if path.endswith(_DATABASE_SUFFIXES) else path

    has_log = {database(path) for path in wanted if path.endswith(_DATABASE_SUFFIXES)}
    reasons = {database(path): why for path, why in uncopied.items() if database(path) in has_log}
    reasons |= {database(path): why for path, why in left.items()}
    return {path: reasons[database(path)] for path in wanted if database(path) in reasons}
