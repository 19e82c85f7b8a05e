"""Putting chosen paths of one folder back to earlier versions, following no link."""

import errno
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from kernelexec.errors import KernelExecError, WorkspaceError
from kernelexec.state.chunks import Chunks, Content
from kernelexec.state.contents import reserve, write_content
from kernelexec.state.trees import DISK_FULL, Entry, FileId, TrackedFolder, Tree, has_copy, is_same, reason
from kernelexec.workspace import attributes
from kernelexec.workspace.descriptors import (
    CAN_PIN,
    closing,
    draft_name,
    look,
    open_directory,
    pinned,
    replacing,
    step,
)
from kernelexec.workspace.folder import open_regular
from kernelexec.workspace.removal import remove_entry, remove_tree, unlock
from kernelexec.workspace.scan import Signature, signature_of

Wanted = Mapping[str, Entry | None]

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
            if not (entry and entry.is_regular and entry.content is not None) or entry.file in self._staged:
                continue
            present = self.folder.present.get(path)
            if present and _can_be_rewritten(present, entry) and self._reserve(path, present, entry.content):
                continue
            self._staging.mkdir(exist_ok=True)
            self._staged[entry.file] = spot = str(self._staging / draft_name())
            self._fill(_create(None, spot), entry)

    def run(self, wanted: Wanted, present: Tree, *, spare_before_ns: int = 0, remove_contents: bool = True) -> None:
        """Puts the paths back, and notes in `failures` why any could not be.

        A file with an mtime before `spare_before_ns` may have come from an unseen directory, and is not removed. With
        `remove_contents`, an unwanted directory goes even if it holds paths that are not listed.
        """
        paths = sorted(wanted)
        files = {each.inode: each for each in wanted.values() if each and each.is_regular}
        self._names = {
            each.file: path
            for path, each in present.entries.items()
            if each.links > 1 and path not in wanted and is_same(each, files.get(each.inode))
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
                if not entry.is_directory:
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
                closing(open_directory(self._root, path.split("/"))) as fd,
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
        self, path: str, entry: Entry | None, files: dict[int, Entry], spare_before_ns: int, whole: bool
    ) -> None:
        """Takes away what is at the path, unless the wanted version can be made from it or cannot be made."""
        with self._parent(path) as (fd, name):
            if name.endswith(".py"):
                _drop_bytecode(fd, name)
            present = signature_of(os.lstat(name, dir_fd=fd))
            moved = files.get(present.inode) if present.is_regular and present.links == 1 else None
            if present.is_directory:
                if not (entry and entry.is_directory):
                    _remove_directory(fd, name, whole, may_stay=entry is None and not whole)
            elif entry and entry.inode == present.inode and not entry.is_directory:
                return
            elif moved and not self._has_copy(moved) and not _looks_like(present, moved):
                raise WorkspaceError(MAYBE_MOVED)
            elif moved and moved.file not in self._moved and (_looks_like(present, moved) or not self._is_prepared):
                # Moving it back needs no copy, and keeps it the same file for those who have it open.
                with closing(open_directory(self._root)) as top:
                    os.rename(name, spot := draft_name(), src_dir_fd=fd, dst_dir_fd=top)
                self._moved[moved.file] = spot
            elif entry is None and 0 < spare_before_ns > present.mtime_ns:
                raise WorkspaceError(MAYBE_MOVED)
            elif entry is None or entry.is_directory:
                os.unlink(name, dir_fd=fd)

    def _put(self, path: str, entry: Entry) -> None:
        with self._parent(path) as (fd, name):
            if entry.is_directory:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=fd)
                self._modes[path] = entry.mode
            elif entry.is_regular:
                self._put_file(fd, name, entry, self.folder.present.get(path))
                if entry.links > 1:
                    self._names.setdefault(entry.file, path)
            elif stat.S_ISLNK(entry.mode) and entry.content is not None:
                with replacing(fd, name) as draft:
                    os.symlink(entry.target, draft, dir_fd=fd)
            elif stat.S_ISFIFO(entry.mode):
                with replacing(fd, name) as draft:
                    os.mkfifo(draft, entry.mode & 0o777, dir_fd=fd)
            elif not stat.S_ISSOCK(entry.mode):  # A socket is of no use without the process that made it.
                raise WorkspaceError(entry.problem)

    def _put_file(self, fd: int, name: str, entry: Entry, surveyed: Signature | None) -> None:
        if first := self._names.get(entry.file):
            with self._parent(first) as (first_fd, first_name):
                status = look(fd, name)
                if not (status and os.path.samestat(status, os.lstat(first_name, dir_fd=first_fd))):
                    with replacing(fd, name) as draft:
                        os.link(first_name, draft, src_dir_fd=first_fd, dst_dir_fd=fd, follow_symlinks=False)
            return
        if spot := self._moved.get(entry.file):
            with closing(open_directory(self._root)) as top:
                os.rename(spot, name, src_dir_fd=top, dst_dir_fd=fd)
            del self._moved[entry.file]
        elif staged := self._staged.pop(entry.file, None):
            os.rename(staged, name, dst_dir_fd=fd)
            return
        present = signature_of(status) if (status := look(fd, name)) else None
        if not self._has_copy(entry):
            # With no move, chmod or link to explain its new status, it was written and its mtime did not move.
            is_explained = spot or (surveyed and (surveyed.mode, surveyed.links) != (entry.mode, entry.links))
            if not (is_explained and present and present.inode == entry.inode and _looks_like(present, entry)):
                raise WorkspaceError(entry.problem if entry.content is None else DISK_FULL)
            with closing(_open_for_writing(fd, name)) as file:
                _set_status(file, entry)
        elif not (present and self._rewrite(fd, name, present, entry)):
            with replacing(fd, name) as draft:
                self._fill(_create(fd, draft), entry)

    def _rewrite(self, fd: int, name: str, present: Signature, entry: Entry) -> bool:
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

    def _fill(self, file: int, entry: Entry, *, in_place: bool = False) -> None:
        """Writes a version to an open file, and closes that."""
        assert entry.content is not None
        with closing(file):
            if in_place:
                reserve(file, entry.content)
            write_content(file, entry.content, self._chunks)
            _set_status(file, entry)

    def _has_copy(self, entry: Entry) -> bool:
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


def _can_be_rewritten(present: Signature, entry: Entry) -> bool:
    """Tells whether writing to a file would change no other than the one that `entry` is a version of."""
    return present.is_regular and (present.inode == entry.inode or present.links == 1)


def _looks_like(present: Signature, entry: Entry) -> bool:
    return (present.size, present.mtime_ns) == (entry.size, entry.mtime_ns)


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


def _set_status(file: int, entry: Entry) -> None:
    with suppress(OSError):  # The content matters more, and not every file system has attributes.
        attributes.replace(file, dict(entry.attributes))
    os.fchmod(file, entry.mode & 0o777)  # The host makes no set-user-ID file for untrusted code.
    _keep_time(file, entry.mtime_ns)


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
