"""Taking a workspace's files back to an earlier state, at a cost that follows what changed."""

import errno
import stat
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path

from kernelexec.errors import WorkspaceError
from kernelexec.workspace.copying import CHUNK_BYTES, read_link, reading
from kernelexec.workspace.folder import Folder
from kernelexec.workspace.monitor import SMALL_ENTRIES, Monitor, Scanner
from kernelexec.workspace.names import escape, quote
from kernelexec.workspace.restoration import Restoration, reason
from kernelexec.workspace.scan import MAX_DEPTH, SECOND_NS, TICK_NS, Scan, Signature
from kernelexec.workspace.versions import DISK_FULL, PAST_BUDGET, Store, Version, is_bytecode, is_doubtful

MAX_HISTORY_ENTRIES = 50_000

_MAX_PASSES = 8
_MAX_REASONS = 5
_MAX_NAMES = 10
_UNSEEN = f"not fully tracked: unreadable, or past the limit of {MAX_HISTORY_ENTRIES:,} entries or {MAX_DEPTH} levels"


@dataclass(slots=True, weakref_slot=True, eq=False)
class Step:
    """The previous versions of the paths that one `record` found changed. Only `FileHistory` looks inside."""

    versions: dict[str, Version | None] = field(default_factory=dict)
    unseen: frozenset[str] = frozenset()
    recorded_ns: int = 0


class FileHistory:
    """Keeps known states of a folder, with copies of at most `budget` bytes in `store`. It serves one caller at a time.

    It tracks `MAX_HISTORY_ENTRIES` entries, shallow ones first. Only the host may be able to reach `store`.
    """

    def __init__(self, folder: Folder, store: Path, budget: int, monitor: Monitor | None = None) -> None:
        self._root = str(folder.root)
        self._store = Store(store, budget)
        self._scanner = Scanner(self._root, monitor or Monitor())
        self._recorded: Scan | None = None
        self._unsettled: list[str] = []
        """These paths of the latest record may need another look, even if nothing has changed."""
        self._known: dict[str, Version] = {}
        self._unseen = frozenset({""})  # Directories that can hold more than is known.
        self._recorded_ns = 0
        self._steps: weakref.WeakSet[Step] = weakref.WeakSet()

    @property
    def is_small(self) -> bool:
        """Tells whether there is a known state and it is tiny."""
        return not self._unseen and len(self._known) < SMALL_ENTRIES

    def has_changes(self) -> bool:
        """Returns False when `record` and `rollback` certainly have nothing to do. It reads no file."""
        present, unseen = entries_of(self._scan())
        if unseen != self._unseen or len(present) != len(self._known):
            return True
        return any(self._needs_look(path, signature) for path, signature in present.items())

    def record(self) -> Step:
        """Takes the present state as the latest known one."""
        started_ns = time.time_ns()
        found, step = self._scan(), Step({}, self._unseen, self._recorded_ns)
        if found is self._recorded and not any(self._needs_look(path, found.files[path]) for path in self._unsettled):
            return step
        self._steps.add(step)
        present, unseen = entries_of(found)
        stale = [path for path, signature in present.items() if self._needs_look(path, signature)]
        gone = self._known.keys() - present.keys()
        by_inode = {old.signature.inode: old for path in (*gone, *stale) if (old := self._known.get(path))}
        fresh = {}
        for path in sorted(stale, key=lambda path: present[path].size):
            fresh[path] = self._capture(path, present[path], by_inode.get(present[path].inode))
        for path, new in fresh.items():
            old = self._known.get(path)
            if old is None:
                if _covers(self._known, self._unseen, path):
                    step.versions[path] = None
            elif old.signature == new.signature and (old.copy == new.copy or not old.doubtful):
                self._store.release(old)
            else:
                step.versions[path] = old
        step.versions.update({path: self._known.pop(path) for path in gone})
        self._known.update(fresh)
        self._unseen, self._recorded_ns, self._recorded = unseen, started_ns, found
        self._unsettled = [
            path
            for path, version in self._known.items()
            if version.doubtful or (version.signature.size and version.copy not in self._store)
        ]
        return step

    def adopt(self, is_chosen: Callable[[str], bool]) -> None:
        """Takes the present state of some paths into the latest known one, so that no rollback takes it back."""
        present = entries_of(self._scan())[0]
        for path in filter(is_chosen, {*present, *self._known}):
            if path not in present:
                self._store.release(self._known.pop(path))
            elif self._needs_look(path, present[path]):
                self._store.release(self._known.pop(path, None))
                self._known[path] = self._capture(path, present[path], None)
        self._recorded = None

    def leave_out_of_steps(self, is_chosen: Callable[[str], bool]) -> None:
        """Keeps an undo of any step so far from changing some paths."""
        for step in self._steps:
            for path in list(filter(is_chosen, step.versions)):
                self._store.release(step.versions.pop(path))

    def release(self, step: Step) -> None:
        """Gives up the chance to undo a step, and frees its copies."""
        while step.versions:
            self._store.release(step.versions.popitem()[1])

    def rollback(self) -> list[str]:
        """Goes back to the latest known state. Returns notices about what could not be restored."""
        wanted: dict[str, Version | None] = {}
        failures: dict[str, str] = {}
        for _ in range(_MAX_PASSES):
            present, unseen = entries_of(self._scan())
            tried, wanted = wanted, {}
            for path, version in self._known.items():
                if version.doubtful or version.signature != present.get(path):
                    wanted[path] = version
            for path in present.keys() - self._known.keys():
                if _covers(self._known, self._unseen, path):
                    wanted[path] = None
            if tried and wanted.keys() <= tried.keys():
                break
            failures = self._restore(wanted, self._unseen, self._recorded_ns, remove_contents=True)
            if unseen <= self._unseen:  # Otherwise this pass may have brought more into view.
                break
        return describe_failures(failures | dict.fromkeys(unseen | self._unseen, _UNSEEN))

    def undo(self, step: Step) -> list[str]:
        """Puts back the paths of the newest step that is left, and uses it up. Returns notices as `rollback` does."""
        failures = self._restore(step.versions, step.unseen, step.recorded_ns, remove_contents=False)
        for path in step.versions.keys() - failures.keys():
            self._store.release(self._known.pop(path, None))
            if version := step.versions.pop(path):
                self._known[path] = version
        self.release(step)
        unseen = self._unseen | step.unseen
        self._unseen = frozenset(path for path in unseen if not path or path in self._known)
        return describe_failures(failures | dict.fromkeys(step.unseen, _UNSEEN))

    def _restore(
        self, wanted: dict[str, Version | None], unseen: frozenset[str], recorded_ns: int, *, remove_contents: bool
    ) -> dict[str, str]:
        restoration = Restoration(self._root, self._store, wanted, recorded_ns - TICK_NS if unseen else 0)
        self._recorded = None
        restoration.run(remove_contents=remove_contents)
        return restoration.failures

    def _scan(self) -> Scan:
        return self._scanner.scan(MAX_HISTORY_ENTRIES, skip_clutter=False)

    def _needs_look(self, path: str, signature: Signature) -> bool:
        """Tells whether the path may have changed, or lacks a copy for which there is room by now."""
        known = self._known.get(path)
        if known is None or known.doubtful or known.signature != signature:
            return True
        if not signature.size or known.copy in self._store:
            return False
        if is_bytecode(path) or not self._store.accepts(signature.size):
            return False
        return known.problem == PAST_BUDGET or (known.problem == DISK_FULL and self._store.has_disk_for(signature.size))

    def _capture(self, path: str, signature: Signature, earlier: Version | None) -> Version:
        """Records a path's present version. `earlier` had the same inode, so its copy may still serve."""
        version = Version(signature)
        try:
            if stat.S_ISLNK(signature.mode):
                version.link = read_link(self._root, path)
            elif signature.size and not is_bytecode(path):
                is_costly = signature.size > CHUNK_BYTES or not self._store.accepts(signature.size)
                if is_costly and signature.is_recent(time.time_ns()):
                    time.sleep(TICK_NS / SECOND_NS)  # After one tick the status shows any further write.
                doubtful = is_doubtful(path, signature, time.time_ns())
                with reading(self._root, path) as file:
                    kept = earlier.copy if earlier else None
                    if kept and kept in self._store and self._store.matches(kept, file):
                        version.copy = self._store.share(kept)
                    else:
                        version.copy = self._store.add(file, signature.size)
                version.doubtful = doubtful and version.copy is not None
        except (OSError, WorkspaceError) as error:
            is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
            version.problem = DISK_FULL if is_full else f"no copy could be made: {reason(error)}"
        return version


def entries_of(found: Scan) -> tuple[dict[str, Signature], frozenset[str]]:
    """Returns a scan's files and directories, and those of the directories that it did not see in full."""
    present = found.files | {path: Signature(0, 0, 0, 0, mode, 0) for path, mode in found.modes.items()}
    return present, frozenset(path for path, is_seen in found.directories.items() if not is_seen)


def _covers(known: Container[str], unseen: frozenset[str], path: str) -> bool:
    """Tells whether a path that is not known was certainly absent."""
    while path := path.rpartition("/")[0]:
        if path in known:
            break
    return path not in unseen


def describe_failures(failures: dict[str, str]) -> list[str]:
    """Returns notices of the paths that could not be restored, given the reason for each."""
    by_reason = defaultdict(list)
    for path, why in sorted(failures.items()):
        by_reason[why].append(path)
    notices = []
    for why, paths in list(by_reason.items())[:_MAX_REASONS]:
        names = ", ".join(quote(escape(path) or ".") for path in paths[:_MAX_NAMES])
        more = f" and {len(paths) - _MAX_NAMES:,} more" if len(paths) > _MAX_NAMES else ""
        notices.append(f"Could not restore {names}{more} ({why}).")
    if others := sum(map(len, list(by_reason.values())[_MAX_REASONS:])):
        notices.append(f"Could not restore {others:,} more paths, for other reasons.")
    return notices
