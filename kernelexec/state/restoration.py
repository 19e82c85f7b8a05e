"""Putting chosen paths of one folder back to earlier versions, following no link."""

import errno
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from kernelexec.errors import KernelExecError, WorkspaceError
from kernelexec.state.chunks import Chunks, Content
from kernelexec.state.contents import reserve, write_content
from kernelexec.state.trees import DISK_FULL, FileVersion, TrackedFolder, Tree, has_copy, is_same, reason
from kernelexec.workspace import attributes
from kernelexec.workspace.descriptors import (
    CAN_PIN,
    closing,
    draft_name,
    look,
    open_directory,
    opened,
    pinned,
    replacing,
    step,
)
from kernelexec.workspace.folder import open_regular
from kernelexec.workspace.removal import remove_entry, remove_tree, unlock
from kernelexec.workspace.scan import FileId, Signature, signature_of

Wanted = Mapping[str, FileVersion | None]

STAGING = "staging-"
MAYBE_MOVED = "left in place, since it may be a moved file that has no copy"


class Restoration:
    """Gives each path its wanted version, where None is absence.

    A file ends up as one version or the other, even on a full disk. One that is still there is rewritten in place, so
    that it stays the same file for those who have it open or mapped.
    """

    def __init__(self, folder: TrackedFolder, chunks: Chunks) -> None:
        self.failures: dict[str, str] = {}
        self.folder = folder
        self._root = str(folder.root.path)
        self._chunks = chunks
        self._staging = folder.root.path.with_name(f"{STAGING}{folder.root.path.name}")
        """Prepared files wait here: on the same file system, and out of the way if the host is killed."""
        self._staged: dict[FileId, str] = {}
        self._moved: dict[FileId, str] = {}
        """These files wait in the root, under names of their own, to go back to their paths."""
        self._names: dict[FileId, str] = {}
        """Each file with several names that is as it should be has one of them here."""
        self._rewritten: set[int] = set()
        self._is_prepared = False
        self._modes: dict[str, int] = {}

    def prepare(self, wanted: Wanted) -> None:
        """Does all that needs room on the disk, and changes no file. If it raises, call `discard`."""
        self._is_prepared = True
        for path, entry in wanted.items():
            if entry is None or entry.content is None:
                continue
            if not entry.status.is_regular or entry.status.file in self._staged:
                continue
            present = self.folder.present.get(path)
            if present and _can_be_rewritten(present, entry) and self._reserve(path, present, entry.content):
                continue
            self._staging.mkdir(exist_ok=True)
            self._staged[entry.status.file] = spot = str(self._staging / draft_name())
            self._fill(_create(None, spot), entry)

    def run(self, wanted: Wanted, present: Tree, *, spare_before_ns: int = 0, remove_contents: bool = True) -> None:
        """Puts the paths back, and notes in `failures` why any could not be.

        A file with an mtime before `spare_before_ns` may have come from an unseen directory, and is not removed. With
        `remove_contents`, an unwanted directory goes even if it holds paths that are not listed.
        """
        paths = sorted(wanted)
        files = {each.status.inode: each for each in wanted.values() if each and each.status.is_regular}
        self._names = {
            each.status.file: path
            for path, each in present.entries.items()
            if each.status.links > 1 and path not in wanted and is_same(each, files.get(each.status.inode))
        }
        whole = remove_contents and not spare_before_ns and all(map(self._has_copy, files.values()))
        for path in reversed(paths):
            with self._noting(path), suppress(FileNotFoundError, NotADirectoryError):
                self._clear(path, wanted[path], files, spare_before_ns, whole)
        made = {}
        for path in paths:
            if (entry := wanted[path]) and path not in self.failures:
                with self._noting(path):
                    self._put(path, entry)
                    made[path] = entry
        for path, entry in made.items():  # Only now, since each further name changes a file's status.
            with suppress(OSError), self._parent(path) as (fd, name):
                if not entry.status.is_directory:
                    self.folder.note_restored(path, signature_of(os.lstat(name, dir_fd=fd)), entry)
        for spot in self._moved.values():
            self.failures[spot] = "a moved file that could not be moved back"
        self.discard()

    def discard(self) -> None:
        """Removes what `prepare` has made, and gives directories their modes."""
        if self._is_prepared:
            remove_tree(self._staging)
        modes, self._modes = self._modes, {}
        for path in sorted(modes, reverse=True):
            with (
                self._noting(path),
                suppress(FileNotFoundError, NotADirectoryError),
                opened(self._root, path.split("/")) as fd,
            ):
                os.fchmod(fd, stat.S_IMODE(modes[path]))

    def _reserve(self, path: str, present: Signature, content: Content) -> bool:
        """Makes sure that a file can be rewritten in place. Returns False if it can only be replaced."""
        self._chunks.check(content)
        with self._parent(path) as (fd, name):
            try:
                file = open_regular(fd, name, path, os.O_RDWR)
            except OSError:
                return False
        with closing(file):
            reserve(file, content)
            _keep_time(file, present.mtime_ns)
        return True

    def _clear(
        self, path: str, entry: FileVersion | None, files: dict[int, FileVersion], spare_before_ns: int, whole: bool
    ) -> None:
        """Takes away what is at the path, unless the wanted version can be made from it or cannot be made."""
        with self._parent(path) as (fd, name):
            if name.endswith(".py"):
                _drop_bytecode(fd, name)
            present = signature_of(os.lstat(name, dir_fd=fd))
            moved = files.get(present.inode) if present.is_regular and present.links == 1 else None
            is_unwritten = moved and present.looks_like(moved.status)
            if present.is_directory:
                if not (entry and entry.status.is_directory):
                    _remove_directory(fd, name, whole, may_stay=entry is None and not whole)
            elif entry and entry.status.inode == present.inode and not entry.status.is_directory:
                return
            elif moved and not self._has_copy(moved) and not is_unwritten:
                raise WorkspaceError(MAYBE_MOVED)
            elif moved and moved.status.file not in self._moved and (is_unwritten or not self._is_prepared):
                # Moving it back needs no copy, and keeps it the same file for those who have it open.
                with opened(self._root) as top:
                    os.rename(name, spot := draft_name(), src_dir_fd=fd, dst_dir_fd=top)
                self._moved[moved.status.file] = spot
            elif entry is None and 0 < spare_before_ns > present.mtime_ns:
                raise WorkspaceError(MAYBE_MOVED)
            elif entry is None or entry.status.is_directory:
                os.unlink(name, dir_fd=fd)

    def _put(self, path: str, entry: FileVersion) -> None:
        with self._parent(path) as (fd, name):
            if entry.status.is_directory:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=fd)
                self._modes[path] = entry.status.mode
            elif entry.status.is_regular:
                self._put_file(fd, name, entry, self.folder.present.get(path))
                if entry.status.links > 1:
                    self._names.setdefault(entry.status.file, path)
            elif stat.S_ISLNK(entry.status.mode) and entry.content is not None:
                with replacing(fd, name) as draft:
                    os.symlink(entry.target, draft, dir_fd=fd)
            elif stat.S_ISFIFO(entry.status.mode):
                with replacing(fd, name) as draft:
                    os.mkfifo(draft, entry.status.mode & 0o777, dir_fd=fd)
            elif not stat.S_ISSOCK(entry.status.mode):  # A socket is of no use without the process that made it.
                raise WorkspaceError(entry.problem)

    def _put_file(self, fd: int, name: str, entry: FileVersion, surveyed: Signature | None) -> None:
        if first := self._names.get(entry.status.file):
            with self._parent(first) as (first_fd, first_name):
                status = look(fd, name)
                if not (status and os.path.samestat(status, os.lstat(first_name, dir_fd=first_fd))):
                    with replacing(fd, name) as draft:
                        os.link(first_name, draft, src_dir_fd=first_fd, dst_dir_fd=fd, follow_symlinks=False)
            return
        if spot := self._moved.get(entry.status.file):
            with opened(self._root) as top:
                os.rename(spot, name, src_dir_fd=top, dst_dir_fd=fd)
            del self._moved[entry.status.file]
        elif staged := self._staged.pop(entry.status.file, None):
            os.rename(staged, name, dst_dir_fd=fd)
            return
        present = signature_of(status) if (status := look(fd, name)) else None
        if not self._has_copy(entry):
            # With no move, chmod or link to explain its new status, it was written and its mtime did not move.
            wanted = entry.status
            is_explained = spot or (surveyed and (surveyed.mode, surveyed.links) != (wanted.mode, wanted.links))
            if not (is_explained and present and present.file == wanted.file):
                raise WorkspaceError(entry.problem if entry.content is None else DISK_FULL)
            with closing(_open_for_writing(fd, name)) as file:
                _set_status(file, entry)
        elif not (present and self._rewrite(fd, name, present, entry)):
            with replacing(fd, name) as draft:
                self._fill(_create(fd, draft), entry)

    def _rewrite(self, fd: int, name: str, present: Signature, entry: FileVersion) -> bool:
        """Writes a version over the present file. Returns False, with nothing changed, if that cannot be done."""
        assert entry.content is not None
        if not _can_be_rewritten(present, entry) or present.inode in self._rewritten:
            return False
        self._chunks.check(entry.content)
        try:
            file = _open_for_writing(fd, name)
        except OSError:  # A running program, for one, can only be replaced.
            return False
        self._rewritten.add(present.inode)
        self._fill(file, entry, in_place=True)
        return True

    def _fill(self, file: int, entry: FileVersion, *, in_place: bool = False) -> None:
        """Writes a version to an open file, and closes that."""
        assert entry.content is not None
        with closing(file):
            if in_place:
                reserve(file, entry.content)
            write_content(file, entry.content, self._chunks)
            _set_status(file, entry)

    def _has_copy(self, entry: FileVersion) -> bool:
        return has_copy(entry, self._chunks)

    @contextmanager
    def _parent(self, path: str) -> Iterator[tuple[int, str]]:
        """Yields the open directory that holds the path. Those on the way are unlocked until `discard`."""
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
        except (OSError, KernelExecError) as error:
            self.failures.setdefault(path, reason(error))


def _can_be_rewritten(present: Signature, entry: FileVersion) -> bool:
    """Tells whether writing to a file would change no other than the one that `entry` is a version of."""
    return present.is_regular and (present.inode == entry.status.inode or present.links == 1)


def _remove_directory(fd: int, name: str, whole: bool, *, may_stay: bool) -> None:
    if whole:
        return remove_entry(os.dup(fd), name)
    try:
        os.rmdir(name, dir_fd=fd)
    except OSError as error:
        if not (may_stay and error.errno == errno.ENOTEMPTY):  # What keeps it there stays too, or is named itself.
            raise


def _create(fd: int | None, name: str) -> int:
    return os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=fd)


def _set_status(file: int, entry: FileVersion) -> None:
    with suppress(OSError):  # The content matters more, and not every file system has attributes.
        attributes.replace(file, dict(entry.attributes))
    os.fchmod(file, entry.status.mode & 0o777)  # The host makes no set-user-ID file for untrusted code.
    _keep_time(file, entry.status.mtime_ns)


def _keep_time(file: int, mtime_ns: int) -> None:
    os.utime(file, ns=(mtime_ns, mtime_ns))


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
