"""Reading and writing beneath a root that untrusted code can change at any moment."""

import errno
import os
import shutil
import stat
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal

from kernelexec.errors import (
    KernelExecError,
    LimitError,
    PathError,
    WorkspaceError,
    WorkspaceFileExistsError,
    WorkspaceFileNotFoundError,
    WorkspaceIsADirectoryError,
)
from kernelexec.models.files import DirectoryEntry, FileInfo, FileStatus
from kernelexec.workspace import attributes
from kernelexec.workspace.descriptors import CAN_PIN, look, open_directory, open_subdirectory, pinned, replacing, step
from kernelexec.workspace.names import AnyPath, escape, mime_type, quote, split, unescape
from kernelexec.workspace.removal import remove_entry
from kernelexec.workspace.scan import MAX_DEPTH, scan

MAX_FILE_BYTES = 1 << 30
MAX_LISTED_ENTRIES = 250_000
MAX_DIRECTORY_ENTRIES = 100_000

_KINDS: dict[int, Literal["file", "directory", "link"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "link",
}
_LAST_TIME = 253_402_214_400  # A cell can set any time, and `datetime` ends with the year 9999.
_MAX_LINKS = 40
_MAX_STEPS = 10_000


class Folder:
    """Regular files beneath a root. No descriptor is held between calls.

    Reading follows relative links that stay inside the root. Writing and removing follow none.
    """

    def __init__(self, root: Path, aliases: Sequence[str] = (), *, is_exposed: bool = False) -> None:
        """Makes a view of a folder. `aliases` are absolute paths that stand for the root in callers' paths.

        `is_exposed` says that untrusted code may be able to change the folders above the root, which has no link.
        """
        self.aliases = aliases
        # Resolved once, so that a link which later takes the root's place is refused.
        self.root = root if is_exposed else Path(os.path.realpath(root))
        self._is_exposed = is_exposed

    def read(self, path: AnyPath) -> bytes:
        """Returns the content of a file of up to `MAX_FILE_BYTES`."""
        with _explained("read", path), self.open_read(path) as file:
            size = os.fstat(file.fileno()).st_size
            _check_size(path, size)
            return file.read(size)  # Never to the end: the file may be growing.

    def open_read(self, path: AnyPath) -> BinaryIO:
        """Opens a file of any size."""
        with _explained("read", path), self._locate(path, follow_links=True) as (fd, name):
            return open(open_regular(fd, name, path), "rb")

    def read_part(self, path: AnyPath, start: int, length: int, version: str) -> bytes:
        """Returns a part of a file, which has to be the same as when `status` gave its `version`."""
        with _explained("read", path), self.open_read(path) as file:
            file.seek(start)
            part = file.read(length)
            if _version(os.fstat(file.fileno())) != version:
                raise WorkspaceError(f"The file {quote(path)} changed while it was being read. Read it again.")
            return part

    def status(self, path: AnyPath) -> FileStatus:
        """Returns what is at a path. A link that reading would not follow is reported itself."""
        with _explained("look at", path):
            try:
                with self._locate(path, follow_links=True, may_be_directory=True) as (fd, name):
                    status = os.lstat(name, dir_fd=fd)
            except (PathError, FileNotFoundError):
                with self._locate(path, may_be_directory=True) as (fd, name):
                    status = os.lstat(name, dir_fd=fd)
        shown = escape("/".join(split(path, self.aliases, may_be_directory=True)) or ".")
        return FileStatus(**_described(shown, status))

    def entries(self, path: AnyPath, depth: int) -> list[DirectoryEntry]:
        """Lists a directory down to `depth` levels, sorted by path. With 0, it lists only what is at the path."""
        found: list[DirectoryEntry] = []

        def add(fd: int, name: str, shown: str) -> None:
            status = os.lstat(name, dir_fd=fd)
            target = escape(os.readlink(name, dir_fd=fd)) if stat.S_ISLNK(status.st_mode) else None
            extended = attributes.read(f"/proc/self/fd/{fd}/{name}") if stat.S_ISREG(status.st_mode) else {}
            found.append(DirectoryEntry(**_described(escape(shown), status), link_target=target, attributes=extended))
            if len(found) > MAX_DIRECTORY_ENTRIES:
                raise LimitError(f"{quote(path)} has more than {MAX_DIRECTORY_ENTRIES:,} entries, too many to list.")

        def descend(parent: int, name: str, prefix: str, levels: int) -> None:
            fd = open_subdirectory(parent, name)
            try:
                for entry in os.listdir(fd):
                    with suppress(OSError):  # It has changed meanwhile, or cannot be read.
                        add(fd, entry, prefix + entry)
                        if levels > 1 and found[-1].kind == "directory":
                            descend(fd, entry, f"{prefix}{entry}/", levels - 1)
            finally:
                os.close(fd)

        with _explained("list", path), self._locate(path, follow_links=depth > 0, may_be_directory=True) as (fd, name):
            if depth:
                descend(fd, name, "", depth)
            else:
                add(fd, name, ".")
        return sorted(found, key=lambda entry: entry.path.split("/"))

    def write(self, path: AnyPath, data: bytes | str) -> None:
        """Makes or replaces a file in one step. Text is written as UTF-8."""
        content = file_content(path, data)
        with self._to_replace(path) as (fd, name, mode), _drafted(fd, name, mode) as file:
            file.write(content)

    def set_modified(self, path: AnyPath, time_ns: int) -> None:
        with _explained("set the time of", path), self.open_read(path) as file:
            os.utime(file.fileno(), ns=(time_ns, time_ns))

    def modified(self, path: AnyPath) -> int:
        with _explained("look at", path), self.open_read(path) as file:
            return os.fstat(file.fileno()).st_mtime_ns

    def add_attributes(self, path: AnyPath, added: Mapping[str, str]) -> None:
        """Gives a file extended attributes."""
        with _explained("set the attributes of", path), self.open_read(path) as file:
            attributes.write(file.fileno(), added)

    def move_in(self, source: Path, path: AnyPath) -> None:
        """Makes or replaces a file in one step, from one that only the host can reach."""
        with self._to_replace(path) as (fd, name, mode):
            if mode is not None:
                source.chmod(mode | stat.S_IRUSR)
            try:
                os.replace(source, name, dst_dir_fd=fd)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                with source.open("rb") as content, _drafted(fd, name, mode) as file:
                    shutil.copyfileobj(content, file)

    def move(self, path: AnyPath, folder: "Folder", new_path: AnyPath) -> None:
        """Moves a file, a link or a directory to a path in `folder`, where it replaces a file."""
        with _explained("move", path), self._locate(path, may_be_directory=True) as (fd, name):
            status = os.lstat(name, dir_fd=fd)
            with _explained("move to", new_path), folder._locate(new_path, make_parents=True) as (new_fd, new_name):
                if (existing := look(new_fd, new_name)) and stat.S_ISDIR(existing.st_mode):
                    raise WorkspaceIsADirectoryError(f"{quote(new_path)} is a directory. Give the whole new path.")
                try:
                    os.rename(name, new_name, src_dir_fd=fd, dst_dir_fd=new_fd)
                except OSError as error:
                    if error.errno != errno.EXDEV:
                        raise
                    if not stat.S_ISREG(status.st_mode):
                        problem = "Only a file can be moved to another file system. Use a command with mv."
                        raise WorkspaceError(f"Cannot move {quote(path)}. {problem}") from None
                    with replacing(new_fd, new_name) as draft:
                        copy_regular(fd, name, new_fd, draft, status.st_mode)
                    os.unlink(name, dir_fd=fd)

    def make_directory(self, path: AnyPath, *, mode: int | None = None) -> None:
        """Makes a directory and those above it, unless it is there. A new one gets `mode`, whatever the umask."""
        with _explained("make", path), self._locate(path, make_parents=True, may_be_directory=True) as (fd, name):
            if (existing := look(fd, name)) is None:
                os.mkdir(name, dir_fd=fd)
                if mode is not None:
                    with ExitStack() as stack:
                        stack.callback(os.close, made := open_subdirectory(fd, name))
                        os.fchmod(made, mode)
            elif not stat.S_ISDIR(existing.st_mode):
                raise WorkspaceFileExistsError(f"{quote(path)} exists, and is not a directory.")

    def delete(self, path: AnyPath, *, recursive: bool) -> None:
        """Removes a file, a link itself or an empty directory, or with `recursive` any directory."""
        with _explained("delete", path), self._locate(path, may_be_directory=True) as (fd, name):
            if not stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode) or recursive:
                return remove_entry(os.dup(fd), name)
            try:
                os.rmdir(name, dir_fd=fd)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
                problem = "is a directory that is not empty. To delete all of it, pass recursive=True"
                raise WorkspaceIsADirectoryError(f"The path {quote(path)} {problem}.") from None

    def check_write(self, path: AnyPath, size: int) -> int:
        """Raises what `write` would for a bad path. Otherwise, returns what a file of `size` bytes would add."""
        growth = size
        with _explained("write", path), suppress(FileNotFoundError), self._locate(path) as (fd, name):
            _require_regular(path, existing := os.lstat(name, dir_fd=fd))
            growth -= existing.st_size
        return growth

    def create(self, path: AnyPath) -> BinaryIO:
        """Opens a new file of any size. Nothing may be at the path yet."""
        with _explained("create", path), self._locate(path, make_parents=True) as (fd, name):
            return create_new(fd, name)

    def remove(self, path: AnyPath) -> None:
        """Removes a file, or a link itself, if it is there."""
        with _explained("remove", path), suppress(FileNotFoundError), self._locate(path) as (fd, name):
            if stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode):
                raise WorkspaceIsADirectoryError(f"The path {quote(path)} is a directory, not a file.")
            os.unlink(name, dir_fd=fd)

    @contextmanager
    def _to_replace(self, path: AnyPath) -> Iterator[tuple[int, str, int | None]]:
        """Yields what `_locate` does, and the mode of the file that is there, if any."""
        with _explained("write", path), self._locate(path, make_parents=True) as (fd, name):
            if existing := look(fd, name):
                _require_regular(path, existing)
            yield fd, name, existing.st_mode & 0o777 if existing else None

    def _open(self, names: Sequence[str] = ()) -> int:
        if self._is_exposed:
            return open_directory("/", [*self.root.parts[1:], *names])
        return open_directory(str(self.root), names)

    @contextmanager
    def _locate(
        self, path: AnyPath, *, follow_links: bool = False, make_parents: bool = False, may_be_directory: bool = False
    ) -> Iterator[tuple[int, str]]:
        """Yields the open directory that holds the path's last name, and that name."""
        ahead = deque(split(path, self.aliases, may_be_directory=may_be_directory))
        behind: list[str] = []
        links = steps = 0
        if make_parents and not (self._is_exposed or os.path.lexists(self.root)):
            self.root.mkdir(parents=True, exist_ok=True)
        fd = self._open()
        try:
            while True:
                steps += 1
                if links > _MAX_LINKS or steps > _MAX_STEPS:
                    raise PathError(f"The path {quote(path)} passes through too many links.")
                name = _spelled_on_disk(fd, ahead.popleft()) if ahead else "."
                if name == "..":
                    if not behind:
                        raise PathError(f"The path {quote(path)} leaves the workspace through a link.")
                    # The real `..` of a directory that was moved meanwhile could be anywhere.
                    behind.pop()
                    steps += len(behind)
                    fd, child = self._open(behind), fd
                    os.close(child)
                    continue
                status = look(fd, name)
                is_link = status is not None and stat.S_ISLNK(status.st_mode)
                if is_link and follow_links:
                    links += 1
                    ahead.extendleft(reversed(_link_target(fd, name, path)))
                elif not ahead:
                    yield fd, name
                    return
                elif is_link:
                    raise PathError(f"The path {quote(path)} passes through the link {quote(name)}.")
                else:
                    if status is None and make_parents:
                        with suppress(FileExistsError):
                            os.mkdir(name, dir_fd=fd)
                    fd = step(fd, name)
                    behind.append(name)
        finally:
            os.close(fd)

    def list(self) -> list[FileInfo]:
        """Returns everything but directories, sorted by path. Links are not followed."""
        found = scan(str(self.root), MAX_LISTED_ENTRIES, skip_clutter=False)
        if found.over_limit:
            raise LimitError(f"The workspace has more than {MAX_LISTED_ENTRIES:,} entries, too many to list.")
        if found.too_deep:
            raise LimitError(f"The workspace has folders more than {MAX_DEPTH} levels deep, too deep to list.")
        sizes = sorted((escape(path), signature.size) for path, signature in found.files.items())
        return [FileInfo(path=path, size=size, mime_type=mime_type(path)) for path, size in sizes]


@contextmanager
def _explained(action: str, path: AnyPath) -> Iterator[None]:
    try:
        yield
    except KernelExecError:
        raise
    except FileNotFoundError:
        raise WorkspaceFileNotFoundError(f"The workspace has no file {quote(path)}.") from None
    except OSError as error:
        kind = PathError if error.errno in (errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG) else WorkspaceError
        raise kind(f"Cannot {action} {quote(path)}: {error.strerror}.") from error


@contextmanager
def _drafted(fd: int, name: str, mode: int | None) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the name once it is whole."""
    with replacing(fd, name) as draft, create_new(fd, draft) as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        yield file


def _described(shown: str, status: os.stat_result) -> dict[str, Any]:
    return {
        "path": shown,
        "kind": _KINDS.get(stat.S_IFMT(status.st_mode), "other"),
        "size": status.st_size if stat.S_ISREG(status.st_mode) else 0,
        "mime_type": "inode/directory" if stat.S_ISDIR(status.st_mode) else mime_type(shown),
        "modified": datetime.fromtimestamp(min(max(0, status.st_mtime), _LAST_TIME), UTC),
        "mode": stat.S_IMODE(status.st_mode),
        "version": _version(status),
    }


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"


def _spelled_on_disk(fd: int, name: str) -> str:
    """Returns the name as given, unless it is how we report an existing name that is not UTF-8."""
    raw = unescape(name)
    if raw != name and look(fd, raw):
        with suppress(OSError):
            os.lstat(name, dir_fd=fd)
            return name
        return raw
    return name


def _link_target(fd: int, name: str, path: AnyPath) -> list[str]:
    target = os.readlink(name, dir_fd=fd)
    if target.startswith("/"):
        raise PathError(f"The path {quote(path)} may leave the workspace: {quote(name)} is an absolute link.")
    return [part for part in target.split("/") if part not in ("", ".")]


def open_regular(fd: int, name: str, path: AnyPath, access: int = os.O_RDONLY) -> int:
    """Opens an entry only if it is itself a regular file."""
    if CAN_PIN:
        with pinned(fd, name) as inode:
            _require_regular(path, os.stat(inode))
            return os.open(inode, access | os.O_NONBLOCK)
    # The name can change hands between the check and the opening, so open it harmlessly and check again.
    _require_regular(path, os.lstat(name, dir_fd=fd))
    opened = os.open(name, access | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY, dir_fd=fd)
    try:
        _require_regular(path, os.fstat(opened))
    except BaseException:
        os.close(opened)
        raise
    return opened


def create_new(fd: int, name: str) -> BinaryIO:
    return open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=fd), "wb")


def copy_regular(fd: int, name: str, new_fd: int, new_name: str, mode: int) -> None:
    """Copies an entry that is itself a regular file to a new one, which gets the permissions in `mode`."""
    with open(open_regular(fd, name, name), "rb") as content, create_new(new_fd, new_name) as file:
        os.fchmod(file.fileno(), mode & 0o777)
        shutil.copyfileobj(content, file)


def _require_regular(path: AnyPath, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kinds = {stat.S_IFDIR: "a directory", stat.S_IFLNK: "a link", stat.S_IFIFO: "a FIFO"}
        kind = kinds.get(stat.S_IFMT(status.st_mode), "a socket or a device")
        error = WorkspaceIsADirectoryError if stat.S_ISDIR(status.st_mode) else PathError
        raise error(f"The path {quote(path)} is {kind}, not a regular file.")


def file_content(path: AnyPath, data: bytes | str) -> bytes:
    if isinstance(data, str):
        try:
            data = data.encode()
        except UnicodeEncodeError as error:
            raise WorkspaceError(f"The text for {quote(path)} cannot be written as UTF-8: {error}.") from None
    if not isinstance(data, bytes | bytearray | memoryview):
        raise WorkspaceError(f"The content for {quote(path)} is {type(data).__name__}; use bytes or a string.")
    _check_size(path, memoryview(data).nbytes)
    return bytes(data)


def _check_size(path: AnyPath, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise LimitError(
            f"The file {quote(path)} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}. Send or get it as a stream."
        )
