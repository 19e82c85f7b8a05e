"""A folder's files at one moment, and how they are read from a folder that untrusted code can change."""

import errno
import functools
import os
import stat
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelexec.errors import LimitError, WorkspaceError
from kernelexec.state.chunks import Batch, Chunks, Content, piece_of
from kernelexec.state.contents import read_content
from kernelexec.workspace import Monitor, attributes
from kernelexec.workspace.descriptors import closing, parent_of
from kernelexec.workspace.folder import MAX_LISTED_ENTRIES, open_regular
from kernelexec.workspace.monitor import Scanner
from kernelexec.workspace.names import quote
from kernelexec.workspace.scan import MAX_DEPTH, SECOND_NS, TICK_NS, Scan, Signature, scan

PAST_BUDGET = "past the size budget for copies"
DISK_FULL = "no copy could be made: the disk was full"
_QUICK_TO_READ_BYTES = 2**20


class FileVersion(NamedTuple):
    """One version of a file, a link or a directory."""

    status: Signature
    """Its `ctime_ns` is 0, since no restore can bring that back. Only a regular file has a size, a time and links."""
    target: str = ""
    attributes: tuple[tuple[str, str], ...] = ()
    content: Content | None = ()
    """This is None if there is no copy, and `problem` then says why."""
    stamp: int = 0
    """This tells apart versions that have no copy."""
    problem: str = PAST_BUDGET


def is_same(one: FileVersion | None, other: FileVersion | None) -> bool:
    """Tells whether a path certainly held the same at two moments. None is absence."""
    if one is other or one is None or other is None:
        return one is other
    has_copies = one.content is not None and other.content is not None
    is_alike = one.status[1:] == other.status[1:]  # In all but the inode, which a restore may change.
    is_alike = is_alike and (one.target, one.attributes) == (other.target, other.attributes)
    return is_alike and (one.content == other.content if has_copies else one.stamp == other.stamp)


@dataclass(frozen=True)
class Tree:
    """Everything in one folder, by relative path."""

    entries: dict[str, FileVersion] = field(default_factory=dict)
    unseen: frozenset[str] = frozenset()
    """These directories may hold more than is listed. The empty path is the folder itself."""
    taken_ns: int = 0

    def lacks(self, path: str) -> bool:
        """Tells whether nothing was at a path, for certain."""
        if path in self.entries:
            return False
        while (path := path.rpartition("/")[0]) and path not in self.entries:
            pass
        return path not in self.unseen

    def changes_to(self, goal: "Tree") -> dict[str, FileVersion | None]:
        """Returns what each path has to hold, or None if it has to go, for these files to become `goal`."""
        wanted: dict[str, FileVersion | None] = dict.fromkeys(filter(goal.lacks, self.entries))
        return wanted | {path: each for path, each in goal.entries.items() if not is_same(each, self.entries.get(path))}


Files = dict[str, Tree]
"""This has the tree of each of a session's folders, by the folder's name."""


def contents_of(files: Files) -> Iterator[Content]:
    return (each.content for tree in list(files.values()) for each in tree.entries.values() if each.content)


class Root(NamedTuple):
    """Where one of a session's folders is."""

    path: Path
    ignored: frozenset[str] = frozenset()
    """These names at its top level are the sandbox's own, and no part of a state."""
    spared: frozenset[str] = frozenset()
    """Restoring leaves these paths alone, since removing a mount point among them would end its mount."""


class TrackedFolder:
    """Reads one folder again and again, at a cost that follows what has changed."""

    def __init__(self, root: Root, chunks: Chunks, monitor: Monitor) -> None:
        self.root = root
        self.present: dict[str, Signature] = {}
        """This is what the last survey found."""
        self.stale: set[str] = set()
        """These paths may not hold what they did when they were last read."""
        self.has_content = False
        self.may_be_mapped = False
        """If true, a file was mapped at the last look, or has changed since, as the first write to a mapping does."""
        self._chunks = chunks
        self._scanner = Scanner(str(root.path), monitor)
        self._scan = Scan()
        self._mapped: set[str] = set()
        self._known: dict[str, tuple[Signature, FileVersion]] = {}

    @property
    def unseen(self) -> frozenset[str]:
        return frozenset(path for path, is_seen in self._scan.directories.items() if not is_seen)

    def survey(self, limit: int, *, afresh: bool = False) -> Scan:
        """Looks at the status of each file, and reads none."""
        look = functools.partial(scan, str(self.root.path)) if afresh else self._scanner.scan
        found = look(limit, skip_clutter=False, ignored=self.root.ignored)
        if found is not self._scan:
            self._scan = found
            self.present = found.files | {path: Signature(mode=mode) for path, mode in found.modes.items()}
            self.has_content = any(each.size for each in found.files.values())
            for path in self._known.keys() - self.present.keys():
                del self._known[path]
            self.stale &= self.present.keys()
            changed = {path for path, now in self.present.items() if self._known.get(path, (None,))[0] != now}
            self.stale |= changed
            self.may_be_mapped |= bool(changed)
        return found

    def require_whole(self, name: str, most_bytes: int) -> None:
        """Raises unless the last survey has seen everything, and that is not too much to copy."""
        size = sum(each.size for each in self.present.values())
        if self._scan.over_limit:
            raise LimitError(f"The {name} folder has more than {MAX_LISTED_ENTRIES:,} entries, too many to copy.")
        if self._scan.too_deep:
            raise LimitError(f"The {name} folder has directories nested more than {MAX_DEPTH} deep, too deep to copy.")
        if size > most_bytes:
            raise LimitError(f"The {name} folder has {size:,} bytes; the limit for a copy is {most_bytes:,}.")
        for path in self.unseen:
            raise WorkspaceError(f"Cannot copy {quote(path or '.')}: the directory cannot be read.")

    def doubt_mapped(self, inodes: Collection[int]) -> None:
        """Notes which files are mapped for writing now."""
        self._mapped = {path for path, each in self._scan.files.items() if each.inode in inodes} if inodes else set()
        self.stale |= self._mapped
        self.may_be_mapped = bool(self._mapped)

    def doubt_closed(self, names: Collection[str] | None) -> None:
        """Notes that files with these names, or with None any, may have been written with no change to their status."""
        if names is None or names:
            self.stale |= {path for path in self._scan.files if names is None or path.rpartition("/")[2] in names}

    def read(self, batch: Batch | None, copied: Collection[str] = (), like: Tree | None = None) -> Tree:
        """Returns the files of the last survey, and adds the content of the `copied` ones to `batch`.

        Files are cut as in `like`, if they have not been read before.
        """
        earlier = like.entries if like else {}
        entries = {path: self.read_entry(path, batch, path in copied, earlier.get(path)) for path in self.present}
        return Tree(entries, self.unseen, self._scan.started_ns)

    def read_entry(
        self, path: str, batch: Batch | None, is_copied: bool, like: FileVersion | None = None
    ) -> FileVersion:
        signature = self.present[path]
        old = self._known[path][1] if path in self._known else like
        if old and path not in self.stale and (not is_copied or has_copy(old, self._chunks)):
            return old
        if signature.size > _QUICK_TO_READ_BYTES or (batch and signature.size and not is_copied):
            _let_settle(signature)
        is_in_doubt = signature.size and (signature.is_recent(time.time_ns()) or path in self._mapped)
        entry = self._read(path, signature, batch if is_copied else None, old)
        if old and (is_same(old, entry) or path not in self.stale):
            entry = entry._replace(stamp=old.stamp)
        self._known[path] = signature, entry
        (self.stale.add if is_in_doubt else self.stale.discard)(path)
        return entry

    def note_restored(self, path: str, signature: Signature, entry: FileVersion) -> None:
        """Remembers what the host has just put at a path."""
        if entry.content is None or signature.size > _QUICK_TO_READ_BYTES:
            _let_settle(signature)
        self._known[path] = signature, entry._replace(status=entry.status._replace(inode=signature.inode))
        (self.stale.add if signature.is_recent(time.time_ns()) else self.stale.discard)(path)

    def _read(self, path: str, signature: Signature, batch: Batch | None, old: FileVersion | None) -> FileVersion:
        if signature.is_directory:
            return FileVersion(signature)
        inode, size, _, _, mode, _ = signature
        entry = FileVersion(signature._replace(ctime_ns=0) if signature.is_regular else Signature(inode, mode=mode))
        uncopied = entry._replace(content=None, stamp=time.time_ns())
        try:
            with parent_of(str(self.root.path), path) as (fd, name):
                if stat.S_ISLNK(mode):
                    return entry._replace(target=os.readlink(name, dir_fd=fd))
                if not signature.is_regular:
                    return entry
                with closing(open_regular(fd, name, path)) as file:
                    extended = tuple(sorted(attributes.read(file).items()))
                    # With no copy to make, hashing is of use only to show that nothing has changed.
                    if size and not batch and not (old and old.content and old.status.looks_like(signature)):
                        return uncopied._replace(attributes=extended)
                    earlier = (old and old.content) or ()
                    if batch and not earlier and size > _QUICK_TO_READ_BYTES:
                        batch.require_room(min(size, os.fstat(file).st_blocks * 512))
                    content = read_content(file, size, batch.add if batch else piece_of, earlier)
                    return uncopied._replace(attributes=extended, content=content)
        except (OSError, WorkspaceError) as error:
            is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            return uncopied._replace(problem=DISK_FULL if is_full else f"no copy could be made: {reason(error)}")


def has_copy(entry: FileVersion, chunks: Chunks) -> bool:
    return entry.content is not None and chunks.has(entry.content)


def _let_settle(signature: Signature) -> None:
    """Waits one tick if a file has just been written, after which its status shows any further write."""
    if signature.is_recent(time.time_ns()):
        time.sleep(TICK_NS / SECOND_NS)


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
