"""A snapshot's file descriptors. It lets go of them, or the live worker's pipes, sockets and locks would stay open."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import struct
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field

from kernelexec_kernel.platforms.linux import proc

_REOPENING_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_DIRECTORY | os.O_SYNC
_MOST_COPIED_BYTES = 4 * 2**20
_LOCK_QUERY = struct.Struct("hhqqi4x")


@dataclass
class Lock:
    is_flock: bool
    is_exclusive: bool
    start: int
    length: int


@dataclass
class Descriptor:
    number: int
    path: str
    status: os.stat_result
    flags: int
    inheritable: bool
    is_terminal: bool
    offset: int = 0
    content: bytes | None = None
    """This is the content of a file with no name, which the host cannot restore."""
    locks: list[Lock] = field(default_factory=list)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode) or self.is_folder

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def is_held(self) -> bool:
        """Devices, and files with no name, which could not be opened again and which nobody else is waiting for."""
        is_device = stat.S_ISCHR(self.status.st_mode) and not self.is_terminal
        return is_device or (self.is_file and self.status.st_nlink == 0)

    def differs_from(self, now: os.stat_result) -> bool:
        return (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)


def survey(sparing: Collection[int]) -> list[Descriptor]:
    """Lists the open descriptors.

    Call it before the fork, since offsets are shared and the worker is about to move them.
    """
    found = []
    for number in map(int, os.listdir("/proc/self/fd")):
        if number <= 2 or number in sparing:
            continue
        with contextlib.suppress(OSError):  # The listing's own descriptor, or one that a thread has just closed.
            status, path = os.fstat(number), os.readlink(f"/proc/self/fd/{number}")
            flags = fcntl.fcntl(number, fcntl.F_GETFL)
            each = Descriptor(number, path, status, flags, os.get_inheritable(number), os.isatty(number))
            found.append(each)
            if each.is_file:
                each.offset = os.lseek(number, 0, os.SEEK_CUR)
                each.locks = _locks(number)
    return found


def _locks(number: int) -> list[Lock]:
    if details := proc.read(f"self/fdinfo/{number}").decode():
        lines = [line.split()[2:] for line in details.splitlines() if line.startswith("lock:")]
        return [
            Lock(kind == "FLOCK", access == "WRITE", int(start), 0 if end == "EOF" else int(end) - int(start) + 1)
            for kind, _, access, _, _, start, end in lines
        ]
    # Landlock hides that file. This query shows POSIX locks, even the process's own, but not those of `flock`.
    locks, start = [], 0
    while True:
        query = _LOCK_QUERY.pack(fcntl.F_WRLCK, os.SEEK_SET, start, 0, 0)
        kind, _, start, length, pid = _LOCK_QUERY.unpack(fcntl.fcntl(number, fcntl.F_OFD_GETLK, query))
        if kind != fcntl.F_UNLCK and pid == os.getpid():
            locks.append(Lock(False, kind == fcntl.F_WRLCK, start, length))
        if kind == fcntl.F_UNLCK or not length:
            return locks
        start += length


def copy_nameless_files(descriptors: list[Descriptor]) -> None:
    room = _MOST_COPIED_BYTES
    for each in descriptors:
        if each.is_held and each.is_file and each.status.st_size <= room:
            with contextlib.suppress(OSError):
                each.content = os.pread(each.number, each.status.st_size, 0)
                room -= len(each.content)


def let_go(descriptors: list[Descriptor]) -> None:
    """Keeps each number taken by something that fails, or an old file object could write into a new file."""
    placeholder = os.open("/", os.O_PATH)
    for number in (1, 2, *(each.number for each in descriptors if not each.is_held)):
        if number != placeholder:
            os.dup2(placeholder, number, inheritable=False)
    # A fork hook or a thread may have closed a file since the survey. Its number must stay taken for `reopen`.
    if placeholder > 2 and all(each.number != placeholder for each in descriptors):
        os.close(placeholder)


def leave_parent(descriptors: list[Descriptor]) -> None:
    """Gives a branch copies of the files with no name, and placeholders that do not lead to the parent's root."""
    for each in descriptors:
        if each.is_held and stat.S_ISREG(each.status.st_mode):
            now = os.fstat(each.number)
            with open(f"/proc/self/fd/{each.number}", "rb") as shared, tempfile.TemporaryFile() as own:
                shutil.copyfileobj(shared, own)
                own.flush()
                os.utime(own.fileno(), ns=(now.st_atime_ns, now.st_mtime_ns))
                fcntl.fcntl(own, fcntl.F_SETFL, each.flags & os.O_APPEND)
                os.dup2(own.fileno(), each.number, inheritable=each.inheritable)
        elif each.is_held and each.is_file:
            raise OSError(f"the deleted folder {each.path} is still open")
    let_go(descriptors)


def leave_sandbox(descriptors: list[Descriptor]) -> None:
    """Gives up a snapshot's folders, since each leads by `..` to the /proc of the sandbox that it was opened in."""
    let_go(descriptors)
    for each in descriptors:
        if each.is_folder:
            os.dup2(1, each.number, inheritable=False)


def reopen_folders(descriptors: list[Descriptor]) -> None:
    """Does as `leave_sandbox` for a worker, which keeps its folders. Raises `OSError` if one cannot be opened again."""
    for each in descriptors:
        if each.is_folder:
            _reopen_file(each, must_be_unchanged=False)


def reopen(descriptors: list[Descriptor], only_if_unchanged: Collection[str]) -> list[str]:
    """Opens files again where they were. Returns a description of each thing that could not be."""
    lost = []
    for each in descriptors:
        try:
            if each.is_held:
                if each.is_file and not _restore_content(each):
                    lost.append("the earlier content of a temporary file")
                os.lseek(each.number, each.offset, os.SEEK_SET)
            elif each.is_file:
                _reopen_file(each, must_be_unchanged=each.path in only_if_unchanged)
        except OSError:
            if each.is_file:
                lost.append(f"the open file {os.path.basename(each.path)}")
    # Only now, because closing any descriptor of a file drops the process's POSIX locks on it.
    return lost + take_locks(descriptors)


def take_locks(descriptors: list[Descriptor]) -> list[str]:
    """Takes the locks that the original process had. Returns a description of each that could not be taken."""
    return [f"the lock on {os.path.basename(each.path)}" for each in descriptors if not _relock(each)]


def reopen_for_reading(descriptors: list[Descriptor], wanted: Collection[int]) -> None:
    """Gives a saver the positions that files had, with no way to change the files or the live worker's positions."""
    for each in descriptors:
        if not stat.S_ISREG(each.status.st_mode):
            continue
        # The live worker shares a file with no name, and SQLite may write to its temporary one even as it reads.
        if each.is_held and each.content is None and each.number not in wanted:
            placeholder = os.open("/", os.O_PATH)
            os.dup2(placeholder, each.number, inheritable=False)
            os.close(placeholder)
        elif each.is_held or each.number in wanted:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                if each.content is not None:
                    file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
                    file.write(each.content)
                else:
                    file = stack.enter_context(open(os.open(each.path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0))
                file.seek(each.offset)
                os.dup2(file.fileno(), each.number, inheritable=False)


def _restore_content(each: Descriptor) -> bool:
    if each.content is None:
        return not each.differs_from(os.fstat(each.number))
    if os.pread(each.number, len(each.content) + 1, 0) != each.content:
        os.ftruncate(each.number, 0)
        return os.pwrite(each.number, each.content, 0) == len(each.content)
    return True


def _reopen_file(each: Descriptor, *, must_be_unchanged: bool) -> None:
    # Without blocking, as there may be a FIFO at that path by now.
    opened = os.open(each.path, each.flags & (_REOPENING_FLAGS | os.O_PATH) | os.O_NONBLOCK)
    try:
        now, then = os.fstat(opened), each.status
        if stat.S_IFMT(now.st_mode) != stat.S_IFMT(then.st_mode) or (each.differs_from(now) and must_be_unchanged):
            raise OSError("not the same file")
        if stat.S_ISREG(now.st_mode) and not each.flags & os.O_PATH:
            # Where files are not rolled back, writing goes on after what the cell added, not over it.
            appending = each.flags & os.O_ACCMODE != os.O_RDONLY and each.offset == then.st_size
            os.lseek(opened, now.st_size if appending else each.offset, os.SEEK_SET)
            os.set_blocking(opened, not each.flags & os.O_NONBLOCK)
        elif each.offset:  # A listing that is under way would start again.
            os.lseek(opened, each.offset, os.SEEK_SET)
        os.dup2(opened, each.number, inheritable=each.inheritable)
    finally:
        os.close(opened)


def _relock(each: Descriptor) -> bool:
    try:
        for lock in each.locks:
            operation = (fcntl.LOCK_EX if lock.is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB
            if lock.is_flock:
                fcntl.flock(each.number, operation)
            else:
                fcntl.lockf(each.number, operation, lock.length, lock.start)
    except (OSError, ValueError):
        return False
    return True
