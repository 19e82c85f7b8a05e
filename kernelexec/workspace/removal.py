"""Removing a folder that untrusted code filled."""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from kernelexec.errors import WorkspaceError
from kernelexec.workspace.descriptors import CAN_PIN, look, pinned, step
from kernelexec.workspace.names import quote

# A process that is still dying can add or move files while we remove them. FUSE and NFS keep a file that was open for
# a moment after it has been closed.
_PAUSES = (0, 0, 0.01, 0.05, 0.2, 0.5, None)


def remove_tree(path: Path) -> None:
    """Removes `path` and all beneath it, whatever its modes and depth, following no link. It may be missing."""
    parent, name = os.path.split(os.path.abspath(path))
    for pause in _PAUSES:
        try:
            remove_entry(os.open(parent, os.O_RDONLY | os.O_DIRECTORY), name)
            return
        except OSError as error:
            if not os.path.lexists(path) and isinstance(error, FileNotFoundError):
                return
            if pause is None:
                raise WorkspaceError(f"Cannot remove {quote(path)}: {error}.") from error
            time.sleep(pause)


def remove_entry(fd: int, name: str) -> None:
    """Removes an entry depth first, with no recursion and only the current directory open. It closes `fd`."""
    try:
        names = [name]
        above: list[tuple[os.stat_result, list[str]]] = []
        while names or above:
            if not names:
                expected, names = above.pop()
                fd = step(fd, "..")
                if not os.path.samestat(os.fstat(fd), expected):
                    raise OSError("a directory was moved meanwhile")
                os.rmdir(names.pop(), dir_fd=fd)
            elif (status := look(fd, names[-1])) and stat.S_ISDIR(status.st_mode):
                if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                    unlock(fd, names[-1])
                above.append((os.fstat(fd), names))
                fd = step(fd, names[-1])
                names = os.listdir(fd)
            else:
                with suppress(FileNotFoundError):
                    os.unlink(names.pop(), dir_fd=fd)
    finally:
        os.close(fd)


def unlock(fd: int | None, name: str) -> None:
    """Gives a directory's owner full access."""
    # If this fails, entering or emptying the directory gives the error that matters.
    with suppress(OSError, NotImplementedError, ValueError):
        if not CAN_PIN:
            os.chmod(name, stat.S_IRWXU, dir_fd=fd, follow_symlinks=False)
            return
        with pinned(fd, name) as inode:
            if os.path.isdir(inode):
                os.chmod(inode, stat.S_IRWXU)
