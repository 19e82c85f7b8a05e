"""Tells that nothing in a large workspace has changed, without a scan of it. It uses Linux's inotify."""

import contextlib
import functools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelexec.system import native
from kernelexec.workspace.scan import Scan, scan

SMALL_ENTRIES = 64
_MOST_WATCHES = 5_000
_MOST_CLOSED = 10_000
# On these, every change passes through this machine's kernel.
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay"}
_EVENTS = ["MODIFY", "ATTRIB", "CLOSE_WRITE", "MOVED_FROM", "MOVED_TO", "CREATE", "DELETE", "DELETE_SELF", "MOVE_SELF"]


class _Inotify:
    """This process's one inotify instance, since a user may have only 128. Any thread may call it."""

    def __init__(self) -> None:
        from inotify_simple import INotify, flags

        self._inotify = INotify(nonblocking=True)
        self._flags: Any = flags
        self._mask = sum(flags[name] for name in _EVENTS)
        self._lock = threading.Lock()
        self._monitors: defaultdict[int, weakref.WeakSet[Monitor]] = defaultdict(weakref.WeakSet)

    def add(self, directory: int, monitor: "Monitor") -> None:
        with self._lock:
            watch = self._inotify.add_watch(f"/proc/self/fd/{directory}", self._mask)
            self._monitors[watch].add(monitor)
            monitor.watches.add(watch)

    def remove(self, monitor: "Monitor") -> None:
        with self._lock:
            while monitor.watches:
                self._monitors[watch := monitor.watches.pop()].discard(monitor)
                if not self._monitors[watch]:
                    del self._monitors[watch]
                    with contextlib.suppress(OSError):  # Its directory has gone.
                        self._inotify.rm_watch(watch)

    def deliver(self) -> None:
        """Raises the version of each monitor for which there are events."""
        with self._lock:
            for watch, mask, name in {(each.wd, each.mask, each.name) for each in self._inotify.read(timeout=0)}:
                for each in list(self._monitors) if mask & self._flags.Q_OVERFLOW else [watch]:
                    for monitor in self._monitors.get(each, ()):
                        monitor.version += 1
                        if mask & (self._flags.CLOSE_WRITE | self._flags.Q_OVERFLOW):
                            monitor.note_closed(name)
                        if mask & self._flags.IGNORED:
                            monitor.watches.discard(watch)
                if mask & self._flags.IGNORED:
                    self._monitors.pop(watch, None)


_shared: list[_Inotify] = []
_starting = threading.Lock()
os.register_at_fork(after_in_child=_shared.clear)


def _inotify() -> _Inotify:
    with _starting:
        if not _shared:
            _shared.append(_Inotify())
        return _shared[0]


class Monitor:
    """Counts the changes to one folder's watched directories. Where it cannot be sure, it counts one anyway."""

    def __init__(self) -> None:
        self.version = 0
        self.watches: set[int] = set()
        self.open_files: Callable[[], object] | None = None
        """This describes the files that the kernel holds open, since a write through `mmap` raises no event."""
        self._last_open_files: object = None
        self._has_failed = not native.HAS_INOTIFY
        self._is_in_memory = False
        self._closed: set[str] | None = set()

    def watch(self, directory: int) -> None:
        """Watches an open directory from now on."""
        with contextlib.suppress(OSError):
            kind = None if self._has_failed else _file_system(os.fstat(directory).st_dev)
            if kind in _LOCAL_FILE_SYSTEMS and len(self.watches) < _MOST_WATCHES:
                self._is_in_memory |= kind == "tmpfs"
                _inotify().add(directory, self)
                return
        self.close()

    def watch_if_in_memory(self, directory: int) -> None:
        """Watches a directory on tmpfs, where a write through a mapping may leave a file's status as it was."""
        with contextlib.suppress(OSError):
            if not self._has_failed and _file_system(os.fstat(directory).st_dev) == "tmpfs":
                self.watch(directory)

    def note_closed(self, name: str) -> None:
        """Notes a file that was open for writing. With no name, it may have been any."""
        if self._is_in_memory and self._closed is not None:
            self._closed.add(name)
            if not name or len(self._closed) > _MOST_CLOSED:
                self._closed = None

    def take_closed(self) -> set[str] | None:
        """Returns the names of the files on tmpfs that have been closed after writing since this was last called.

        None means that any may have been.
        """
        if self._is_in_memory and self.watches:
            _inotify().deliver()
        closed, self._closed = self._closed, set()
        return closed

    def current_version(self) -> int | None:
        """Returns a number that stays the same for as long as nothing changes, or None if there is no telling."""
        if self._has_failed or not self.open_files:
            return None
        if self.watches:
            _inotify().deliver()
        last, self._last_open_files = self._last_open_files, self.open_files()
        self.version += last != self._last_open_files
        return self.version

    def close(self) -> None:
        self._has_failed = True
        if self.watches:
            _inotify().remove(self)


class Scanner:
    """Scans one folder again and again. While a large one stays unchanged, it returns the very same `Scan`."""

    def __init__(self, root: str, monitor: Monitor) -> None:
        self._root = root
        self._monitor = monitor
        self._last = Scan()
        self._version: int | None = None
        self._linked: list[str] = []

    def scan(self, limit: int, **options: Any) -> Scan:
        is_small = len(self._last.files) + len(self._last.directories) < SMALL_ENTRIES
        version = None if is_small else self._monitor.current_version()
        if version is None or version != self._version or self._has_changed_through_link():
            watch = self._monitor.watch_if_in_memory if version is None else self._monitor.watch
            self._last = scan(self._root, limit, on_directory=watch, **options)
            self._version = version if self._last.directories[""] or self._last.over_limit else None
            self._linked = (
                [] if version is None else [path for path, file in self._last.files.items() if file.links > 1]
            )
        return self._last

    def _has_changed_through_link(self) -> bool:
        """Looks at the files with a second name, since a write to that name raises no event here."""
        try:
            return any(
                os.lstat(f"{self._root}/{path}").st_ctime_ns != self._last.files[path].ctime_ns for path in self._linked
            )
        except OSError:
            return True


@functools.lru_cache(maxsize=64)
def _file_system(device: int) -> str | None:
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
    return next((words[words.index("-") + 1] for words in mounts if words[2] == number), None)
