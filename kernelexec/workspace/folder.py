"""Reading and writing beneath a root that untrusted code can change at any moment."""

import errno
import os
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kernelexec.errors import KernelExecError, LimitError, PathError, WorkspaceError, WorkspaceFileNotFoundError
from kernelexec.models.files import FileInfo
from kernelexec.workspace.descriptors import CAN_PIN, look, open_directory, pinned, step
from kernelexec.workspace.names import AnyPath, escape, mime_type, quote, split, unescape
from kernelexec.workspace.scan import scan

MAX_FILE_BYTES = 1 << 30
MAX_LISTED_ENTRIES = 250_000

_MAX_LINKS = 40
_MAX_STEPS = 10_000


class Folder:
    """Regular files beneath a root. No descriptor is held between calls.

    Reading follows relative links that stay inside the root. Writing and removing follow none.
    """

    def __init__(self, root: Path, aliases: Sequence[str] = ()) -> None:
        """Makes a view of a folder. `aliases` are absolute paths that stand for the root in callers' paths."""
        self.aliases = aliases
        # Resolved once, so that a link which later takes the root's place is refused.
        self.root = Path(os.path.realpath(root))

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

    def write(self, path: AnyPath, data: bytes | str) -> None:
        """Makes or replaces a file in one step. Text is written as UTF-8."""
        content = file_content(path, data)
        with _explained("write", path), self._locate(path, make_parents=True) as (fd, name):
            existing = look(fd, name)
            if existing:
                _require_regular(path, existing)
            draft = f".kernelexec-{os.urandom(8).hex()}"
            try:
                with create_new(fd, draft) as file:
                    if existing:
                        os.fchmod(file.fileno(), existing.st_mode & 0o777)
                    file.write(content)
                os.replace(draft, name, src_dir_fd=fd, dst_dir_fd=fd)
            except BaseException:
                with suppress(OSError):
                    os.unlink(draft, dir_fd=fd)
                raise

    def check_write(self, path: AnyPath, data: bytes | str) -> int:
        """Raises what `write` would for a bad path or bad data. Otherwise, returns how many bytes it would add."""
        growth = len(file_content(path, data))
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
                raise PathError(f"The path {quote(path)} is a directory, not a file.")
            os.unlink(name, dir_fd=fd)

    @contextmanager
    def _locate(
        self, path: AnyPath, *, follow_links: bool = False, make_parents: bool = False
    ) -> Iterator[tuple[int, str]]:
        """Yields the open directory that holds the path's last name, and that name."""
        ahead = deque(split(path, self.aliases))
        behind: list[str] = []
        links = steps = 0
        if make_parents and not os.path.lexists(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
        fd = open_directory(str(self.root))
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
                    fd, child = open_directory(str(self.root), behind), fd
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
        """Returns everything but directories, sorted by path, down to `scan.MAX_DEPTH`. Links are not followed."""
        found = scan(str(self.root), MAX_LISTED_ENTRIES, skip_clutter=False)
        if found.over_limit:
            raise LimitError(f"The workspace has more than {MAX_LISTED_ENTRIES:,} entries, too many to list.")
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


def _require_regular(path: AnyPath, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kinds = {stat.S_IFDIR: "a directory", stat.S_IFLNK: "a link", stat.S_IFIFO: "a FIFO"}
        kind = kinds.get(stat.S_IFMT(status.st_mode), "a socket or a device")
        raise PathError(f"The path {quote(path)} is {kind}, not a regular file.")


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
        raise LimitError(f"The file {quote(path)} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}.")
