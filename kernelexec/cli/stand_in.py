"""A folder that takes the place of one that nobody named, without its hidden files and keys.

Landlock cannot make an exception beneath a folder that it grants, so the code gets a folder of hard links instead.
That works alike in every sandbox, at any depth, and copies only databases. The code never sees the real folder.
"""

import contextlib
import fcntl
import itertools
import os
import shutil
import signal
import stat
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelexec.cli import databases
from kernelexec.cli.private_files import PathNames, PrivateFiles
from kernelexec.errors import LimitError, WorkspaceError
from kernelexec.platforms.exposure import STAND_IN_PREFIX
from kernelexec.workspace import remove_tree
from kernelexec.workspace.descriptors import draft_name, look, opened, replacing
from kernelexec.workspace.folder import copy_regular

MAX_ENTRIES = 200_000
MAX_COPIED_BYTES = 2**30
"""This is for databases, and for files that cannot be linked, as across file systems."""
HAND_OVER = "--working-directory . hands over the folder itself, with all that is in it (see CHANGELOG.md)"

_GITIGNORE = "# This keeps a running `kernelexec run` out of Git. It is not the project's own file.\n*\n"
_UNREADABLE = (FileNotFoundError, PermissionError)
_KINDS = (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK)


class _Pair(NamedTuple):
    """An entry of both folders, as it was when they last agreed."""

    here: os.stat_result
    there: os.stat_result

    def covers(self, original: os.stat_result) -> bool:
        """Tells whether the original has nothing that the code could not have seen."""
        is_linked = os.path.samestat(self.here, self.there) and os.path.samestat(self.there, original)
        return is_linked or _version(original) == _version(self.there)


class _Loan(NamedTuple):
    """A database's copy and its original, as they were at the start. None is a state that nothing matches."""

    here: databases.State | None
    there: databases.State | None


class StandIn:
    """Is made inside the real folder, since a hard link cannot leave its file system."""

    def __init__(self, folder: Path, name: str, host_code: Collection[Path], mounts: Collection[Path]) -> None:
        """Makes nothing yet. `host_code` and `mounts` are left out, since the sandbox gives them their own rights."""
        self.folder = folder
        self.path = folder / f"{STAND_IN_PREFIX}{name}"
        self._mounts = [each for each in mounts if folder in each.parents]
        self._private = PrivateFiles(folder, [*host_code, *self._mounts])
        self._shared: dict[PathNames, _Pair] = {}
        self._loans: dict[PathNames, _Loan] = {}
        self._locks = contextlib.ExitStack()
        self._copied_bytes = 0

    def __enter__(self) -> "StandIn":
        with self._locks as locks:
            try:
                self._clear_killed_runs()
                self._fill()
            except (OSError, LimitError) as error:
                raise WorkspaceError(
                    f"The hidden files in {self.folder} cannot be kept from the code: {error}. "
                    f"Run it from a folder of its own. Or {HAND_OVER}."
                ) from None
            self._locks = locks.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._locks, _signals_held():
            try:
                self.hand_back(has_ended=True)
            finally:
                self._clear(
                    "Some of the code's files are hidden or keys, clash with ones that are newer or in use, "
                    "or cannot be moved."
                )

    def link_mounts(self) -> None:
        """Has relative paths lead to the mounts, for a sandbox in which this folder has its own path."""
        for mount in sorted(self._mounts):
            link = self.path / mount.relative_to(self.folder)
            if link.resolve() == link:  # Or it is inside another.
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(mount)

    def place_of(self, path: Path) -> Path:
        """Returns where to write a file that is to be at a real path, so that the code sees it too."""
        if path.is_relative_to(self.folder) and (names := path.relative_to(self.folder).parts) not in self._private:
            return self.path.joinpath(*names)
        return path

    def hand_back(self, *, has_ended: bool = False) -> None:
        """Makes the code's changes in the real folder. A hard link has already carried those within a file.

        A database waits until the code has ended, since it may be in the middle of a transaction.
        """
        failures: list[Exception] = []
        with _noting(failures):
            found = {names: status for names, status in self._entries() if names not in self._private}
            for names, status in found.items():
                if not self._is_shared(names, status):
                    with _noting(failures), contextlib.suppress(FileNotFoundError):
                        self._note_if_database(names, status)
            present = [names for names in self._loans if names in found and stat.S_ISREG(found[names].st_mode)]
            for names in self._loans.keys() - present:
                with _noting(failures):
                    self._remove_database(names)
            held = {*present, *(each for names in self._loans for each in _companions(names))}
            for names, pair in sorted(self._shared.items(), reverse=True):
                if names not in found or stat.S_ISDIR(found[names].st_mode) != stat.S_ISDIR(pair.here.st_mode):
                    with _noting(failures):
                        self._remove_original(names)
            for names, status in sorted(found.items()):
                if not self._is_shared(names, status) and not (names in held and stat.S_ISREG(status.st_mode)):
                    with _noting(failures), contextlib.suppress(FileNotFoundError):  # A thread may have removed it.
                        self._carry(names)
            for names in present if has_ended else ():
                with _noting(failures):
                    self._carry_database(names)
        if failures:
            raise WorkspaceError(f"The code's changes could not all be made in {self.folder}: {failures[0]}")

    def _clear_killed_runs(self) -> None:
        for path in self.folder.glob(f"{STAND_IN_PREFIX}*"):
            with contextlib.suppress(OSError), opened(path) as fd:  # It is in use, or another user's.
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                killed = StandIn(self.folder, path.name.removeprefix(STAND_IN_PREFIX), (), ())
                killed._find_links()
                killed._clear("An earlier run was killed before its files were put in place.")

    def _find_links(self) -> None:
        for names, status in self._entries():
            with contextlib.suppress(OSError):
                if os.path.samestat(status, self.folder.joinpath(*names).lstat()):
                    self._shared[names] = _Pair(status, status)

    def _fill(self) -> None:
        wanted = list(itertools.islice(self._private.find_the_rest(), MAX_ENTRIES + 1))
        if len(wanted) > MAX_ENTRIES:
            raise LimitError(f"it has more than {MAX_ENTRIES:,} other files")
        # It gets its name once it is full and locked, or another run could take it for that of a killed one.
        draft = self.folder / draft_name()
        draft.mkdir()
        try:
            (draft / ".gitignore").write_text(_GITIGNORE)
            draft.chmod(self.folder.stat().st_mode & 0o777 | stat.S_IRWXU)
            with contextlib.suppress(OSError):  # NFS has no locks for folders.
                fcntl.flock(self._locks.enter_context(opened(draft)), fcntl.LOCK_EX)
            for above, group in itertools.groupby(wanted, key=lambda names: names[:-1]):
                with contextlib.suppress(*_UNREADABLE), opened(self.folder, above) as fd:
                    for names in (each for each in group if each not in self._private):
                        with contextlib.suppress(*_UNREADABLE):
                            self._add(fd, names, draft)
            draft.rename(self.path)
        except BaseException:
            with contextlib.suppress(WorkspaceError):
                remove_tree(draft)
            raise

    def _add(self, fd: int, names: PathNames, root: Path) -> None:
        source, target = os.path.join(self.folder, *names), os.path.join(root, *names)
        status = os.lstat(source)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(target, status.st_mode & 0o777 | stat.S_IRWXU)
        elif stat.S_ISLNK(status.st_mode):
            real = os.path.realpath(source)
            is_inside = Path(real).is_relative_to(self.folder)
            os.symlink(os.path.relpath(real, os.path.dirname(source)) if is_inside else real, target)
        elif not stat.S_ISREG(status.st_mode) or databases.is_companion(fd, names[-1]):
            return
        elif databases.is_database(fd, names[-1]):
            self._lend(fd, names, root)
            return
        else:
            try:
                os.link(source, target, follow_symlinks=False)
            except OSError:
                self._copied_bytes += status.st_size
                if self._copied_bytes > MAX_COPIED_BYTES:
                    raise LimitError(f"over {MAX_COPIED_BYTES >> 20:,} MB of other files would be copied") from None
                shutil.copyfile(source, target, follow_symlinks=False)
                _copy_status(source, target)
        self._shared[names] = _Pair(os.lstat(target), status)

    def _lend(self, fd: int, names: PathNames, root: Path) -> None:
        source, target = self.folder.joinpath(*names), root.joinpath(*names)
        size = sum(size for size, *_ in databases.state_of(fd, names[-1]).values())
        fits = self._copied_bytes + size <= MAX_COPIED_BYTES
        state = databases.copy_out(fd, names[-1], source, target) if fits else None
        if state is None:
            reason = "locked or unreadable" if fits else "too large to copy"
            notice = f"The code does not get the database {'/'.join(names)!r}, which is {reason}. {HAND_OVER}."
            print(f"kernelexec: {notice}", file=sys.stderr)
            # With no file here, the code would make an empty database and answer from that.
            target.write_text(notice, errors="replace")
            target.chmod(0)
        else:
            self._copied_bytes += size
            _copy_status(source, target)
        with opened(root, names[:-1]) as here:
            self._loans[names] = _Loan(databases.state_of(here, names[-1]), state)

    def _note_if_database(self, names: PathNames, status: os.stat_result) -> None:
        pair, original = self._shared.get(names), self.folder.joinpath(*names)
        if names in self._loans or (pair and os.path.samestat(status, pair.there)):
            return
        with opened(self.path, names[:-1]) as fd:
            if databases.is_database(fd, names[-1]):
                self._loans[names] = _Loan(None, None)
                if pair and not stat.S_ISDIR(pair.there.st_mode) and _version(pair.there) == _version(original.lstat()):
                    self._remove_original(names)  # It replaces this file, which nobody else has written.

    def _remove_database(self, names: PathNames) -> None:
        expected, self._loans[names] = self._loans[names].there, _Loan(None, None)
        if expected is not None:
            with contextlib.suppress(FileNotFoundError), opened(self.folder, names[:-1]) as fd:
                databases.remove(fd, names[-1], expected)

    def _carry_database(self, names: PathNames) -> None:
        above, name, loan = names[:-1], names[-1], self._loans[names]
        with opened(self.path, above) as old:
            if databases.state_of(old, name) != loan.here:
                self._carry_folder(above)
                with opened(self.folder, above) as new:
                    if not databases.copy_back(old, new, name, loan.there):
                        return
            for each in (names, *_companions(names)):
                with contextlib.suppress(OSError):
                    status = os.lstat(each[-1], dir_fd=old)
                    self._shared[each] = _Pair(status, status)

    def _entries(self) -> Iterator[tuple[PathNames, os.stat_result]]:
        """Yields the folders, files and links here. It follows no link, even one that a cell makes meanwhile."""

        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):  # What cannot be listed must not be taken for deleted.
                raise error

        for parent, folders, files, fd in os.fwalk(self.path, onerror=fail):
            above = Path(parent).relative_to(self.path).parts
            for name in (*folders, *files):
                if (status := look(fd, name)) and stat.S_IFMT(status.st_mode) in _KINDS:
                    yield (*above, name), status

    def _remove_original(self, names: PathNames) -> None:
        pair = self._shared.pop(names)
        with contextlib.suppress(FileNotFoundError), opened(self.folder, names[:-1]) as fd:
            if stat.S_ISDIR(pair.there.st_mode):
                with contextlib.suppress(OSError):  # It still has what the code could not see.
                    os.rmdir(names[-1], dir_fd=fd)
            elif pair.covers(os.lstat(names[-1], dir_fd=fd)):
                os.unlink(names[-1], dir_fd=fd)

    def _carry(self, names: PathNames) -> None:
        """Puts an entry in the real folder, following no link. It stays here if it would replace another's work."""
        above, name, pair = names[:-1], names[-1], self._shared.pop(names, None)
        self._carry_folder(above)
        with opened(self.path, above) as old, opened(self.folder, above) as new:
            status, existing = os.lstat(name, dir_fd=old), look(new, name)
            if stat.S_ISDIR(status.st_mode):
                if existing is None:
                    os.mkdir(name, status.st_mode & 0o777 | stat.S_IRWXU, dir_fd=new)
            elif existing is None or (pair and _can_replace(status, existing, pair)):
                _duplicate(old, new, name, status)
            elif not os.path.samestat(status, existing):
                return
            self._shared[names] = _Pair(status, os.lstat(name, dir_fd=new))

    def _carry_folder(self, names: PathNames) -> None:
        if names and not os.path.lexists(self.folder.joinpath(*names)):
            self._carry(names)

    def _is_shared(self, names: PathNames, status: os.stat_result) -> bool:
        return names in self._shared and _version(self._shared[names].here) == _version(status)

    def _clear(self, reason: str) -> None:
        """Removes this folder, but for what the real one lacks."""
        if not os.path.lexists(self.path):
            return
        with contextlib.suppress(OSError, RecursionError):
            if self._remove_shared():
                remove_tree(self.path)
                return
        kept = self.path.rename(self.folder / draft_name())
        print(f"kernelexec: {reason} They are in {kept}", file=sys.stderr)

    def _remove_shared(self) -> bool:
        """Removes the files that the real folder has too, and returns whether no other is left."""
        mounts = {each.relative_to(self.folder).parts for each in self._mounts}
        is_empty = True
        for names, status in sorted(self._entries(), reverse=True):
            path = self.path.joinpath(*names)
            if stat.S_ISDIR(status.st_mode):
                with contextlib.suppress(OSError):
                    path.rmdir()
            # The sandbox leaves an empty file where it has mounted one.
            elif self._is_shared(names, status) or names in mounts or (names in self._private and not status.st_size):
                with contextlib.suppress(OSError):
                    path.unlink()
            elif names == (".gitignore",) and _is_our_gitignore(path, status):
                path.unlink()
            else:
                is_empty = False
        return is_empty


def _version(status: os.stat_result) -> object:
    """Returns what changes when a file does, or None for a folder."""
    return None if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode)


@contextlib.contextmanager
def _noting(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except (OSError, RecursionError) as error:
        failures.append(error)


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Puts off requests to end, which would leave a database half written."""
    held: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {each: signal.signal(each, lambda number, _: held.append(number)) for each in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in held:
            signal.raise_signal(caught)


def _companions(names: PathNames) -> list[PathNames]:
    return [(*names[:-1], names[-1] + ending) for ending in databases.COMPANIONS]


def _is_our_gitignore(path: Path, status: os.stat_result) -> bool:
    is_alike = stat.S_ISREG(status.st_mode) and status.st_size == len(_GITIGNORE)
    return is_alike and path.read_bytes() == _GITIGNORE.encode()


def _copy_status(source: str | Path, target: str | Path) -> None:
    shutil.copystat(source, target, follow_symlinks=False)
    if not os.access(source, os.W_OK):  # It is another user's, and the copy is ours.
        os.chmod(target, os.lstat(source).st_mode & 0o555)


def _can_replace(new: os.stat_result, original: os.stat_result, pair: _Pair) -> bool:
    """The code may have written to a linked original itself, but not after it wrote the file that replaces it."""
    is_written_later = _version(original) != _version(pair.there) and original.st_mtime_ns > new.st_mtime_ns
    return pair.covers(original) and not is_written_later and not os.path.samestat(new, original)


def _duplicate(old: int, new: int, name: str, status: os.stat_result) -> None:
    with replacing(new, name) as draft:
        if stat.S_ISLNK(status.st_mode):
            return os.symlink(os.readlink(name, dir_fd=old), draft, dir_fd=new)
        try:
            os.link(name, draft, src_dir_fd=old, dst_dir_fd=new, follow_symlinks=False)
        except OSError:
            copy_regular(old, name, new, draft, status.st_mode)
