"""Putting chosen paths back to earlier versions, following no link."""

import os
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from kernelexec.errors import WorkspaceError
from kernelexec.workspace.copying import closing, create, set_status
from kernelexec.workspace.descriptors import CAN_PIN, draft_name, look, open_directory, pinned, replacing, step
from kernelexec.workspace.folder import open_regular
from kernelexec.workspace.removal import remove_entry, unlock
from kernelexec.workspace.scan import Signature, signature_of
from kernelexec.workspace.versions import Store, Version, is_bytecode, is_doubtful

_MAYBE_MOVED = "left in place, since it may be a moved file that has no copy"


class Restoration:
    """One attempt to give each path its wanted version, where None is absence.

    A file with an mtime before `spare_before_ns` may have come from an unseen directory, and is not removed.
    """

    def __init__(self, root: str, store: Store, wanted: Mapping[str, Version | None], spare_before_ns: int) -> None:
        self.failures: dict[str, str] = {}
        self._root = root
        self._store = store
        self._wanted = wanted
        self._spare_before_ns = spare_before_ns
        self._by_inode = {v.signature.inode: v for v in wanted.values() if v and v.signature.is_regular}
        self._parked: dict[int, str] = {}
        self._modes: dict[str, int] = {}

    def run(self, *, remove_contents: bool) -> None:
        """Puts the paths back.

        With `remove_contents`, an unwanted directory goes even if it holds paths that are not listed.
        """
        paths = sorted(self._wanted)
        whole = remove_contents and not self._spare_before_ns and all(map(self._has_content, self._by_inode.values()))
        for path in reversed(paths):
            with self._noting(path), suppress(FileNotFoundError, NotADirectoryError):
                self._clear(path, whole)
        for path in paths:
            if (version := self._wanted[path]) and path not in self.failures and not is_bytecode(path):
                with self._noting(path):
                    self._put(path, version)
        for name in self._parked.values():
            self.failures[name] = "a moved file that could not be moved back"
        for path in sorted(self._modes, reverse=True):
            with (
                self._noting(path),
                suppress(FileNotFoundError, NotADirectoryError),
                closing(open_directory(self._root, path.split("/"))) as fd,
            ):
                os.fchmod(fd, stat.S_IMODE(self._modes[path]))

    def _clear(self, path: str, whole: bool) -> None:
        """Takes away what is at the path, unless the wanted version can be made from it or cannot be made."""
        version = self._wanted[path]
        with self._parent(path) as (fd, name):
            if name.endswith(".py"):
                _drop_bytecode(fd, name)
            present = signature_of(os.lstat(name, dir_fd=fd))
            if present.is_directory:
                if version and version.signature.is_directory:
                    return
                if whole:
                    remove_entry(os.dup(fd), name)
                else:
                    os.rmdir(name, dir_fd=fd)
            elif is_bytecode(path):
                os.unlink(name, dir_fd=fd)
            elif version and version.signature.inode == present.inode and _same_kind(version.signature, present):
                return
            elif present.is_regular and (moved := self._by_inode.get(present.inode)) and present.links == 1:
                if not self._has_content(moved) and moved.signature[:3] != present[:3]:
                    raise WorkspaceError(_MAYBE_MOVED)
                # Moving it back needs no copy, and keeps it the same file for those who have it open.
                spot = draft_name()
                with closing(open_directory(self._root)) as top:
                    os.rename(name, spot, src_dir_fd=fd, dst_dir_fd=top)
                self._parked[present.inode] = spot
            elif version is None and 0 < self._spare_before_ns > present.mtime_ns:
                raise WorkspaceError(_MAYBE_MOVED)
            elif version is None or version.signature.is_directory:
                os.unlink(name, dir_fd=fd)

    def _put(self, path: str, version: Version) -> None:
        signature = version.signature
        with self._parent(path) as (fd, name):
            if signature.is_directory:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=fd)
                self._modes[path] = signature.mode
                return
            spot = self._parked.get(signature.inode) if signature.is_regular else None
            if spot:
                with closing(open_directory(self._root)) as top:
                    os.rename(spot, name, src_dir_fd=top, dst_dir_fd=fd)
                del self._parked[signature.inode]
            status = look(fd, name)
            present = signature_of(status) if status and status.st_ino == signature.inode else None
            if version.link is not None:
                with replacing(fd, name) as draft:
                    os.symlink(version.link, draft, dir_fd=fd)
            elif not signature.is_regular:
                if not present or not _same_kind(present, signature):
                    raise WorkspaceError("not a regular file")
            elif self._has_content(version):
                self._write(fd, name, version, in_place=present is not None and present.is_regular)
            elif present and present[:3] == signature[:3] and (spot or _explains_ctime(signature, present)):
                with closing(_open_for_writing(fd, name)) as file:
                    set_status(file, signature)
            else:
                raise WorkspaceError(version.problem)
            version.signature = signature_of(os.lstat(name, dir_fd=fd))
            version.doubtful = version.copy in self._store and is_doubtful(path, version.signature, time.time_ns())

    def _write(self, fd: int, name: str, version: Version, *, in_place: bool) -> None:
        def fill(file: int) -> None:
            with closing(file):
                self._store.write(version.copy, file)
                set_status(file, version.signature)

        if in_place:
            with suppress(OSError):  # A running program, for one, can only be replaced.
                return fill(_open_for_writing(fd, name))
        with replacing(fd, name) as draft:
            return fill(create(fd, draft))

    def _has_content(self, version: Version) -> bool:
        return not version.signature.size or version.copy in self._store

    @contextmanager
    def _parent(self, path: str) -> Iterator[tuple[int, str]]:
        """Yields the open directory that holds the path. Those on the way are unlocked until the end of `run`."""
        *above, name = path.split("/")
        if not os.access(self._root, os.R_OK | os.W_OK | os.X_OK):
            with suppress(FileExistsError):
                os.mkdir(self._root, 0o700)
            unlock(None, self._root)
        fd = open_directory(self._root)
        try:
            for depth, directory in enumerate(above, 1):
                mode = os.lstat(directory, dir_fd=fd).st_mode
                if not stat.S_ISDIR(mode):
                    raise NotADirectoryError("its directory was replaced")
                if mode & stat.S_IRWXU != stat.S_IRWXU:
                    self._modes.setdefault("/".join(above[:depth]), mode)
                    unlock(fd, directory)
                fd = step(fd, directory)
            yield fd, name
        finally:
            os.close(fd)

    @contextmanager
    def _noting(self, path: str) -> Iterator[None]:
        try:
            yield
        except (OSError, WorkspaceError) as error:
            self.failures.setdefault(path, reason(error))


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _same_kind(one: Signature, other: Signature) -> bool:
    return stat.S_IFMT(one.mode) == stat.S_IFMT(other.mode)


def _explains_ctime(old: Signature, new: Signature) -> bool:
    """Returns False when the likely cause of a new ctime is a write whose mtime was set back."""
    return old == new or (old.mode, old.links) != (new.mode, new.links)


def _open_for_writing(fd: int, name: str) -> int:
    try:
        return open_regular(fd, name, name, os.O_RDWR)
    except PermissionError:
        if not CAN_PIN:
            raise
    with pinned(fd, name) as inode:
        if os.path.isfile(inode):
            os.chmod(inode, 0o600)
    return open_regular(fd, name, name, os.O_RDWR)


def _drop_bytecode(fd: int, source: str) -> None:
    """Removes a source file's bytecode, which Python trusts if the size and the mtime in whole seconds are the same."""
    with suppress(OSError), closing(os.open("__pycache__", os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)) as cache:
        for name in os.listdir(cache):
            if name.startswith(source.removesuffix("py")) and name.endswith(".pyc"):
                os.unlink(name, dir_fd=cache)
