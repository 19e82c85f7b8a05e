"""Which files a cell created, modified or deleted."""

import base64
import hashlib
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from kernelexec.errors import WorkspaceError
from kernelexec.models.files import FileChange
from kernelexec.workspace.folder import Folder
from kernelexec.workspace.monitor import SMALL_ENTRIES, Monitor, Scanner
from kernelexec.workspace.names import escape, mime_type
from kernelexec.workspace.scan import MAX_DEPTH, SECOND_NS, TICK_NS, Scan, scan

MAX_TRACKED_ENTRIES = 10_000
MAX_REPORTED_FILES = 1_000
MAX_INLINE_FILE_BYTES = 5 << 20
MAX_INLINE_CELL_BYTES = 20 << 20

# A tree that is over the limit gets a shorter scan, and now and then a full one in case it has shrunk.
_SHORT_SCAN_ENTRIES = 500
_FULL_SCAN_SECONDS = 30
_MAX_DIGESTED_BYTES = 1 << 20

Change = Literal["created", "modified", "deleted"]
_MOST_ENTRIES = 200
_DELIVERABLE = re.compile(
    r"\.(?:csv|tsv|xlsx?|parquet|json|pdf|docx|pptx|html|md|txt|png|jpe?g|gif|svg|mp3|mp4|wav|zip)$", re.IGNORECASE
)
# Hidden files, and the random names of tempfile and mktemp.
_SCRATCH = re.compile(r"(?:^|/)(?:\.|tmp\.?\w{8})")


@dataclass(slots=True)
class Changes:
    """The files that changed, sorted by path, and a sentence for each way in which that list is incomplete."""

    files: list[FileChange] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Diff:
    """The changes that the files' status shows. It is false when there is certainly nothing to report."""

    after: Scan
    changed: dict[str, Change]
    doubtful: dict[str, bytes]
    """Only these files' content can tell whether they changed. Each has its earlier digest."""
    notices: list[str]

    def __bool__(self) -> bool:
        return bool(self.changed or self.doubtful or self.notices)


class Tracker:
    """Compares a folder with a baseline, which `refresh` takes first. For one caller at a time."""

    def __init__(self, folder: Folder, monitor: Monitor | None = None) -> None:
        self._folder = folder
        self._scanner = Scanner(str(folder.root), monitor or Monitor())
        self._baseline = self._digested = Scan()
        self._digests: dict[str, bytes] = {}
        self._full_scan_due = 0.0

    @property
    def is_small(self) -> bool:
        """Tells whether there was a last scan and it was tiny."""
        last = self._baseline
        return not last.over_limit and 0 < len(last.files) + len(last.directories) < SMALL_ENTRIES

    @property
    def baseline(self) -> Scan:
        return self._baseline

    def refresh(self) -> list[str]:
        """Takes the present state as the baseline, and returns the paths that are new since the last one."""
        before, self._baseline = self._baseline, self._scan()
        self._digest_recent_files()
        if before is self._baseline:
            return []
        return [escape(path) for path in self._baseline.files.keys() - before.files.keys() if before.covers(path)]

    def adopt(self, is_chosen: Callable[[str], bool]) -> None:
        """Takes the present state of some paths into the baseline, so that they do not count as changed."""
        present = self._scan()
        files = {path: each for path, each in self._baseline.files.items() if not is_chosen(path)}
        files |= {path: each for path, each in present.files.items() if is_chosen(path)}
        self._baseline = replace(self._baseline, files=files)
        self._digests = {path: each for path, each in self._digests.items() if not is_chosen(path)}

    def diff(self) -> Diff:
        """Returns what has changed since the baseline, and makes the present state the baseline. It reads no file."""
        before, after, digests = self._baseline, self._scan(), self._digests
        diff = Diff(after, {}, {}, _scan_notices(before, after))
        if after is before:
            return diff
        self._baseline, self._digests = after, {}
        if not digests and before.files == after.files:
            return diff
        for path, new in after.files.items():
            old = before.files.get(path)
            if old is None:
                if before.covers(path):
                    diff.changed[path] = "created"
            elif old != new and old.file != new.file:
                diff.changed[path] = "modified"
            elif path in digests:
                diff.doubtful[path] = digests[path]
            elif old.ctime_ns != new.ctime_ns and (old.mode, old.links) == (new.mode, new.links):
                # No chmod or hard link explains the new ctime, so the mtime was set back.
                diff.changed[path] = "modified"
        for path in before.files.keys() - after.files.keys():
            if after.covers(path):
                diff.changed[path] = "deleted"
                self._full_scan_due = 0.0
        return diff

    def describe(self, diff: Diff) -> Changes:
        """Reads the files that have changed, or may have."""
        changed, notices = dict(diff.changed), list(diff.notices)
        for path, digest in diff.doubtful.items():
            if self._digest(path) not in (digest, None):
                changed[path] = "modified"
        if len(changed) > MAX_REPORTED_FILES:
            notices.append(f"{len(changed):,} files changed; the list was cut short at {MAX_REPORTED_FILES:,}.")

        def importance(path: str) -> tuple[bool, bool, int, str]:
            return changed[path] == "deleted", not mime_type(path).startswith("image/"), path.count("/"), path

        files = []
        room = MAX_INLINE_CELL_BYTES
        for path in sorted(changed, key=importance)[:MAX_REPORTED_FILES]:
            signature = diff.after.files.get(path)
            size, data = signature.size if signature else 0, None
            cap = min(room, MAX_INLINE_FILE_BYTES)
            if signature and signature.is_regular and size <= cap and (content := self._read(path, cap)) is not None:
                size, data = len(content), base64.b64encode(content).decode()
                room -= size
            files.append(
                FileChange(path=escape(path), change=changed[path], size=size, mime_type=mime_type(path), data=data)
            )
        self._digest_recent_files()
        return Changes(sorted(files, key=lambda file: file.path), notices)

    def _scan(self) -> Scan:
        if self._baseline.over_limit and time.monotonic() < self._full_scan_due:
            # The top level, where most results go, stays fully tracked for as long as it fits.
            limit = MAX_TRACKED_ENTRIES if self._baseline.directories[""] else _SHORT_SCAN_ENTRIES
            return self._scanner.scan(limit, nested_limit=_SHORT_SCAN_ENTRIES)
        self._full_scan_due = time.monotonic() + _FULL_SCAN_SECONDS
        return self._scanner.scan(MAX_TRACKED_ENTRIES)

    def _digest_recent_files(self) -> None:
        """Notes the content of files so new that one more write could leave their times as they are."""
        if self._digested is self._baseline:
            return
        self._digests, self._digested = {}, self._baseline
        now, room, settled_ns = self._baseline.started_ns, _MAX_DIGESTED_BYTES, 0
        for path, signature in self._baseline.files.items():
            if not signature.is_recent(now):
                continue
            if signature.size > room or len(self._digests) >= SMALL_ENTRIES:
                settled_ns = max(settled_ns, signature.ctime_ns + TICK_NS)
            elif digest := self._digest(path):
                self._digests[path] = digest
                room -= signature.size
        # For large or many files, letting the clock tick is quicker than reading them.
        if settled_ns and (wait_ns := min(settled_ns - time.time_ns(), TICK_NS)) > 0:
            time.sleep(wait_ns / SECOND_NS)

    def _digest(self, path: str) -> bytes | None:
        content = self._read(path, _MAX_DIGESTED_BYTES)
        return None if content is None else hashlib.sha256(content).digest()

    def _read(self, path: str, cap: int) -> bytes | None:
        """Returns a file's content, or None if it is gone, unreadable or larger than `cap` by now."""
        try:
            with self._folder.open_read(path) as file:
                size = os.fstat(file.fileno()).st_size
                return file.read(size) if size <= cap else None
        except (WorkspaceError, OSError):
            return None


def _scan_notices(before: Scan, after: Scan) -> list[str]:
    if before.over_limit or after.over_limit:
        reason = f"the workspace has more than {MAX_TRACKED_ENTRIES:,} entries"
    elif before.too_deep or after.too_deep:
        reason = f"directories are nested more than {MAX_DEPTH} deep"
    else:
        return []
    return [f"File tracking was cut short because {reason}, so some changed files may not be listed."]


class Strays:
    def __init__(self, temporary: Path, home: Path) -> None:
        self._folders = {"": temporary, "home/": home}
        self._reported: set[str] = set()

    @property
    def is_untouched(self) -> bool:
        """Tells whether both folders hold only what a new kernel has. It is much quicker than a scan."""
        try:
            names = [name for folder in self._folders.values() for name in os.listdir(folder)]
        except OSError:
            return True
        return all(name.startswith(".") or name == "home" for name in names)

    def find_new(self) -> list[str]:
        """Returns the paths, relative to the temporary folder, that no earlier call has returned."""
        found = {
            prefix + path
            for prefix, folder in self._folders.items()
            for path, file in scan(str(folder), _MOST_ENTRIES).files.items()
            if file.size and _DELIVERABLE.search(path)
        }
        new, self._reported = found - self._reported, found
        return sorted(escape(path) for path in new if not _SCRATCH.search(path))
