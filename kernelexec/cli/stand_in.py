"""A folder that takes the place of one that nobody named, without its hidden files and keys.

Landlock cannot make an exception beneath a folder that it grants, so the code gets a folder of hard links instead.
That works alike in every sandbox, at any depth, and copies no data. The code never sees the real folder.
"""

import contextlib
import os
import re
import shutil
import stat
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from kernelexec.errors import LimitError, WorkspaceError
from kernelexec.kernel.launchers.exposure import STAND_IN_PREFIX
from kernelexec.workspace import remove_tree
from kernelexec.workspace.descriptors import draft_name, look, open_directory, replacing
from kernelexec.workspace.folder import create_new, open_regular

MAX_ENTRIES = 200_000
MAX_COPIED_BYTES = 2**30
"""Files are copied only where they cannot be linked, as across file systems."""
HAND_OVER = "--working-directory . hands over the folder itself, with all that is in it (see CHANGELOG.md)"

_PRIVATE = re.compile(
    r"\..*|.*\.(env|git|pem|key|p12|pfx|ppk|kdbx|tfstate|tfvars)|id_(rsa|dsa|ecdsa|ed25519)(_.*)?"
    r"|(credentials|secrets?)\.(json|toml|ya?ml)",
    re.IGNORECASE | re.DOTALL,
)
# Programs keep their settings and cookies in these.
_PRIVATE_AT_HOME = ("Library", "snap")
_KINDS = (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK)

_Names = tuple[str, ...]


def has_private_files(folder: Path) -> bool:
    """Tells whether anything beneath a folder is not for the code to have unasked."""
    return any(_PRIVATE.fullmatch(name) for _, folders, files in os.walk(folder) for name in (*folders, *files))


class StandIn:
    """Is made inside the real folder, since a hard link cannot leave its file system."""

    def __init__(self, folder: Path, name: str, host_code: Collection[Path], mounts: Collection[Path]) -> None:
        """Makes nothing yet. `host_code` and `mounts` are left out, since the sandbox gives them their own rights."""
        self.folder = folder
        self.path = folder / f"{STAND_IN_PREFIX}{name}"
        self._mounts = [each for each in mounts if folder in each.parents]
        self._left_out: set[str] = set()
        for path in (*host_code, *self._mounts, *(Path.home() / each for each in _PRIVATE_AT_HOME)):
            self._leave_out(path)
        self._shared: dict[_Names, tuple[object, int]] = {}
        """Each entry that both folders have, with its version here and its inode there."""
        self._copied_bytes = 0

    def __enter__(self) -> "StandIn":
        try:
            if os.path.lexists(self.path):
                self._set_aside("An earlier run was killed. What it had yet to hand back is")
            self._fill()
        except BaseException as error:
            with contextlib.suppress(WorkspaceError):
                remove_tree(self.path)
            if isinstance(error, OSError | LimitError):
                raise WorkspaceError(
                    f"The hidden files in {self.folder} cannot be kept from the code: {error}. "
                    f"Run it from a folder of its own. Or {HAND_OVER}."
                ) from None
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.hand_back()
        except WorkspaceError:
            self._set_aside("The code's files are")
            raise
        if self._remove_shared():
            remove_tree(self.path)
        else:
            self._set_aside("Hidden files and keys are not added to a folder that was not named. The code's are")

    def link_mounts(self) -> None:
        """Has relative paths lead to the mounts, for a sandbox in which this folder has its own path."""
        for mount in sorted(self._mounts):
            link = self.path / mount.relative_to(self.folder)
            if link.resolve() == link:  # Or it is inside another.
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(mount)

    def place_of(self, path: Path) -> Path:
        """Returns where to write a file that is to be at a real path, so that the code sees it too."""
        if path.is_relative_to(self.folder) and not self._is_private(names := path.relative_to(self.folder).parts):
            return self.path.joinpath(*names)
        return path

    def hand_back(self) -> None:
        """Makes the code's changes in the real folder. A hard link has already carried those within a file."""
        try:
            found = {names: status for names, status in self._entries() if not self._is_private(names)}
            for names in sorted(self._shared, reverse=True):
                if names not in found or stat.S_ISDIR(found[names].st_mode) != (self._shared[names][0] is None):
                    self._remove_original(names)
            for names, status in sorted(found.items()):
                if names not in self._shared or self._shared[names][0] != _version(status):
                    with contextlib.suppress(FileNotFoundError):  # A thread has removed it meanwhile.
                        self._shared[names] = _version(status), _carry(self.path, self.folder, names)
        except (OSError, RecursionError) as error:
            raise WorkspaceError(f"The code's changes could not all be made in {self.folder}: {error}") from None

    def _leave_out(self, path: Path) -> None:
        if self.folder in path.parents:
            self._left_out.add("/".join(path.relative_to(self.folder).parts).casefold())

    def _is_private(self, names: _Names) -> bool:
        paths = ("/".join(names[: depth + 1]).casefold() for depth in range(len(names)))
        return any(map(_PRIVATE.fullmatch, names)) or not self._left_out.isdisjoint(paths)

    def _fill(self) -> None:
        wanted = self._find_originals()
        self.path.mkdir()
        self.path.chmod(self.folder.stat().st_mode & 0o777 | stat.S_IRWXU)
        for names in wanted:
            if not self._is_private(names):
                with contextlib.suppress(FileNotFoundError, PermissionError):  # The code could not have read it.
                    self._add(names)

    def _find_originals(self) -> list[_Names]:
        found: list[_Names] = []
        for parent, folders, files in os.walk(self.folder):
            above = Path(parent).relative_to(self.folder).parts
            for name in (*folders, *files):
                if not self._is_private((*above, name)):
                    found.append((*above, name))
                elif _PRIVATE.fullmatch(name):  # It may be a link to a plain name, as dotfile managers make.
                    self._leave_out(Path(os.path.realpath(os.path.join(parent, name))))
            folders[:] = [name for name in folders if not self._is_private((*above, name))]
            if len(found) > MAX_ENTRIES:
                raise LimitError(f"it has more than {MAX_ENTRIES:,} other files")
        return found

    def _add(self, names: _Names) -> None:
        source, target = os.path.join(self.folder, *names), os.path.join(self.path, *names)
        status = os.lstat(source)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(target, status.st_mode & 0o777 | stat.S_IRWXU)
        elif stat.S_ISLNK(status.st_mode):
            real = os.path.realpath(source)
            is_inside = Path(real).is_relative_to(self.folder)
            os.symlink(os.path.relpath(real, os.path.dirname(source)) if is_inside else real, target)
        elif not stat.S_ISREG(status.st_mode):
            return
        else:
            try:
                os.link(source, target, follow_symlinks=False)
            except OSError:
                self._copied_bytes += status.st_size
                if self._copied_bytes > MAX_COPIED_BYTES:
                    raise LimitError(f"over {MAX_COPIED_BYTES >> 20:,} MB of other files would be copied") from None
                shutil.copy2(source, target, follow_symlinks=False)
        self._shared[names] = _version(os.lstat(target)), status.st_ino

    def _entries(self) -> Iterator[tuple[_Names, os.stat_result]]:
        """Yields the folders, files and links here. It follows no link, even one that a cell makes meanwhile."""

        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):  # What cannot be listed must not be taken for deleted.
                raise error

        for parent, folders, files, fd in os.fwalk(self.path, onerror=fail):
            above = Path(parent).relative_to(self.path).parts
            for name in (*folders, *files):
                if (status := look(fd, name)) and stat.S_IFMT(status.st_mode) in _KINDS:
                    yield (*above, name), status

    def _remove_original(self, names: _Names) -> None:
        version, inode = self._shared.pop(names)
        with contextlib.suppress(FileNotFoundError), _opened(self.folder, names[:-1]) as fd:
            if version is None:
                with contextlib.suppress(OSError):  # It still has what the code could not see.
                    os.rmdir(names[-1], dir_fd=fd)
            elif os.lstat(names[-1], dir_fd=fd).st_ino == inode:  # Or someone else has saved a new one.
                os.unlink(names[-1], dir_fd=fd)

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
            elif names in self._shared or names in mounts or (self._is_private(names) and not status.st_size):
                with contextlib.suppress(OSError):
                    path.unlink()
            else:
                is_empty = False
        return is_empty

    def _set_aside(self, what: str) -> None:
        kept = self.path.rename(self.folder / draft_name())
        print(f"kernelexec: {what} in {kept}", file=sys.stderr)


def _version(status: os.stat_result) -> object:
    """Returns what changes when a file does, or None for a folder."""
    return None if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode)


@contextlib.contextmanager
def _opened(root: Path, names: _Names) -> Iterator[int]:
    fd = open_directory(str(root), names)
    try:
        yield fd
    finally:
        os.close(fd)


def _carry(source: Path, target: Path, names: _Names) -> int:
    """Puts an entry of one folder at the same place in another, following no link, and returns its inode there."""
    name = names[-1]
    with _opened(source, names[:-1]) as old, _opened(target, names[:-1]) as new:
        status, existing = os.lstat(name, dir_fd=old), look(new, name)
        if stat.S_ISDIR(status.st_mode):
            if existing is None:
                os.mkdir(name, status.st_mode & 0o777 | stat.S_IRWXU, dir_fd=new)
        elif not (existing and os.path.samestat(status, existing)):
            with replacing(new, name) as draft:
                if stat.S_ISLNK(status.st_mode):
                    os.symlink(os.readlink(name, dir_fd=old), draft, dir_fd=new)
                else:
                    _link_or_copy(old, name, new, draft)
        return os.lstat(name, dir_fd=new).st_ino


def _link_or_copy(old: int, name: str, new: int, new_name: str) -> None:
    try:
        os.link(name, new_name, src_dir_fd=old, dst_dir_fd=new, follow_symlinks=False)
    except OSError:
        with open(open_regular(old, name, name), "rb") as content, create_new(new, new_name) as file:
            shutil.copyfileobj(content, file)
            os.fchmod(file.fileno(), os.fstat(content.fileno()).st_mode & 0o777)
