"""The sandbox's workspace: the folder that its interpreter started in."""

from __future__ import annotations

import contextlib
import os
import stat

from kernelexec_kernel.guest import PREFIX, REQUEST
from kernelexec_kernel.wire import Message

MOST_WATCHED = 10_000
# A vendor's workspace is a home folder, where libraries keep their caches.
_CLUTTER = frozenset({"__pycache__", ".ipynb_checkpoints", ".git", "node_modules", ".cache", ".config", ".local"})

Scan = dict[str, tuple[int, int, int]]


class Workspace:
    def __init__(self) -> None:
        self._root = os.getcwd()

    def locate(self, path: str) -> str:
        return os.path.join(self._root, path)

    def read(self, path: str, most: int) -> bytes | None:
        """Returns a file's content, or None if it has more than `most` bytes."""
        status = os.stat(self.locate(path))
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "It is not a regular file")
        if status.st_size > most:
            return None
        with open(self.locate(path), "rb") as file:
            return file.read(most)

    def write(self, path: str, content: bytes) -> None:
        os.makedirs(os.path.dirname(self.locate(path)), exist_ok=True)
        with open(self.locate(path), "wb") as file:
            file.write(content)

    def remove_replies(self) -> None:
        for name in os.listdir(self._root):
            if name.startswith(PREFIX) and name != REQUEST:
                with contextlib.suppress(OSError):
                    os.remove(self.locate(name))

    def scan(self, most: int | None = MOST_WATCHED) -> Scan:
        """Returns the size and times of each regular file, or of the first `most`."""
        found: Scan = {}
        for folder, folders, names in os.walk(self._root):
            folders[:] = sorted(set(folders) - _CLUTTER)
            for name in sorted(names):
                path = os.path.relpath(os.path.join(folder, name), self._root)
                with contextlib.suppress(OSError):
                    status = os.lstat(self.locate(path))
                    if stat.S_ISREG(status.st_mode) and not path.startswith(PREFIX):
                        found[path] = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                if len(found) == most:
                    return found
        return found

    def changes(self, before: Scan, *, most: int, file_bytes: int, cell_bytes: int) -> tuple[list[Message], list[str]]:
        """Returns what changed since `before`, and notices of what is left out."""
        now, notices = self.scan(), []
        changed = [path for path in now if now[path] != before.get(path)]
        changed += [path for path in before if path not in now and not os.path.lexists(self.locate(path))]
        if len(now) == MOST_WATCHED:
            notices.append(f"Only the first {MOST_WATCHED:,} files of the workspace are watched for changes.")
        if len(changed) > most:
            notices.append(f"{len(changed):,} files changed; the list was cut short at {most:,}.")
        files: list[Message] = []
        for path in sorted(changed[:most]):
            if path not in now:
                files.append({"path": path, "change": "deleted"})
                continue
            content = None
            with contextlib.suppress(OSError):
                content = self.read(path, min(file_bytes, cell_bytes))
            cell_bytes -= len(content or b"")
            change = "modified" if path in before else "created"
            files.append({"path": path, "change": change, "size": now[path][0], "content": content})
        return files, notices
